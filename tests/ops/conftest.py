from functools import partial

import numpy as np
import pytest

from kernelbook.ops import gpu
from kernelbook.ops.cpu.vector import INSTRUCTION_SET


@pytest.fixture
def pallas(monkeypatch, request):
    """Without a GPU, implementation="gpu" runs in Pallas's interpreter."""
    if not gpu.platform_refusal():
        return
    parameters = request.node.callspec.params if hasattr(request.node, "callspec") else {}
    if gpu.backend() == "mosaic" and parameters.get("mul_mat") == "gpu":
        pytest.skip("Mosaic's interpreter would take minutes, so test_gpu.py gives it smaller shapes")
    monkeypatch.setattr(gpu, "platform_refusal", lambda: None)
    monkeypatch.setattr(gpu, "mul_mat", partial(gpu.mul_mat, interpret=True))


@pytest.fixture(scope="session")
def assert_rounded_right(as_int8):
    """Each token has exactly the product of its int8 values, or else one that a second round has made far better."""

    def check(result, product, x, type):
        in_pairs = INSTRUCTION_SET in ("AVX2", "AVX-512") and type.startswith(("q8", "iq4"))
        rounded, exact = product(as_int8(x, in_pairs)), product(x)
        once, twice = (np.abs(result - one).max(axis=-1) / (np.abs(one).max() or 1) for one in (rounded, exact))
        assert (result.shape, result.dtype) == (exact.shape, np.float32)
        assert ((once < 1e-5) | (twice < 1e-4)).all()

    return check
