from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kernelbook as kb
from kernelbook.catalogue import load_device
from kernelbook.design.ops.routing import chances, typical_routing
from kernelbook.shapes import FlashAttn, MulMat, MulMatId
from kernelbook.spelling import parse_op


def plan(op, device, build=12000, backend=None):
    return kb.plan(op, load_device(device, None, backend).model_copy(update={"build": build}))


def dense(type, k=4096):
    return lambda tokens: MulMat(4096, k, tokens, type)


def experts(type, rows=768):
    return lambda tokens: MulMatId(rows, 2048, tokens, 128, 8, weight_type=type)


# Each kernel with the first number of tokens that it takes, as read in llama.cpp f5e6915c2.
@pytest.mark.parametrize(
    ("op", "device", "starts"),
    [
        (dense("q4_k"), "rtx-5090", {"vector": 1, "few-row": 4, "tile": 25}),
        (dense("q4_k", k=1024), "rtx-5090", {"vector": 1, "tile": 6}),
        (dense("q4_0"), "rtx-5090", {"vector": 1, "tile": 9}),
        (dense("q8_0"), "dgx-spark", {"vector": 1, "few-row": 2, "tile": 25}),
        (dense("q2_k"), "orin-nano-super", {"vector": 1, "tile": 2}),
        (dense("q4_k"), "rtx-2080-ti", {"vector": 1, "tile": 9}),
        (dense("q4_k"), "v100-32", {"vector": 1, "tile": 6, "library": 64}),
        (dense("q4_k"), "p40", {"vector": 1, "tile": 9}),
        (dense("q4_k"), "p100-16", {"vector": 1, "library": 9}),
        (dense("bf16"), "h100-sxm", {"vector": 1, "few-row": 2, "library": 17}),
        (dense("f16"), "rx-7900-xtx", {"vector": 1, "few-row": 4, "library": 9}),
        (dense("q8_0"), "gfx1151", {"vector": 1, "tile": 7}),
        (dense("q6_k"), "gfx1151", {"vector": 1, "tile": 9, "library": 257}),
        (dense("q6_k"), "rx-7900-xtx", {"vector": 1, "tile": 9, "library": 129}),
        (dense("q4_k"), "mi100", {"vector": 1, "tile": 3, "library": 257}),
        (dense("q4_k"), "m4-max-40", {"vector": 1, "few-row": 3, "tile": 17}),
        (experts("bf16"), "h100-sxm", {"vector": 1, "few-row": 2, "library": 513}),
        (experts("bf16", rows=2048), "h100-sxm", {"vector": 1, "few-row": 2, "library": 129}),
        (experts("f16"), "mi210", {"vector": 1, "few-row": 9, "library": 513}),
        (experts("f8_e4m3"), "h100-sxm", {"vector": 1, "library": 9}),
        (experts("q4_k"), "rtx-4090", {"vector": 1, "few-row": 9, "tile": 25}),
        (experts("q4_k"), "gfx1151", {"vector": 1, "tile": 5}),
        (experts("q4_k"), "p100-16", {"vector": 1, "tile": 9}),
    ],
)
def test_the_kernel_changes_where_upstreams_does(op, device, starts):
    kernels = {
        tokens: plan(op(tokens), device).backend_kernel() for tokens in [*range(1, 66), 128, 129, 256, 257, 512, 513]
    }
    assert {kernel: tokens for tokens, kernel in reversed(kernels.items())} == starts


@pytest.mark.parametrize(
    ("model", "quant", "device"),
    [
        ("llama-3-8b", "Q4_K_M", "rtx-5090"),
        ("llama-3-8b", "Q8_0", "dgx-spark"),
        ("llama-3-8b", "Q4_K_M", "gfx1151"),
        ("llama-3-8b", "F16", "rtx-4090"),
        ("qwen3-30b-a3b", "BF16", "h100-sxm"),
    ],
)
def test_one_more_token_makes_no_cliff(model, quant, device):
    rates = [rate.tokens_per_s for rate in kb.estimate(model, device, quant, range(1, 33), 0)]
    assert min(after / before for before, after in pairwise(rates)) > 0.8
    assert rates[8] > 0.95 * rates[7]


