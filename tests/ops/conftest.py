from contextlib import suppress
from functools import partial
from importlib.util import find_spec

import jax
import pytest
from jax._src import compiler

import kernelbook as kb

HAS_TRITON = find_spec("jax.experimental.pallas.triton") is not None
# Most of these tests' time would go on optimising XLA programs that run once. A JAX that lacks an option does without.
QUICK_COMPILING = {
    "xla_backend_optimization_level": 0,
    "xla_cpu_parallel_codegen_split_count": 1,
    "xla_cpu_use_fusion_emitters": False,
}


@pytest.fixture(scope="session")
def quick_options():
    known = {}
    for name, value in QUICK_COMPILING.items():
        with suppress(jax.errors.JaxRuntimeError):
            jax.jit(lambda: 0, compiler_options={name: value})()
            known[name] = value
    return known


@pytest.fixture
def usual_compiler():
    """A test that takes this has its programs compiled as a user's are."""


@pytest.fixture(autouse=True)
def quick_compiler(request, monkeypatch, quick_options):
    if "usual_compiler" in request.fixturenames:
        return
    usual = compiler.get_compile_options

    def quick(*arguments, env_options_overrides=None, **options):
        return usual(*arguments, env_options_overrides=quick_options | (env_options_overrides or {}), **options)

    monkeypatch.setattr(compiler, "get_compile_options", quick)
    flags = [f"--{name}={str(value).lower()}" for name, value in quick_options.items()]
    monkeypatch.setenv("XLA_FLAGS", " ".join(flags), prepend=" ")  # for the processes that a test starts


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
