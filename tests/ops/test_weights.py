import gguf
import jax
import numpy as np
import pytest

import kernelbook as kb

pytestmark = pytest.mark.parametrize("type", ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "mxfp4"])


def test_bytes_and_values_agree_with_the_gguf_package(usual_compiler, type):
    random, kind = np.random.default_rng(0), gguf.GGMLQuantizationType[type.upper()]
    array = (random.standard_normal((3, 20, 96)) * np.logspace(-7, 3, 20)[:, None]).astype(np.float32)
    array[0, 0], array[1, 5, 7] = 0, 300
    w, raw = kb.quantize(array, type.upper()), gguf.quantize(array, kind)
    assert (w.type, w.shape, w.tobytes()) == (type, array.shape, raw.tobytes())
    np.testing.assert_array_equal(kb.dequantize(w), gguf.dequantize(raw, kind))
    np.testing.assert_array_equal(jax.vmap(kb.dequantize)(w), kb.dequantize(w))


def test_no_rows(type):
    assert kb.mul_mat(kb.quantize(np.ones((0, 32)), type), np.ones((2, 32))).shape == (2, 0)


def test_bad_input(type):
    with pytest.raises(kb.InputError, match=f"k=40 is not a whole number of {type} blocks"):
        kb.quantize(np.ones((2, 40)), type)
    with pytest.raises(kb.InputError, match="cannot hold NaN"):
        kb.quantize(np.full((2, 32), np.nan), type)
    if type != "q8_0":
        with pytest.raises(kb.InputError, match="outside jit"):
            jax.jit(lambda array: kb.quantize(array, type))(np.ones((2, 32)))
