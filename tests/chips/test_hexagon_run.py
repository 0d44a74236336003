"""The Hexagon kernels on real bytes. A small VTCM makes small ops take many chunks."""

from itertools import permutations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from orders import run_shuffled

import kernelbook as kb
from kernelbook.chips.hexagon import formats
from kernelbook.ops import reference
from kernelbook.ops.weights import stored_rows
from kernelbook.shapes import FlashAttn, MulMat, MulMatId

LIMIT = 5e-4  # ggml's
QUANTISED = ["q4_0", "q4_1", "q8_0", "mxfp4"]
VARIANTS = st.sampled_from(["before", "after"])


def uniform(*shape):
    return np.random.default_rng(shape).uniform(-1, 1, shape).astype(np.float32)


def case(op):
    """The op's arguments and options, and its result in float64."""
    if isinstance(op, FlashAttn):
        q = uniform(op.sequences, op.heads, op.tokens, op.dk) * 4
        k, v = (uniform(op.sequences, op.kv_heads, op.kv, size).astype(np.float16) for size in (op.dk, op.dv))
        noise = uniform(op.tokens, op.kv)
        mask = np.where(noise > 0.5, -np.inf, noise * 3).astype(np.float16) if op.mask else None
        arrays, options = (q, k, v[..., ::-1, :], mask), {"sinks": uniform(op.heads) * 10 if op.sinks else None}
        options |= {"max_bias": op.max_bias, "logit_softcap": op.logit_softcap}
        return arrays, options, reference.flash_attn_ext(*arrays, **options)
    if isinstance(op, MulMatId):
        w, x = kb.quantize(uniform(op.experts, op.rows, op.k), op.weight_type), uniform(op.inputs, op.k)
        x, ids = x.reshape(op.tokens, -1, op.k), (uniform(op.tokens, op.used) ** 2 * op.experts).astype(int)
        return (w, x, ids), {}, reference.mul_mat_id(kb.dequantize(w), x, ids)
    w = kb.quantize(uniform(*op.batch[::-1], op.rows, op.k), op.weight_type)
    x = uniform(*np.multiply(op.batch, op.repeat)[::-1], op.tokens, op.k)
    return (w, x), {}, reference.mul_mat(kb.dequantize(w), x)


def error(plan):
    arrays, options, expected = case(plan.op)
    result = kb.run(plan, *arrays, **options)
    assert (result.shape, result.dtype) == (expected.shape, np.float32)
    return reference.nmse(result, expected)


@pytest.mark.parametrize("type", [*QUANTISED, "f16", "f32"])
@pytest.mark.parametrize(("kernel", "tokens"), [("hmx-tiled", 70), ("hvx-tiled", 1), ("hvx-tiled", 3), ("hvx-flat", 9)])
def test_every_product_kernel_and_type(phone, type, kernel, tokens):
    sizes = {"chunk_tokens": 64, "chunk_rows": 64} if kernel == "hmx-tiled" else {"depth": 2}
    plan = kb.plan(MulMat(416, 160, tokens, type), phone, kernel=kernel, threads=3, **sizes)
    assert error(plan) < (1e-4 if type in QUANTISED and kernel != "hmx-tiled" else 1e-6)


@settings(max_examples=12)
@given(
    st.builds(
        MulMat, st.integers(1, 400), st.sampled_from([32, 96, 512]), st.integers(1, 150), st.sampled_from(QUANTISED)
    ),
    VARIANTS,
    st.integers(1, 8),
)
def test_any_product_as_solved(phone, op, variant, threads):
    plan = kb.plan(op, phone, variant=variant, vtcm_size=0.25, threads=threads)
    assert plan.kernel != "cpu"
    assert error(plan) < LIMIT


