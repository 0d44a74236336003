import numpy as np
import pytest

import kernelbook as kb
from kernelbook.book import study
from kernelbook.chips.hexagon_rx2 import dots, row_pairs
from kernelbook.chips.hexagon_rx2.hvx import Hvx, rounded_old
from kernelbook.ops import reference
from kernelbook.shapes import FlashAttn, MulMat


def plan(op, **overrides):
    return kb.plan(op, "8gen2", "hexagon-rx2", **overrides)


def uniform(*shape):
    return np.random.default_rng(shape).uniform(-1, 1, shape).astype(np.float32)


def counts(head_size, arch, paired):
    """For two results: the operations of the sums alone, of f32 and f16 dots and of a tail; loads; and stores."""
    key, zeros, one = np.zeros(head_size, np.float16), np.zeros(32, np.float32), np.float32(1)
    qf32 = Hvx(73).add(zeros, zeros)
    alone, wide, narrow, tail = units = [Hvx(arch) for _ in range(4)]
    queries = {wide: key.astype(np.float32), narrow: key}
    if paired:
        dots.reduce_two(alone, zeros, zeros)
        dots.tail(tail, zeros, zeros, "merged")
        for hvx, query in queries.items():
            dots.dot_rx2(hvx, query, key, key, one)
    else:
        dots.tail(tail, qf32, qf32, "single")
        for _ in range(2):
            dots.reduce_one(alone, qf32)
            for hvx, query in queries.items():
                dots.dot(hvx, query, key, one)
    accesses = wide.accesses["load"], narrow.accesses["load"], wide.accesses["store"]
    return [*(hvx.counts.total() for hvx in units), *accesses]


@pytest.mark.parametrize("c", [1, 2, 4])
def test_the_counts_of_operations(c):
    columns = [counts(64 * c, arch, paired) for arch, paired in [(73, False), (73, True), (79, True)]]
    assert np.transpose(columns).tolist() == [
        [30, 15, 10],
        [14 * c + 36, 12 * c + 17, 12 * c + 12],
        [6 * c + 36, 8 * c + 17, 8 * c + 12],
        [33, 15, 10],
        [6 * c, 4 * c, 4 * c],
        [4 * c, 3 * c, 3 * c],
        [2, 1, 1],
    ]


def test_the_steps_are_charged_what_the_code_counts():
    def saved(keys):
        op = FlashAttn(1, 1, 1, keys, 64, 64)
        return plan(op, variant="before").vector_ops(keys) - plan(op).vector_ops(keys)

    assert [saved(keys) for keys in (31, 32, 63, 128)] == [0, 16 * 21, 16 * 21, 64 * 21]
    single, merged = (row_pairs.counted("q4_0", 2048, 73, version).total() for version in ("single", "merged"))
    assert single - merged == 18 - 4


@pytest.mark.parametrize("arch", [73, 79])
def test_the_paired_sum_keeps_its_vectors_apart(arch):
    a, b = uniform(2, 32) + np.array([[1], [50]])
    np.testing.assert_allclose(
        dots.reduce_two(Hvx(arch), a.astype("f4"), b.astype("f4")), [a.sum(), b.sum()] * 16, rtol=1e-6
    )


def test_the_old_format_rounds_to_odd_unless_it_can_halve():
    units = np.array([0, 3.9, 4.1, 5.4, 5.6, 6, 6.4, 6.6, -6.2, 8])
    rounded = rounded_old(np, units * 2.0**-23, np.int64(0))
    assert (rounded.value * 2**23).tolist() == [1, 3, 5, 5, 6, 6, 6, 7, -6, 9]
    assert rounded.exponent.tolist() == [0, 0, 0, 0, 1, 1, 1, 0, 1, 0]


def test_the_new_format_matches_ieee_until_its_lanes_move():
    hvx, (a, b) = Hvx(79), uniform(2, 500, 32) * np.float32([[[1]], [[37]]])
    np.testing.assert_array_equal(hvx.to_ieee(hvx.add(a, b)), a + b)
    np.testing.assert_array_equal(hvx.to_ieee(hvx.multiply(a, b)), a * b)
    moved = hvx.to_ieee(hvx.rotate(hvx.add(a, b), 32))
    assert 0.3 < (moved != a + b).mean() < 0.7
    np.testing.assert_array_max_ulp(moved, a + b, 1)


