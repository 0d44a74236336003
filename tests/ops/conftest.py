from functools import partial
from importlib.util import find_spec

import pytest

import kernelbook as kb

HAS_TRITON = find_spec("jax.experimental.pallas.triton") is not None


@pytest.fixture
def has_triton():
    return HAS_TRITON


@pytest.fixture
def pallas(monkeypatch):
    """Without a GPU, implementation="gpu" runs in Pallas's interpreter."""
    if not HAS_TRITON:
        return
    from kernelbook.ops.gpu import products

    if products.platform_refusal():
        monkeypatch.setattr(products, "platform_refusal", lambda: None)
        monkeypatch.setattr(products, "mul_mat", partial(products.mul_mat, interpret=True))


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    """Without Triton, a test of the GPU kernels passes only by ending in the error that says so."""
    parameters = pyfuncitem.callspec.params if hasattr(pyfuncitem, "callspec") else {}
    uses_gpu = "pallas" in pyfuncitem.fixturenames and parameters.get("mul_mat", "gpu") == "gpu"
    if HAS_TRITON or not uses_gpu:
        return (yield)
    with pytest.raises(kb.InputError, match="need Pallas's Triton backend"):
        yield
    return True