@pytest.mark.parametrize("variant", ["before", "after"])
@pytest.mark.parametrize(
    ("op", "kernel"),
    [
        (MulMat(300, 256, 20, "q4_0"), "hmx-tiled"),
        (MulMat(352, 128, 45, "f16", batch=(2, 2), repeat=(3, 2)), "hmx-tiled"),
        (MulMat(64, 64, 45, "f16", batch=(2, 1), repeat=(1, 2)), "hmx-tiled"),
        (MulMat(19, 33, 5, "f32", batch=(2, 2), repeat=(2, 1)), "hvx-flat"),
        (MulMat(19, 33, 1, "f16", batch=(2, 1)), "hvx-flat"),
        (MulMat(19, 33, 1, "f16", repeat=(2, 1)), "hvx-tiled"),
        (MulMat(19, 33, 7, "f16"), "hvx-tiled"),
        (MulMat(300, 64, 2, "q8_0", parts=(200, 50, 50)), "hvx-tiled"),
        (MulMatId(300, 256, 60, 5, 2, True, "mxfp4"), "hmx-tiled"),
        (MulMatId(70, 64, 9, 40, 3, False, "q4_1"), "hmx-tiled"),
        (MulMatId(70, 64, 1, 40, 3, True, "q4_0"), "hvx-tiled"),
        (MulMatId(70, 64, 4, 5, 3, False, "mxfp4"), "hvx-tiled"),
        (MulMatId(8, 64, 4, 5, 3, False, "f16"), "cpu"),
        (FlashAttn(6, 2, 37, 333, 64, 128, 2, True, True, 8.0, 5.0), "hmx-pipe"),
        (FlashAttn(4, 2, 9, 200, 128, 64, mask=False), "hmx-pipe"),
        (FlashAttn(3, 3, 6, 150, 64, 64, sinks=True), "hmx-seq"),
        (FlashAttn(6, 2, 3, 333, 72, 40, 2, True, True, 8.0, 5.0), "hvx"),
        (FlashAttn(1, 1, 1, 64, 64, 64, mask=False), "hvx"),
    ],
    ids=str,
)
def test_the_other_forms(phone, op, kernel, variant):
    # The kernels can take several sequences, though the backend never gives them any.
    forced = {"kernel": kernel} if isinstance(op, FlashAttn) and op.sequences > 1 else {}
    plan = kb.plan(op, phone, variant=variant, threads=4, vtcm_size=0.25 if op.flops > 3e6 else 8, **forced)
    assert plan.kernel == kernel
    assert error(plan) < LIMIT / 5


@settings(max_examples=10)
@given(st.integers(1, 5), st.integers(1, 70), st.integers(1, 700), st.sampled_from([24, 64]), VARIANTS, st.booleans())
def test_any_attention_as_solved(phone, group, tokens, kv, size, variant, compact):
    op = FlashAttn(2 * group, 2, tokens if size == 64 else tokens % 7 + 1, kv, size, size)
    plan = kb.plan(op, phone, variant=variant, vtcm_size=0.5, compact_diagonal=compact)
    assert plan.kernel != "cpu"
    assert error(plan) < LIMIT / 5


@pytest.mark.parametrize("kernel", ["hmx-pipe", "hmx-seq", "hvx"])
def test_hidden_rows_a_mask_for_each_head_and_a_scale(phone, kernel):
    op = FlashAttn(4, 2, 5, 256, 64, 64)
    (q, k, v, _), mask = case(op)[0], uniform(2, 5, 256) * 3
    mask[:, 1], mask[0, 2, :200] = -np.inf, -np.inf
    for one in (mask, mask[0]):
        result = kb.run(kb.plan(op, phone, kernel=kernel), q[0], k[0], v[0], one, scale=0.3)
        assert reference.nmse(result, reference.flash_attn_ext(q[0], k[0], v[0], one, scale=0.3)) < LIMIT / 5
        assert not result[1].any()


def test_a_32k_context(phone):
    assert error(kb.plan(FlashAttn(8, 1, 8, 32768, 64, 64), phone)) < LIMIT / 5


def test_the_number_formats_are_the_devices(phone):
    """HMX rounds its results to f16. HVX's tiled kernel shares a scale among 128 activations, and the flat one 32."""
    w, x = kb.quantize(np.eye(128) * 127, "q8_0"), uniform(1, 128)
    x[0, 0] = 508
    hmx, tiled, flat = (
        kb.run(kb.plan(MulMat(128, 128, 1, "q8_0"), phone, kernel=kernel), w, x)[0]
        for kernel in ("hmx-tiled", "hvx-tiled", "hvx-flat")
    )
    np.testing.assert_array_equal(hmx, (x[0].astype(np.float16).astype(np.float32) * 127).astype(np.float16))
    assert not tiled[1:].any()
    assert not flat[1:32].any()
    np.testing.assert_allclose(flat[32:], x[0, 32:] * 127, atol=0.6)


def test_hmx_clamps_mxfp4_scales_to_f16(phone):
    w = kb.quantize(np.diag([4 * 2.0**-15, 4 * 2.0**-14, *[0] * 30]), "mxfp4")
    hmx, hvx = (
        np.asarray(kb.run(kb.plan(MulMat(32, 32, 1, "mxfp4"), phone, kernel=kernel), w, np.full((1, 32), 127)))[0, :2]
        for kernel in ("hmx-tiled", "hvx-tiled")
    )
    assert (hmx.tolist(), hvx.tolist()) == ([0, 127 * 2.0**-12], [127 * 2.0**-13, 127 * 2.0**-12])


def test_where_a_tile_keeps_each_weight():
    values = np.random.default_rng(0).integers(-7, 8, (32, 32))
    values[:, 0] = -8
    tile = formats.repack(stored_rows(kb.quantize(values, "q4_0")), "q4_0")[0, 0]
    assert tile[32 * 5 + 7] == values[7, 10] + 8 + 16 * (values[7, 11] + 8)
    assert tile[512:].view(np.float16).tolist() == [1] * 32
    values[:, 0] = 127
    tile = formats.repack(stored_rows(kb.quantize(values, "q8_0")), "q8_0")[0, 0].view(np.int8)
    assert (len(tile), *tile[64 * 5 + 14 :][:2]) == (1088, *values[7, 10:12])


