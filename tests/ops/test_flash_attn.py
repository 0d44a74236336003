from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import kernelbook as kb
from kernelbook.ops import reference
from kernelbook.ops.weights import from_bytes, stored_rows


@pytest.fixture(params=["xla", "cpu"], scope="module")
def attend(request):
    return partial(kb.flash_attn_ext, implementation=request.param)


def uniform(*shape):
    return np.random.default_rng(shape).uniform(-1, 1, shape).astype(np.float32)


def masking(*shape):
    return np.where(uniform(*shape) > 0.5, -np.inf, uniform(*shape) * 3).astype(np.float16)


def assert_right(attend, q, k, v, mask=None, **options):
    result = attend(q, k, v, mask, **options)
    expected = reference.flash_attn_ext(q, kb.dequantize(k), kb.dequantize(v), mask, **options)
    assert (result.shape, result.dtype) == (expected.shape, np.float32)
    assert reference.relative_error(result, expected) < 1e-5


@pytest.mark.parametrize(
    "attend", [reference.flash_attn_ext, kb.flash_attn_ext, partial(kb.flash_attn_ext, implementation="xla")]
)
def test_cases_done_by_hand(attend):
    """Three heads, one token, and two keys whose scores are 0 and log 3 and whose values are 0 and 1."""
    q, k, v = np.ones((3, 1, 1)), np.array([[[0], [np.log(3)]]]), np.array([[[0.0], [1.0]]])

    def second_weight(*mask, **options):
        return np.ravel(attend(q, k, v, *mask, **options))

    def sigmoid(x):
        return 1 / (1 + np.exp(-np.asarray(x)))

    assert second_weight() == pytest.approx([3 / 4] * 3)
    assert second_weight(scale=2) == pytest.approx([9 / 10] * 3)
    assert second_weight(sinks=np.log([4, 2, 8]), scale=1) == pytest.approx([3 / 8, 3 / 6, 3 / 12])
    assert second_weight([[0, 5.0]], logit_softcap=1) == pytest.approx([sigmoid(0.8 + 5)] * 3)
    assert second_weight([[0, -16.0]], max_bias=8, scale=0) == pytest.approx(sigmoid([-1, -1 / 16, -4]), rel=1e-5)
    assert second_weight([[-np.inf, -np.inf]]).tolist() == [0, 0, 0]


@given(
    heads=st.tuples(st.integers(1, 3), st.integers(1, 4)),
    sizes=st.tuples(st.integers(1, 140), st.integers(1, 1100), st.integers(1, 40), st.integers(1, 40)),
    masked=st.booleans(),
    sunk=st.booleans(),
    max_bias=st.sampled_from([0, 8]),
    softcap=st.sampled_from([0, 0.5]),
)
@example(heads=(2, 3), sizes=(257, 1025, 72, 40), masked=True, sunk=True, max_bias=8, softcap=10)
def test_any_shape_and_option(attend, heads, sizes, masked, sunk, max_bias, softcap):
    (kv_heads, group), (tokens, kv, dk, dv) = heads, sizes
    q, k, v = uniform(kv_heads * group, tokens, dk) * 4, uniform(kv_heads, kv, dk), uniform(kv_heads, kv, dv) + 1
    mask, sinks = masking(tokens, kv) if masked else None, uniform(len(q)) * 10 if sunk else None
    assert_right(
        attend, q, k.astype(np.float16), v, mask, max_bias=max_bias * masked, logit_softcap=softcap, sinks=sinks
    )


@settings(max_examples=12)
@given(
    sizes=st.tuples(st.integers(1, 3), st.integers(1, 5), st.integers(1, 3), st.integers(1, 1100)),
    masked=st.booleans(),
    options=st.sampled_from([{}, {"logit_softcap": 0.5}, {"logit_softcap": 50}]),
)
@example(sizes=(1, 1, 1, 1), masked=False, options={})
@example(sizes=(2, 3, 2, 777), masked=True, options={"max_bias": 8, "sinks": uniform(6) * 10})
def test_decode(attend, sizes, masked, options):
    kv_heads, group, tokens, kv = sizes
    k, v = uniform(2, kv_heads, kv, 64).astype(np.float16), (uniform(2, kv_heads, kv, 48) + 1).astype(np.float16)
    assert_right(
        attend, uniform(2, kv_heads * group, tokens, 64) * 4, k, v, masking(tokens, kv) if masked else None, **options
    )


