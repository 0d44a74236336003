from functools import partial

import pytest

from kernelbook.ops.gpu import products


@pytest.fixture
def pallas(monkeypatch, request):
    """Without a GPU, implementation="gpu" runs in Pallas's interpreter."""
    if not products.platform_refusal():
        return
    parameters = request.node.callspec.params if hasattr(request.node, "callspec") else {}
    if products.backend() == "mosaic" and parameters.get("mul_mat") == "gpu":
        pytest.skip("Mosaic's interpreter would take minutes, so test_gpu.py gives it smaller shapes")
    monkeypatch.setattr(products, "platform_refusal", lambda: None)
    monkeypatch.setattr(products, "mul_mat", partial(products.mul_mat, interpret=True))
