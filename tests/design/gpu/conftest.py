import pytest
from gpu_kernels import write_gpu


@pytest.fixture(scope="session")
def gpu(tmp_path_factory):
    """Round numbers, so that costs can be worked out by hand."""
    return write_gpu(tmp_path_factory.mktemp("gpu"))
