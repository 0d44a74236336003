"""One suite for every implementation."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import kernelbook as kb
from kernelbook.formats import FORMATS
from kernelbook.ops import reference
from kernelbook.ops.weights import from_bytes, stored_rows
from kernelbook.shapes import round_up


@pytest.fixture(params=["xla", "cpu"], scope="module")
def mul_mat(request):
    return partial(kb.mul_mat, implementation=request.param)


def on_gpu_too(test):
    """For the tests in f32."""
    return pytest.mark.usefixtures("pallas")(
        pytest.mark.parametrize("mul_mat", ["xla", "cpu", "gpu"], indirect=True)(test)
    )


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def assert_right(result, w, x):
    expected = reference.mul_mat(kb.dequantize(w), x)
    assert (result.shape, result.dtype) == (expected.shape, np.float32)
    assert reference.relative_error(result, expected) < 1e-5


def test_the_reference_on_a_case_done_by_hand():
    w = [[[1, 2], [3, 4]], [[5, 6], [7, 8]]]
    x = [[[1, 0]], [[0, 1]], [[1, 1]], [[1, -1]]]
    assert reference.mul_mat(w, x).tolist() == [[[1, 3]], [[2, 4]], [[11, 15]], [[-1, -1]]]
    assert reference.relative_error([1, 5], np.array([1, 4])) == 0.25
    assert reference.relative_error([1, np.nan], np.array([1, 4])) == np.inf


@given(
    rows=st.integers(1, 70),
    k=st.integers(1, 100),
    tokens=st.integers(1, 30),
    type=st.sampled_from(["f32", "f16", "bf16"]),
)
@example(rows=1031, k=1027, tokens=1, type="f32")
@example(rows=1031, k=1027, tokens=2, type="f16")
@example(rows=5, k=70001, tokens=4, type="f32")
@example(rows=70001, k=3, tokens=7, type="f32")
@example(rows=33, k=4100, tokens=21, type="f32")
@example(rows=130, k=515, tokens=300, type="f16")
def test_any_shape(mul_mat, rows, k, tokens, type):
    w, x = kb.quantize(normal(rows, k), type), normal(tokens, k)
    assert_right(mul_mat(w, x), w, x)


@on_gpu_too
@pytest.mark.parametrize(("rows", "k", "tokens"), [(32, 2048, 9), (32, 2048, 64), (33, 130, 13)])
def test_tall_and_skinny(mul_mat, rows, k, tokens):
    w, x = normal(rows, k), normal(tokens, k)
    assert_right(mul_mat(w, x), w, x)
    assert_right(jax.vmap(mul_mat, (None, 0))(w, np.stack([x, -x])), w, np.stack([x, -x]))


@pytest.mark.parametrize(
    ("w_batch", "x_batch"), [((), (3,)), ((2,), (2,)), ((2,), (6,)), ((2, 3), (4, 6)), ((3,), (2, 3)), ((1, 1), ())]
)
@on_gpu_too
def test_broadcasting_is_ggmls(mul_mat, w_batch, x_batch):
    w, x = normal(*w_batch, 301, 133), normal(*x_batch, 2, 133)
    assert_right(mul_mat(w, x), w, x)


block_formats = pytest.mark.parametrize("type", FORMATS)


def in_whole_blocks(type, shape):
    return *shape[:-1], round_up(shape[-1], FORMATS[type].values)


@pytest.fixture(scope="module")
def assert_right_in_blocks(mul_mat, assert_rounded_right):
    def check(result, w, x):
        if mul_mat.keywords["implementation"] == "xla":
            assert_right(result, w, x)
        else:
            assert_rounded_right(result, partial(reference.mul_mat, kb.dequantize(w)), x, w.type)
        assert reference.nmse(result, reference.mul_mat(kb.dequantize(w), x)) < 5e-4

    return check


@block_formats
@settings(max_examples=6)
@given(
    shapes=st.tuples(st.integers(8, 70), st.integers(1, 5), st.integers(1, 20)).map(
        lambda n: ((n[0], 32 * n[1]), (n[2], 32 * n[1]))
    )
)
@example(shapes=((1100, 2048), (15, 2048)))
@example(shapes=((17, 16384), (37, 16384)))
@example(shapes=((2, 3, 7, 96), (4, 3, 2, 96)))
def test_block_formats(mul_mat, assert_right_in_blocks, type, shapes):
    shapes = [in_whole_blocks(type, shape) for shape in shapes]
    w, x = kb.quantize(normal(*shapes[0]), type), normal(*shapes[1])
    assert_right_in_blocks(jax.jit(mul_mat)(w, x), w, x)


@block_formats
def test_outliers_zero_blocks_and_extreme_codes(mul_mat, assert_right_in_blocks, type):
    values, x = np.random.default_rng(0).standard_t(4, (40, 512)), normal(7, 512)
    values[0], values[1, :64] = -1, 0
    x[0], x[1], x[2, 32:96] = 0, -3, 0
    x[3, 5], x[4, ::32] = 3000, 50
    x[5], x[6] = x[5] * 1e-20, x[6] * 1e20
    w = kb.quantize(values, type)
    for result, token in zip(mul_mat(w, x), x, strict=True):
        assert_right_in_blocks(result[None], w, token[None])


@block_formats
def test_any_bytes_are_a_weight(mul_mat, assert_right_in_blocks, type):
    """Files hold codes that our quantiser never writes, such as -128."""
    format = FORMATS[type]
    scales = slice(format.scale_at, format.scale_at + format.scale_bytes)
    blocks = np.random.default_rng(0).integers(0, 256, (20, format.bytes), np.uint8)
    blocks[:3] = [[0x80], [0xFF], [0x77]]
    blocks[:, scales] = stored_rows(kb.quantize(normal(20, format.values), type))[:, scales]
    w = from_bytes(blocks, type, (20, format.values))
    x = np.sign(normal(3, format.values)) * [[1], [0], [0]] + [[0], [1], [-1]]
    assert_right_in_blocks(mul_mat(w, x), w, x)


@pytest.mark.parametrize("type", ["q8_0", "iq4_nl"])
def test_the_largest_codes_saturate_no_sum(mul_mat, assert_right_in_blocks, type):
    """Each token's neighbours share a sign, and a half rounds up in both. The last token takes a second round."""
    w = kb.quantize(np.repeat([[1.0], [-1.0]], 64, axis=1) * (np.arange(64) % 32 > 1), type)
    x = np.tile([[63.5, 63.5], [-63.5, -63.5], [125.5, 1.5], [127, 127], [0.5, 0.5]], 32)
    x[-1, ::32], x[-1, 1::32] = 127, 0
    for result, token in zip(mul_mat(w, x), x, strict=True):
        assert_right_in_blocks(result[None], w, token[None])


