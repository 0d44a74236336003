from functools import partial

import jax
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import kernelbook as kb
from kernelbook.ops import reference


def operands(experts=4, tokens=3, used=2, shared=True, skew=0):
    random = np.random.default_rng(tokens)
    w, x = random.standard_normal((experts, 19, 64)), random.standard_normal((tokens, 1 if shared else used, 64))
    return w, x, random.integers(0, max(experts - skew, 1), (tokens, used))


def test_the_reference_on_a_case_done_by_hand():
    w, x = [[[1, 0]], [[0, 1]], [[1, 1]]], [[[2, 3], [5, 7]]]
    assert reference.mul_mat_id(w, x, [[2, 0]]).tolist() == [[[5], [5]]]
    assert reference.mul_mat_id(w, [[[2, 3]]], [[1, 0]]).tolist() == [[[3], [2]]]


@pytest.mark.parametrize(
    ("implementation", "type"), [("xla", "f32"), ("xla", "mxfp4"), ("cpu", "f16"), ("cpu", "mxfp4"), ("cpu", "q4_0")]
)
@settings(max_examples=8)
@given(sizes=st.tuples(st.integers(1, 12), st.integers(1, 40), st.integers(1, 4), st.booleans(), st.integers(0, 12)))
@example(sizes=(2, 300, 2, False, 0))
@example(sizes=(12, 300, 2, True, 11))
@example(sizes=(128, 1, 8, True, 0))
def test_any_routing(assert_rounded_right, implementation, type, sizes):
    w, x, ids = operands(*sizes)
    w = kb.quantize(w, type)
    result = kb.mul_mat_id(w, x, ids, implementation=implementation)
    product = partial(reference.mul_mat_id, kb.dequantize(w), ids=ids)
    assert result.shape == (*ids.shape, 19)
    if implementation == "cpu" and type != "f16":
        assert_rounded_right(result, product, x, type)
    else:
        assert reference.relative_error(result, product(x)) < 1e-5


@pytest.mark.parametrize(("implementation", "type"), [("xla", "f32"), ("cpu", "f32"), ("cpu", "q8_0")])
@pytest.mark.parametrize("bad", [-1, 4, 2**31 - 1, 2**32 + 1])
def test_an_id_out_of_range_raises_or_gives_nan(bad, implementation, type):
    w, x, ids = operands()
    w, x = kb.quantize(w, type), np.rint(16 * x).clip(-63, 63) / 32
    x[..., ::32], x[..., 1::32] = 127 / 32, 0  # so that int8 holds it exactly
    expected = reference.mul_mat_id(kb.dequantize(w), x, ids)
    ids[1, 0], expected[1, 0] = bad, np.nan
    with pytest.raises(kb.InputError, match=rf"ids\[1, 0\] is {bad}, but there are 4 experts"):
        kb.mul_mat_id(w, x, ids)
    with jax.enable_x64(bad > 2**31):
        result = jax.jit(partial(kb.mul_mat_id, implementation=implementation))(w, x, ids)
    np.testing.assert_allclose(result, expected, atol=1e-4)


def test_narrow_ids_vmap_grad_and_no_tokens(usual_compiler):
    w, x, ids = operands(experts=256)
    both = jax.vmap(kb.mul_mat_id, (None, 0, 0))(w, np.stack([x, -x]), np.stack([ids, ids]).astype(np.uint8))
    np.testing.assert_allclose(both[1], -reference.mul_mat_id(w, x, ids), atol=1e-4)
    dx = jax.grad(lambda x: kb.mul_mat_id(w, x, ids).sum())(x)
    np.testing.assert_allclose(dx[:, 0], w[ids].sum(axis=(1, 2)), atol=1e-4)
    assert kb.mul_mat_id(w, x[:0], ids[:0]).shape == (0, 2, 19)


def test_bad_input():
    w, x, ids = operands()
    for arguments, cause in [
        ((w[0], x, ids), "takes shapes"),
        ((w, x[..., :32], ids), "k=64, but .* k=32"),
        ((w, x[:2], ids), "for ids of shape"),
        ((w, np.repeat(x, 3, axis=1), ids), "1 or used"),
        ((w, x, ids * 1.0), "must be integers"),
    ]:
        with pytest.raises(kb.InputError, match=cause):
            kb.mul_mat_id(*arguments)
