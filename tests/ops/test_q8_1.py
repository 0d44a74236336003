"""Q8_1, which the gguf package cannot write, against ggml's own quantiser."""

from ctypes import c_int64, c_void_p

import numpy as np
import pytest

import kernelbook as kb
from kernelbook.bench.ggml_builds import installed

NORMAL = np.random.default_rng(0).standard_normal((8, 256), np.float32)
VALUES = {
    "normal": NORMAL,
    "of one sign": np.abs(NORMAL) + 3,
    "tiny": NORMAL * 1e-6,
    "zeros": np.zeros((1, 32), np.float32),
    "half way between codes": np.array([[127, *np.arange(-15, 16) + 0.5]], np.float32),
}


@pytest.mark.parametrize("name", VALUES)
def test_its_bytes_are_ggmls(name):
    pytest.importorskip("ggml")
    values = VALUES[name]
    stored = np.zeros(values.size // 32 * 36, np.uint8)
    quantise = installed().quantize_row_q8_1_ref
    quantise.restype, quantise.argtypes = None, [c_void_p, c_void_p, c_int64]
    quantise(values.ctypes.data, stored.ctypes.data, values.size)
    assert kb.quantize(values, "q8_1").tobytes() == stored.tobytes()


def test_it_holds_the_values_of_q8_0_and_their_sum():
    weight = kb.quantize(NORMAL, "q8_1")
    values = np.asarray(kb.dequantize(weight))
    sums = np.frombuffer(weight.tobytes(), np.float16)[1::18]
    np.testing.assert_array_equal(values, kb.dequantize(kb.quantize(NORMAL, "q8_0")))
    np.testing.assert_allclose(sums, values.reshape(-1, 32).sum(axis=1), rtol=2e-3, atol=1e-5)


def test_a_sum_beyond_f16_is_refused():
    with pytest.raises(kb.InputError, match="q8_1 cannot hold"):
        kb.quantize(np.full((1, 32), 3000, np.float32), "q8_1")