@block_formats
def test_nan_and_infinity_come_through_block_formats(mul_mat, usual_compiler, type):
    (k,) = in_whole_blocks(type, (64,))
    w, x = kb.quantize(normal(37, k), type), normal(9, k)
    x[1, 3], x[4, 40], x[8, [0, 1]] = np.nan, np.inf, -np.inf
    with np.errstate(invalid="ignore"):
        expected = reference.mul_mat(kb.dequantize(w), x)
    assert np.isinf(expected[4]).any()
    np.testing.assert_allclose(mul_mat(w, x), expected, atol=0.3 * (k / 64) ** 0.5)


def test_block_formats_under_vmap_scan_and_grad(mul_mat, assert_right_in_blocks):
    w, x = kb.quantize(normal(3, 20, 64), "q4_0"), normal(3, 2, 64)
    first = jax.tree.map(lambda part: part[0], w)
    assert_right_in_blocks(jax.vmap(mul_mat)(w, x), w, x)
    assert_right_in_blocks(jax.vmap(mul_mat, (None, 0))(first, x), first, x)
    assert_right_in_blocks(jax.lax.scan(lambda _, layer: (None, mul_mat(*layer)), None, (w, x))[1], w, x)
    dx = jax.grad(lambda x: mul_mat(first, x).sum())(x[0])
    np.testing.assert_allclose(dx, np.tile(kb.dequantize(first).sum(0), (2, 1)), atol=1e-5)


@pytest.mark.parametrize("tokens", [1, 64])
def test_a_block_format_is_never_expanded_whole(mul_mat, usual_compiler, tokens):
    w = from_bytes(np.zeros((32768, 1152), np.uint8), "q4_0", (32768, 2048))
    spare = jax.jit(mul_mat).lower(w, normal(tokens, 2048)).compile().memory_analysis().temp_size_in_bytes
    assert spare < 32768 * 2048 * 4 / 10


@pytest.mark.parametrize(("rows", "k", "tokens"), [(0, 4, 2), (3, 0, 2), (3, 4, 0)])
def test_empty(mul_mat, rows, k, tokens):
    for w in (np.ones((rows, 8 * k)), kb.quantize(np.ones((rows, 8 * k)), "q4_1")):
        np.testing.assert_array_equal(mul_mat(w, np.ones((tokens, 8 * k))), np.zeros((tokens, rows)))


