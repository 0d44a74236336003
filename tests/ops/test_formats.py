"""Every block format, on any bytes, against the gguf package."""

import gguf
import jax
import numpy as np
import pytest

import kernelbook as kb
from kernelbook.formats import FORMATS
from kernelbook.ops import reference
from kernelbook.ops.weights import from_bytes

every_format = pytest.mark.parametrize("type", FORMATS)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def any_blocks(type, *shape):
    """With finite scales."""
    format = FORMATS[type]
    raw = np.random.default_rng(shape).integers(
        0, 256, (*shape[:-1], shape[-1] // format.values, format.bytes), np.uint8
    )
    raw[..., format.scale_at + 1 : format.scale_at + format.scale_bytes : 2] &= 0xBF
    if format.has_exponent:
        raw[..., 0] = raw[..., 0] // 16 + 120
    return raw.reshape(*shape[:-1], -1)


@pytest.mark.parametrize("type", [type for type in FORMATS if type != "q8_1"])  # which that package cannot read
def test_any_bytes_come_back_and_mean_what_they_do_to_the_gguf_package(usual_compiler, type):
    kind, raw = gguf.GGMLQuantizationType[type.upper()], any_blocks(type, 2, 21, 512)
    assert (FORMATS[type].values, FORMATS[type].bytes) == gguf.GGML_QUANT_SIZES[kind]
    w = from_bytes(raw, type, (2, 21, 512))
    assert (w.shape, w.tobytes()) == ((2, 21, 512), raw.tobytes())
    np.testing.assert_allclose(kb.dequantize(w), gguf.dequantize(raw, kind), rtol=1e-6, atol=1e-9)


@every_format
def test_a_weight_is_not_expanded(type):
    w = kb.quantize(normal(32, 512), type)
    assert 1 <= sum(part.nbytes for part in jax.tree.leaves(w)) / len(w.tobytes()) < 1.04


@every_format
def test_quantising_loses_what_the_bits_must(type):
    values = normal(40, 512)
    values[0], values[1], values[2] = 0, 3, -3
    error = reference.nmse(kb.dequantize(kb.quantize(values, type)), values.astype(np.float64))
    assert error < 4 * 4.0 ** -FORMATS[type].bits
    if not FORMATS[type].has_exponent:
        with pytest.raises(kb.InputError, match="its scales are float16"):
            kb.quantize(values * 1e10, type)


@pytest.mark.parametrize("type", ["f16", "q8_0", "q6_k"])
def test_rows_are_gathered(type):
    w, rows = kb.quantize(normal(37, 256), type), np.array([[36, 0], [17, 17]])
    np.testing.assert_allclose(kb.dequantize(w, rows), kb.dequantize(w)[rows], rtol=1e-6)
    under_jit = jax.jit(kb.dequantize)(w, np.array([3, 37, -1]))
    assert np.isnan(under_jit).all(axis=1).tolist() == [False, True, True]
    for bad, cause in [([37], "no row 37"), ([-1], "no row -1"), ([0.5], "must be integers")]:
        with pytest.raises(kb.InputError, match=cause):
            kb.dequantize(w, bad)


def test_q8_0_is_the_same_under_jit(usual_compiler):
    values = normal(2, 21, 96) * np.logspace(-4, 3, 21, dtype=np.float32)[:, None]
    values[0, 0] = 0
    assert jax.jit(lambda array: kb.quantize(array, "q8_0"))(values).tobytes() == kb.quantize(values, "q8_0").tobytes()
    values[1, 2, 3] = np.nan
    back = jax.jit(lambda array: kb.dequantize(kb.quantize(array, "q8_0")))(values)
    assert np.isnan(back).sum() == 32


def test_a_kernel_that_lacks_a_type_refuses_it_and_takes_its_values(pallas):
    w, x = kb.quantize(normal(8, 256), "q4_k"), normal(1, 256)
    values = kb.dequantize(w)
    expected = reference.mul_mat(values, x)
    with pytest.raises(kb.InputError, match="f32 or q4_0 weights"):
        kb.mul_mat(w, x, implementation="gpu")
    assert reference.relative_error(kb.mul_mat(values, x, implementation="gpu"), expected) < 1e-5
    assert reference.relative_error(kb.run(kb.plan("MUL_MAT(m=8,n=1,k=256)", "gfx1151"), w, x), expected) < 1e-5
    assert kb.run(kb.plan("MUL_MAT(type_a=q8_0,m=8,n=1,k=256)", "s26+"), values, x).shape == (1, 8)

    q, cache = x[None], kb.quantize(normal(1, 9, 256), "q4_k")
    values = kb.dequantize(cache)
    expected = reference.flash_attn_ext(q, values, values)
    with pytest.raises(kb.InputError, match="K and V must each be one of"):
        kb.flash_attn_ext(q, cache, cache, implementation="cpu")
    assert reference.relative_error(kb.flash_attn_ext(q, cache, cache), expected) < 1e-5
    assert reference.relative_error(kb.flash_attn_ext(q, values, values, implementation="cpu"), expected) < 1e-5