@pytest.mark.parametrize("tokens", [1, 40])
def test_infinity_and_nan_come_through(attend, usual_compiler, tokens):
    q, k, v = np.abs(uniform(4, tokens, 32)), uniform(4, 200, 32), uniform(4, 200, 48)
    q[0, 0, 0], k[1, 150, 0], k[2, 3, 0], v[3, 7, :2] = np.nan, np.inf, -np.inf, [np.inf, np.nan]
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(attend(q, k, v), reference.flash_attn_ext(q, k, v), atol=1e-5)


def test_threads_and_scan(attend):
    qs, k, v = uniform(40, 4, 1, 32), uniform(1, 3000, 32), uniform(1, 3000, 48) + 1
    expected = reference.flash_attn_ext(qs, k[None], v[None])
    with ThreadPoolExecutor(8) as pool:
        assert reference.relative_error(list(pool.map(lambda q: attend(q, k, v), qs)), expected) < 1e-5
    assert reference.relative_error(jax.lax.map(lambda q: attend(q, k, v), qs), expected) < 1e-5


@pytest.mark.parametrize("leading", [(), (2,), (4,), (2, 1), (4, 2)])
def test_keys_are_shared_by_neighbours_and_masks_repeat(attend, leading):
    assert_right(attend, uniform(4, 4, 3, 8), uniform(2, 2, 9, 8), uniform(2, 2, 9, 5), masking(*leading, 32, 9))


@pytest.mark.parametrize("tokens", [3, 40])
def test_a_quantised_cache(attend, tokens):
    k, v = kb.quantize(uniform(2, 601, 64), "q8_0"), kb.quantize(uniform(2, 601, 32), "q4_0")
    mask = np.zeros((tokens, 601), np.float32)
    mask[:, :21], mask[:, 203:260] = -np.inf, -np.inf  # so that runs of keys start within a group
    assert_right(attend, uniform(4, tokens, 64), k, v)
    assert_right(attend, uniform(4, tokens, 64), k, v, mask)


def test_huge_queries_over_a_quantised_cache(attend, usual_compiler):
    k, v = kb.quantize(uniform(2, 601, 64), "q8_0"), kb.quantize(uniform(2, 601, 32), "q4_0")
    assert_right(attend, uniform(4, 3, 64) * np.float32(1e32), k, v, scale=1e-32)


def test_hidden_keys_of_a_quantised_cache_may_hold_anything(attend, usual_compiler):
    """They share their groups with keys that are seen."""
    q, k, v, mask = uniform(4, 3, 64), uniform(2, 601, 64), uniform(2, 601, 32), np.zeros((3, 601), np.float32)
    k, v = kb.quantize(k, "q8_0"), kb.quantize(v, "q4_0")
    hidden = [0, 5, 100, 399, *range(590, 601)]
    mask[:, hidden] = -np.inf
    expected = reference.flash_attn_ext(q, kb.dequantize(k), kb.dequantize(v), mask)

    def spoilt(cache):
        rows = stored_rows(cache).copy()
        rows[:, hidden] = 0xFF
        return from_bytes(rows, cache.type, cache.shape)

    assert reference.relative_error(attend(q, spoilt(k), spoilt(v), mask), expected) < 1e-5
    mask[:, 5] = -200  # it is seen, though its weight underflows
    assert np.isnan(attend(q, k, spoilt(v), mask)).all()