@on_gpu_too
def test_plain_inputs_of_any_type_and_layout(mul_mat):
    w, x = normal(40, 30).T.astype(np.float64), normal(3, 80)[::-1, ::2].astype(">f4")
    assert_right(mul_mat(w, x), w, x)
    assert mul_mat([[1, 2], [3, 4]], [[1, 1]]).tolist() == [[3, 7]]


def test_every_f16_value_is_widened_exactly(mul_mat, usual_compiler):
    w = np.arange(1 << 16, dtype=np.uint16).view(np.float16)[:, None]
    np.testing.assert_array_equal(mul_mat(w, np.ones((1, 1)))[0], w[:, 0].astype(np.float32))


@pytest.mark.parametrize("tokens", [2, 20])
@on_gpu_too
def test_nan_and_infinity_stay_in_their_own_rows(mul_mat, tokens):
    w, x = normal(17, 13), np.abs(normal(tokens, 13))
    w[2, 0], w[5, 12] = np.nan, np.inf
    np.testing.assert_allclose(mul_mat(w, x), reference.mul_mat(w, x), atol=1e-5)


@pytest.mark.parametrize("axes", [(None, 0), (0, None), (0, 0)])
def test_vmap_under_jit(mul_mat, axes):
    w, x = kb.quantize(normal(3, 9, 21), "f16"), normal(3, 2, 21)
    if axes[0] is None:
        w = jax.tree.map(lambda data: data[0], w)
    x = x[0] if axes[1] is None else x
    assert_right(jax.jit(jax.vmap(mul_mat, axes))(w, x), w, np.broadcast_to(x, (3, 2, 21)))


@on_gpu_too
def test_scan_and_grad(mul_mat):
    w, x = normal(12, 12) / 4, normal(2, 12)
    chained, _ = jax.lax.scan(lambda x, _: (mul_mat(w, x), None), x, length=3)
    assert_right(chained, w, x @ w.T @ w.T)
    dw, dx = jax.grad(lambda w, x: mul_mat(w, x).sum(), (0, 1))(w, x)
    np.testing.assert_allclose(dx, np.tile(w.sum(0), (2, 1)), atol=1e-5)
    np.testing.assert_allclose(dw, np.tile(x.sum(0), (12, 1)), atol=1e-5)


def test_calls_from_several_threads(mul_mat, assert_right_in_blocks):
    w, blocks, xs = kb.quantize(normal(1500, 320), "f32"), kb.quantize(normal(4000, 320), "q8_0"), normal(200, 1, 320)
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda x: [np.asarray(mul_mat(own, x)) for own in (w, blocks)], xs))
    assert_right(np.concatenate([result[0] for result in results]), w, xs[:, 0])
    assert_right_in_blocks(np.concatenate([result[1] for result in results]), blocks, xs[:, 0])


def test_a_weight_keeps_its_own_copy():
    array = normal(64, 64)
    w, before = kb.quantize(array, "F32"), array.copy()
    array[:] = 0
    np.testing.assert_array_equal(kb.dequantize(w), before)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: kb.mul_mat(normal(2, 3), normal(2, 4)), "has k=3, but the activation .* has k=4"),
        (lambda: kb.mul_mat(normal(2, 3), normal(3)), r"x\[None\]"),
        (lambda: kb.mul_mat(normal(3), normal(1, 3)), "a weight has shape"),
        (lambda: kb.mul_mat(normal(2, 2, 3), normal(3, 1, 3)), "must be a multiple"),
        (lambda: kb.mul_mat(normal(2, 3) * 1j, normal(1, 3)), "real numbers"),
        (lambda: kb.mul_mat(normal(2, 3), normal(1, 3), implementation="cpuu"), "Did you mean 'cpu'"),
        (lambda: kb.quantize(normal(2, 3), "fp16"), "Did you mean 'f16'"),
    ],
)
def test_bad_input(call, cause):
    with pytest.raises(kb.InputError, match=cause):
        call()


def test_vmap_over_a_block_formats_rows_is_refused():
    w = kb.quantize(np.ones((5, 37, 96)), "q4_0")
    with pytest.raises(kb.InputError, match="only its leading axes"):
        jax.vmap(lambda part: kb.mul_mat(part, np.ones((2, 96))), in_axes=1)(w)