@pytest.mark.parametrize("version", ["single", "first", "merged"])
@pytest.mark.parametrize("arch", [73, 79])
@np.errstate(all="ignore")
def test_only_the_first_version_on_the_new_format_loses_an_infinity(arch, version):
    hvx, ones = Hvx(arch), np.ones(32, np.float32)
    lanes = hvx.add(np.where(np.arange(32) == 5, np.inf, ones), 0 * ones)
    lanes = hvx.to_ieee(lanes) if version == "merged" else lanes
    assert np.isfinite(dots.tail(hvx, lanes, lanes, version)[0]) == ((arch, version) == (79, "first"))


@pytest.mark.parametrize(
    ("sizes", "overrides"),
    [
        ((173, 64, 64), {"variant": "before"}),
        ((173, 64, 64), {}),
        ((45, 80, 40), {"arch": 79, "f16_queries": True}),
        ((32, 128, 64), {"arch": 79, "attention": "first"}),
    ],
)
def test_attention(sizes, overrides):
    kv, dk, dv = sizes
    made = plan(FlashAttn(6, 2, 2, kv, dk, dv, sinks=True, logit_softcap=10), **overrides)
    mask = np.where(uniform(2, kv) > 0.5, -np.inf, uniform(2, kv)).astype(np.float16)
    operands = 4 * uniform(6, 2, dk), uniform(2, kv, dk).astype(np.float16), uniform(2, kv, dv).astype(np.float16), mask
    expected = reference.flash_attn_ext(*operands, sinks=uniform(6), logit_softcap=10)
    assert (made.check(), reference.nmse(kb.run(made, *operands, sinks=uniform(6)), expected) < 1e-6) == ([], True)


@pytest.mark.parametrize(
    ("type", "k", "variant"), [("q4_0", 1056, "after"), ("q8_0", 96, "before"), ("mxfp4", 96, "after")]
)
def test_products(type, k, variant):
    w, x = kb.quantize(uniform(77, k), type), uniform(3, k)
    made, wrong = (plan(MulMat(77, k, 3, type), variant=variant, wait_dma=wait) for wait in (True, False))
    errors = [reference.nmse(kb.run(one, w, x), reference.mul_mat(kb.dequantize(w), x)) for one in (made, wrong)]
    assert errors[0] < 1e-4 < 0.01 < errors[1]
    assert (made.check(), wrong.check()[0].rule) == ([], "race")


def test_what_that_backend_cannot_take_goes_to_the_cpu():
    assert "models only MUL_MAT with q4_0" in plan(MulMat(64, 64, 1, "f16")).refused[0][1]
    assert "VTCM holds" in plan(MulMat(64, 8192, 2048, "q4_0")).refused[0][1]


def test_with_nothing_fitted_the_prefill_gain_is_met_and_the_decode_gain_overstated_as_the_docs_say():
    def gains(*tests):
        how = {"design": "hexagon-rx2", "build": 9900}
        sides = (kb.estimate("llama-3.2-1b", "8gen2", "Q4_0", *tests, variant=v, **how) for v in ("before", "after"))
        return kb.speedup(*sides).speedup.to_numpy()

    prefill, decode = gains([16, 512, 2048], 0), gains(0, 1, [16, 512, 2048])
    published = study("hexagon-rx2").before_and_after("test").speedup
    assert (prefill > decode).all()
    assert prefill.min() < published.pp < prefill.max()
    assert 1 < published.tg < decode.min() < published.tg + 0.04


@pytest.mark.parametrize("design", ["hexagon-rx2", "hexagon-vtcm"])
@pytest.mark.parametrize("tokens", [1, 2, 3, 4])
def test_a_few_rounds_give_the_whole_time_where_dma_and_arithmetic_are_close(design, tokens):
    result = kb.explain(kb.plan(MulMat(8192, 2048, tokens, "q4_0"), "8gen2", design))
    assert result.seconds == pytest.approx(result.timeline.end.max(), rel=0.01)