PRODUCT = MulMat(192, 64, 70, "q4_0"), {"chunk_rows": 32, "chunk_tokens": 64}
GEMV = MulMat(320, 64, 1, "q4_0"), {"depth": 2, "threads": 2}
EXPERTS = MulMatId(96, 64, 20, 2, 2, True, "q4_0"), {"chunk_rows": 32}
ATTENTION = FlashAttn(2, 1, 16, 256, 64, 64), {}
ROWS = FlashAttn(2, 1, 1, 256, 64, 64), {}


@pytest.mark.parametrize(
    ("setting", "fault", "rule"),
    [
        (PRODUCT, {"place": "output 1@output 0"}, "race"),
        (PRODUCT, {"place": "staging@activations"}, "overlap"),
        (PRODUCT, {"place": "output 0@8388608"}, "out-of-bounds"),
        (PRODUCT, {"wait_dma": False}, "race"),
        (PRODUCT, {"wait_hmx": False}, "race"),
        (GEMV, {"place": "scratch@activations"}, "overlap"),
        (GEMV, {"wait_dma": False}, "race"),
        (EXPERTS, {"place": "f16 weights 0@activations"}, "overlap"),
        (ATTENTION, {"place": "V tiles 1@V tiles 0"}, "race"),
        (ATTENTION, {"place": "probabilities@Q tiles"}, "overlap"),
        (ATTENTION, {"wait_hmx": False}, "race"),
        (ROWS, {"place": "V blocks@K blocks"}, "overlap"),
    ],
)
def test_a_wrong_plan_fails_the_check_and_gets_a_wrong_answer(phone, setting, fault, rule):
    op, sizes = setting
    plan = kb.plan(op, phone, **sizes, **fault)
    assert rule in {finding.rule for finding in plan.check()}
    assert error(plan) > 100 * LIMIT


@pytest.mark.parametrize(("op", "sizes"), [PRODUCT, GEMV, ATTENTION, ROWS], ids=["hmx", "hvx", "hmx-pipe", "rows"])
def test_every_move_that_the_checker_passes_keeps_the_answer(phone, op, sizes):
    stock, (arrays, options, _) = kb.plan(op, phone, **sizes), case(op)
    expected, verdicts = kb.run(stock, *arrays, **options), []
    for a, b in permutations(stock.buffers, 2):
        plan = kb.plan(op, phone, **sizes, place=f"{a.name}@{b.name}")
        verdicts.append(bool(plan.check()))
        if not verdicts[-1]:
            np.testing.assert_array_equal(kb.run(plan, *arrays, **options), expected, plan.place)
    assert np.mean(verdicts) > 0.7


@pytest.mark.parametrize(("op", "sizes"), [PRODUCT, GEMV, EXPERTS, ATTENTION, ROWS])
@pytest.mark.parametrize("variant", ["before", "after"])
def test_any_legal_order_gives_the_same_bits(phone, op, sizes, variant):
    plan, (arrays, options, _) = kb.plan(op, phone, variant=variant, **sizes), case(op)
    expected = kb.run(plan, *arrays, **options)
    for seed in range(3):
        np.testing.assert_array_equal(run_shuffled(plan, *arrays, seed=seed, **options), expected)


def test_bad_arguments(phone):
    (w, x), (experts, rows, ids), (q, k, v, mask) = (case(op)[0] for op, _ in (PRODUCT, EXPERTS, ATTENTION))
    for op, arrays, options, cause in [
        (PRODUCT[0], (kb.quantize(w, "q8_0"), x), {}, "is for q4_0, and the weight is q8_0"),
        (PRODUCT[0], (w, x), {"scale": 2}, "takes no options"),
        (MulMat(192, 256, 70, "iq2_xxs"), (np.ones((192, 256)), np.ones((70, 256))), {}, "costed but not run"),
        (EXPERTS[0], (experts, rows), {}, "not 2 arrays"),
        (EXPERTS[0], (experts, rows, ids + 2), {}, "there are 2 experts"),
        (EXPERTS[0], (experts, rows[:5], ids[:5]), {}, "the plan is for"),
        (ATTENTION[0], (q, k), {}, "not 2 arrays"),
        (ATTENTION[0], (q, k, v), {"scael": 1}, "Did you mean 'scale'"),
        (ATTENTION[0], (q[:, :1], k, v), {}, r"a \(2, 16, 64\) q"),
        (FlashAttn(2, 1, 16, 256, 64, 64, mask=False), (q, k, v, mask), {}, "no room for a mask"),
    ]:
        with pytest.raises(kb.InputError, match=cause):
            kb.run(kb.plan(op, phone), *arrays, **options)