@given(
    st.integers(1, 300), st.sampled_from([(32, 4), (128, 8), (16, 1), (8, 8)]), st.sampled_from([0, 0.05, 0.22, 0.6])
)
def test_every_view_of_the_routing_agrees(tokens, sizes, affinity):
    op = MulMatId(64, 64, tokens, *sizes, affinity=affinity)
    by_tokens = op.experts * chances(op)
    assert by_tokens.sum() == pytest.approx(op.experts)
    assert by_tokens @ np.arange(tokens + 1) == pytest.approx(tokens * op.used)
    assert op.touched == pytest.approx(by_tokens[1:].sum(), abs=0.501)
    assert (sum(typical_routing(op)), np.count_nonzero(typical_routing(op))) == (tokens * op.used, op.touched)
    assert parse_op(str(op)) == op


def test_two_tokens_share_experts_as_their_affinity_says():
    op = MulMatId(64, 64, 2, 1000, 100, affinity=0.2)
    assert op.touched == 200 - 100 * (0.1 + 0.2 * 0.9)
    with pytest.raises(kb.InputError, match="affinity"):
        parse_op("MUL_MAT_ID(n_mats=8,n_used=2,m=64,n=2,k=64,affinity=1)")


def test_the_roofline_counts_only_the_experts_that_a_few_sequences_touch():
    (rate,) = kb.estimate("gpt-oss-120b", "dgx-spark", None, 0, 32, 512, 2048, parallel=32, build=7941)
    assert rate.low < 353.31 < rate.high <= rate.roofline_tokens_per_s  # published by ggml-org


def test_several_sequences_keep_their_own_interval_after_a_calibration_to_one():
    log = "| test | t/s |\n| tg32 | 150 |\n| tg32 @ d4096 | 135 |\n"
    device = kb.calibrate(log, "llama-3-8b", "rtx-4090", "Q4_K_M").device
    one, several = (kb.estimate("llama-3-8b", device, "Q4_K_M", 0, 32, parallel=parallel)[0] for parallel in (1, 8))
    assert one.high / one.low < 1.1 < 1.3 < several.high / several.low


def test_a_stride_that_is_a_large_power_of_two_slows_attention_only_on_gfx1151():
    def slowdown(device):
        """Of 32 heads over 31, for each head."""
        wide, odd = (kb.explain(plan(FlashAttn(n, n, 1, 32768, 128, 128), device)).seconds / n for n in (32, 31))
        return wide / odd

    assert slowdown("gfx1151") > 1.3
    assert slowdown("rx-7900-xtx") == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("model", ["llama-3-8b", "gpt-oss-20b"])
def test_a_few_old_rates_do_not_make_a_card_slower_than_its_twin_with_slower_memory(model):
    for xtx, w7900 in zip(kb.estimate(model, "rx-7900-xtx"), kb.estimate(model, "w7900"), strict=True):
        assert xtx.tokens_per_s > w7900.tokens_per_s


def test_an_m5_uses_its_matrix_units_only_in_builds_that_reach_them():
    def prefill(device, build):
        return kb.estimate("llama-2-7b", device, "Q4_0", n_gen=0, build=build)[0].tokens_per_s

    assert prefill("m5-max-40", 6000) < 1.5 * prefill("m4-max-40", 6000) < 0.5 * prefill("m5-max-40", 10600)
    matrix_rate = load_device("m5-max-40").figures["matrix_rate"]
    assert (matrix_rate.status, "No peak is published" in matrix_rate.source) == ("assumed", True)


def test_fp8_runs_on_its_own_matrix_units_from_ada_on():
    def gain(device):
        return kb.speedup(*(plan(dense(type)(2048), device) for type in ("bf16", "f8_e4m3"))).value

    assert gain("rtx-3090") < 1.1 < 1.25 < gain("rtx-4090")