@pytest.mark.parametrize("heads", [2, 14])
def test_hidden_rows_blocks_and_stale_cache(attend, usual_compiler, heads):
    q, k, v, mask = uniform(heads, 3, 32), uniform(1, 1300, 32), uniform(1, 1300, 48), np.zeros((3, 1300))
    mask[0], mask[1, :1100], mask[:, 1250:] = -np.inf, -np.inf, -np.inf
    mask[:, 1150] = -np.inf
    expected = reference.flash_attn_ext(q, k, v, mask)
    k[:, 1250:] = v[:, 1250:] = k[:, 1150] = v[:, 1150] = np.nan
    result = attend(q, k, v, mask)
    assert reference.relative_error(result, expected) < 1e-5
    assert not result[0].any()
    k[0, 1200] = np.nan
    assert np.isnan(attend(q, k, v, mask)[1:]).all()


def test_large_scores_and_empty_axes(attend):
    assert_right(attend, np.round(uniform(1, 2, 4) * 500), np.round(uniform(1, 700, 4) * 9), uniform(1, 700, 4))
    assert attend(uniform(2, 0, 4), uniform(1, 5, 4), uniform(1, 5, 3)).shape == (0, 2, 3)
    assert attend(uniform(1, 1, 4), uniform(1, 0, 4), uniform(1, 0, 2)).tolist() == [[[0, 0]]]


def test_a_32k_context_runs(attend, usual_compiler):
    assert_right(attend, uniform(4, 40, 64), uniform(2, 32768, 64).astype(np.float16), uniform(2, 32768, 64) + 1)


def test_memory_does_not_grow_with_the_context(attend, usual_compiler):
    def spare_bytes(tokens, kv):
        shapes = [((8, tokens, 64), np.float32), *[((2, kv, 64), np.float16)] * 2, ((tokens, kv), np.float16)]
        compiled = jax.jit(attend).lower(*(jax.ShapeDtypeStruct(*shape) for shape in shapes)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert spare_bytes(4096, 32768) < 1.1 * spare_bytes(256, 1024)
    assert spare_bytes(1, 1 << 20) < 1.1 * spare_bytes(1, 1 << 15)


def test_vmap_and_grad(attend):
    q, k, v = uniform(2, 4, 3, 8), uniform(2, 2, 9, 8), uniform(2, 2, 9, 5)
    np.testing.assert_allclose(jax.vmap(attend)(q, k, v), reference.flash_attn_ext(q, k, v), atol=1e-6)
    step, mask = 1e-6 * uniform(*q.shape).astype(np.float64)[::-1], masking(3, 9)
    mask[0] = -np.inf
    change = (reference.flash_attn_ext(q + step, k, v, mask) - reference.flash_attn_ext(q, k, v, mask)).sum()
    slope = jax.grad(lambda q: attend(q, k, v, mask).sum())(q)
    assert np.vdot(slope, step) == pytest.approx(change, rel=1e-3)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"q": uniform(3, 2, 8)}, "3 heads of q are not a multiple of the 2"),
        ({"q": uniform(4, 2, 7)}, "same head size"),
        ({"q": uniform(2, 8)}, "all have 3 axes"),
        ({"v": uniform(2, 6, 8)}, "differ only in their head size"),
        ({"mask": uniform(2, 6)}, r"must end in \(tokens, kv\) = \(2, 5\)"),
        ({"mask": uniform(3, 2, 5)}, "not a multiple of the mask's 3"),
        ({"mask": uniform(2, 1, 2, 5)}, "1 sequences of q"),
        ({"mask": uniform(2, 5) > 0}, "not boolean"),
        ({"sinks": uniform(2)}, "each of 4 heads"),
        ({"max_bias": 8}, "needs a mask"),
        ({"logit_softcap": -1}, "at least 0"),
        ({"implementation": "gpu"}, 'no "gpu" kernel'),
        ({"scale": [1, 2]}, "one number"),
        ({"implementation": "cpu", "v": kb.quantize(uniform(2, 5, 32), "q4_1")}, "must each be one of f32, f16, bf16"),
    ],
)
def test_bad_input(changes, cause):
    with pytest.raises(kb.InputError, match=cause):
        kb.flash_attn_ext(**{"q": uniform(4, 2, 8), "k": uniform(2, 5, 8), "v": uniform(2, 5, 8)} | changes)
