from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from kernels import SplitK

import kernelbook as kb
from kernelbook.shapes import MulMat

GATE = MulMat(8192, 2048, 512)


@given(
    op=st.builds(
        MulMat, st.integers(1, 300).map(lambda n: 16 * n), st.sampled_from([16, 576, 2048]), st.integers(1, 200)
    ),
    kernel=st.sampled_from(["chunked", "striped", "serial", "pipelined"]),
)
def test_what_holds_for_any_plan(et, op, kernel):
    result = kb.explain(kb.plan(op, et, kernel=kernel))
    assert result.roofline_seconds < result.seconds
    assert result.low < result.seconds < result.high
    assert sum(result.shares.values()) == pytest.approx(1)
    assert result.timeline["end"].max() == pytest.approx(result.seconds, rel=0.01)
    assert all(a.offset + a.size <= b.offset for a, b in pairwise(result.buffers))
    assert result.findings == []


@pytest.mark.parametrize("figure", ["peak_rate", "dram_bandwidth"])
@pytest.mark.parametrize("kernel", ["striped", "pipelined"])
def test_nothing_beats_the_roofline_of_a_slower_chip(et, figure, kernel):
    result = kb.explain(kb.plan(GATE, et, kernel=kernel, **{figure: 0.01}))
    assert result.seconds > result.roofline_seconds
    assert (et.figures[result.bound].follows or result.bound) == figure


def test_the_serial_kernel_by_hand(et):
    """One tile on one minion: launch, then 4 x (load, product), then the store."""
    plan = kb.plan(MulMat(16, 64, 16), et, variant="before", k_split=1)
    assert kb.explain(plan).seconds == pytest.approx(104e-6 + (4 * (1000 + 546) + 160) / 600e6)


def test_a_share_is_what_a_small_change_to_its_figure_gains(et):
    stock = kb.explain(kb.plan(GATE, et))
    faster = kb.explain(kb.plan(GATE, et, panel_transpose=0.99 * et.figures["panel_transpose"].value))
    assert stock.bound == "panel_transpose"
    assert 1 - faster.seconds / stock.seconds == pytest.approx(0.01 * stock.shares["panel_transpose"], rel=1e-3)
    assert (stock.speedup, faster.speedup.value) == (None, pytest.approx(stock.seconds / faster.seconds))


@pytest.mark.parametrize("without", [{"buffer_depth": 1}, {"reuse": 1}, {"k_split": 1}, {"prefetch": False}])
def test_each_idea_of_the_gemm_gains_something(et, without):
    assert kb.explain(kb.plan(GATE, et, **without)).speedup.value < 0.97


def test_an_override_that_does_nothing_is_named(et):
    result = kb.explain(kb.plan(MulMat(64, 64, 1), et, WINDOW=4))
    assert "window: no effect on the striped kernel" in repr(result)
    assert result.speedup == (1, 1, 1)


@pytest.mark.parametrize("op", ["MUL_MAT(type_a=q4_0,m=6144,n=742,k=2048)", "MUL_MAT(m=64,n=4,k=64,bs=[8,1])"])
def test_an_op_without_a_design_falls_back_and_says_so(et, op):
    result = kb.explain(kb.plan(op, et))
    assert result.kernel == "roofline"
    assert "roofline at the device's rates" in " ".join(repr(result).split())
    assert result.roofline_seconds < result.low < result.seconds < result.high


def test_a_devices_name_stays_text(edited_device):
    page = kb.explain(kb.plan(GATE, edited_device('name = "et-soc-1"', 'name = "<b>x"')))._repr_html_()
    assert "&lt;b&gt;x" in page


@pytest.mark.parametrize("device", ["rtx-4090", "h100-sxm", "m3-max-40", "rx-7900-xtx", "s26+", "npu2", "et-soc-1"])
@pytest.mark.parametrize(
    "op",
    [
        "MUL_MAT(type_a=f16,m=14336,n=1,k=4096)",
        "MUL_MAT(type_a=bf16,m=2048,n=1,k=2048)",
        "MUL_MAT(type_a=f32,m=16,n=4096,k=2048)",
        "MUL_MAT_ID(type_a=q8_0,n_mats=128,n_used=8,m=768,n=16,k=2048)",
        "FLASH_ATTN_EXT(hsk=128,nh=8,nr23=[4,1],kv=32768,nb=1)",
        "FLASH_ATTN_EXT(hsk=576,hsv=512,nh=1,nr23=[1,1],kv=65536,nb=1)",
    ],
)
def test_no_interval_starts_under_the_roofline_of_the_bytes(op, device):
    plan = kb.plan(op, device)
    result = kb.explain(plan)
    assert plan.op.bytes / plan.roofline.bytes_per_s <= result.low <= result.seconds


def test_only_an_operand_that_is_declared_hot_is_spared_the_dram():
    hot, cold = (kb.explain(kb.plan(MulMat(32, 2048, 2048), "gfx1151", hot_activations=one)) for one in (True, False))
    assert hot.low < hot.roofline_seconds <= cold.low


@pytest.mark.parametrize("device", ["rtx-4090", "s26+", "npu2", "et-soc-1", "gfx1151"])
def test_every_parameter_that_can_limit_an_op_has_words(device):
    plan = kb.plan(GATE, device, SplitK)
    assert [name for name in plan.device.timed if plan.device_hardware.in_words(name) == name] in ([], ["clock"])


def test_explain_and_estimate_say_what_limits_an_op():
    explained = kb.explain(kb.plan("MUL_MAT(type_a=q4_0,m=4096,n=1,k=4096)", "rtx-4090"))
    for result in (explained, kb.estimate("llama-3-8b", "rtx-4090", "Q4_0")):
        assert "reading the weights (fallback_bandwidth)" in " ".join(repr(result).split())
    assert explained.bound == "fallback_bandwidth"
