"""The stock plan that a GPU kernel is compared with, and the ops that only a GPU's libraries have."""

import pytest
from gpu_kernels import Tiled, busy, halves, is_right, seconds
from pytest import approx

import kernelbook as kb
from kernelbook.design import MulMat, verify
from kernelbook.device.gpu import shipped_fit

LARGE = halves(4096, 4096, 4096)


def stock(op, device, **overrides):
    return kb.explain(kb.plan(op, device, **overrides))


def test_a_16_bit_gemm_is_one_call_of_the_library_at_its_share_of_the_peak():
    explained = stock(LARGE, "h100-sxm")
    launch = explained.shares["launch"] * explained.seconds
    assert set(explained.shares) == {"matrix_rate", "launch"}
    assert explained.seconds - launch == approx(LARGE.flops / 989e12 / shipped_fit().constants.library_share, rel=0.1)
    assert explained.roofline_seconds < explained.seconds < seconds(MulMat(4096, 4096, 4096, "f16"), "h100-sxm")


def test_bf16_is_summed_in_f32_which_halves_a_geforce_cards_peak():
    op = MulMat(4096, 4096, 4096, "bf16", "bf16")
    assert seconds(op, "rtx-4090") == approx(op.flops / 165e12, rel=0.05)
    assert seconds(op, "h100-sxm") == seconds(LARGE, "h100-sxm")


def test_a_hot_weight_spares_the_stock_gemv_its_reads_while_it_fits():
    fitting, too_large = MulMat(4096, 4096, 1, "q4_0"), MulMat(32768, 4096, 1, "f16")
    assert seconds(fitting, "rtx-4090", hot="w") < 0.7 * seconds(fitting, "rtx-4090")
    assert seconds(fitting, "rtx-4090", hot="x") == approx(seconds(fitting, "rtx-4090"))
    assert seconds(too_large, "rtx-4090", hot=True) == approx(seconds(too_large, "rtx-4090"))


def test_hot_operands_spare_the_library_its_reads(gpu):
    op = halves(512, 512, 64)
    cold, hot = stock(op, gpu, dram_bandwidth=10), stock(op, gpu, dram_bandwidth=10, hot=True)
    assert (cold.bound, hot.bound) == ("fallback_bandwidth", "matrix_rate") and hot.seconds < cold.seconds


def test_a_graph_shortens_the_stock_launch(gpu):
    op, launch = halves(512, 512, 64), kb.plan(LARGE, gpu, graph=True).device.cost("launch")
    assert launch < 2e-6 and seconds(op, gpu) - seconds(op, gpu, graph=True) == approx(4e-6 - launch)


def test_a_speedup_is_over_a_stock_plan_that_is_called_the_same_way(gpu):
    op, call = halves(128, 128, 16), {"hot": True, "graph": True}
    explained = kb.explain(kb.plan(op, gpu, Tiled, **call))
    assert seconds(op, gpu, **call) < seconds(op, gpu)
    assert explained.speedup.value == approx(seconds(op, gpu, **call) / explained.seconds)


@pytest.mark.parametrize(
    ("spelt", "op"),
    [
        ("", halves(8, 32, 4)),
        (",type_d=bf16", halves(8, 32, 4, result_type="bf16")),
        (",trans_a=1", halves(8, 32, 4, transposed=("w",))),
        (",trans_b=1", halves(8, 32, 4, transposed=("x",))),
        (",type_d=f16,trans_a=1,trans_b=1", halves(8, 32, 4, result_type="f16", transposed=("x", "w"))),
    ],
)
def test_the_spelling_of_a_result_type_and_of_transposed_operands(spelt, op):
    text = f"MUL_MAT(type_a=f16,type_b=f16,m=8,n=4,k=32{spelt})"
    assert str(op) == text and kb.plan(text, "rtx-4090").op == op


@pytest.mark.parametrize(
    ("spelt", "message"),
    [("type_d=q8_0", "type of a result"), ("type_a=q4_0,trans_a=1", "lie along k"), ("trans_b=2", "trans_b")],
)
def test_an_op_that_cannot_be_is_refused(spelt, message):
    with pytest.raises(kb.InputError, match=message):
        kb.plan(f"MUL_MAT(m=8,n=4,k=32,{spelt})", "rtx-4090")


def test_a_narrow_result_moves_fewer_bytes(gpu):
    wide, narrow = halves(128, 128, 128), halves(128, 128, 128, result_type="f16")
    assert wide.bytes - narrow.bytes == 128 * 128 * 2
    assert busy(narrow, gpu, Tiled)["DRAM"] == approx(narrow.bytes / 100)


def test_transposed_operands_are_indexed_as_before(gpu):
    op = halves(70, 100, 40, transposed=("w", "x"), result_type="f16")
    assert is_right(kb.plan(op, gpu, Tiled)) and verify(Tiled, gpu, [op], orders=1, transposed=True)


def test_ggmls_own_kernels_first_copy_a_transposed_weight():
    plain, turned = (MulMat(8192, 8192, 1, "f16", transposed=names) for names in ((), ("w",)))
    assert seconds(turned, "rtx-4090") > 2 * seconds(plain, "rtx-4090")


@pytest.mark.parametrize("device", ["gfx1151", "s25+", "et-soc-1"])
@pytest.mark.parametrize("unlike", [{"transposed": ("w",)}, {"result_type": "f16"}])
def test_a_bundled_kernel_takes_only_what_ggml_has(device, unlike):
    assert kb.plan(MulMat(32, 2048, 128, **unlike), device).kernel != kb.plan(MulMat(32, 2048, 128), device).kernel
