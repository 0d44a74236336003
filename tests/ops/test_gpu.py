"""The Pallas kernels, in the backend that this JAX has: natively on an NVIDIA GPU, and otherwise in its interpreter."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import kernelbook as kb
from kernelbook.bench import contenders, run
from kernelbook.bench.cases import Case
from kernelbook.ops import gpu, reference
from kernelbook.shapes import MulMat


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@pytest.mark.parametrize("type", ["f32", "q4_0"])
@settings(max_examples=5)
@given(rows=st.integers(1, 40), blocks=st.integers(1, 20), tokens=st.integers(1, 8))
@example(rows=33, blocks=17, tokens=1)
def test_decode(pallas, type, rows, blocks, tokens):
    w, x = kb.quantize(normal(2, rows, 32 * blocks), type), normal(2, tokens, 32 * blocks)
    assert (
        reference.relative_error(kb.mul_mat(w, x, implementation="gpu"), reference.mul_mat(kb.dequantize(w), x)) < 1e-5
    )


@pytest.mark.parametrize(("type", "rows", "k", "tokens"), [("f32", 250, 2100, 70), ("q4_0", 8200, 4128, 2)])
@pytest.mark.skipif(bool(gpu.platform_refusal()), reason="the interpreter would take minutes")
def test_the_tiles_of_large_products(type, rows, k, tokens):
    w, x = kb.quantize(normal(rows, k), type), normal(tokens, k)
    result = kb.mul_mat(w, x, implementation="gpu")
    assert reference.relative_error(result, reference.mul_mat(kb.dequantize(w), x)) < 1e-5


@pytest.mark.parametrize(("type", "rows", "tokens"), [("f32", 32, 129), ("f32", 8191, 1), ("q4_0", 2050, 1)])
def test_they_lower_for_cuda(type, rows, tokens):
    w, x = kb.quantize(np.ones((1, rows, 2048)), type), np.ones((1, tokens, 2048), np.float32)
    card = jax.sharding.AbstractDevice("NVIDIA H100 80GB HBM3", None, "cuda")  # newer JAX will not lower without one
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=card)):
        lowered = jax.jit(gpu.mul_mat).trace(w, x).lower(lowering_platforms=("cuda",))
    assert gpu.backend() in lowered.as_text()


def test_auto_never_takes_them_and_naming_them_says_why_not():
    assert "pallas_call" not in str(jax.make_jaxpr(kb.mul_mat)(normal(32, 2048), normal(64, 2048)))
    with pytest.raises(kb.InputError, match="f32 or q4_0 weights"):
        kb.mul_mat(kb.quantize(normal(2, 32), "q8_0"), normal(1, 32), implementation="gpu")
    if jax.default_backend() == "cpu":
        with pytest.raises(kb.InputError, match="needs an NVIDIA GPU"):
            kb.mul_mat(normal(3, 1001), normal(1, 1001), implementation="gpu")


@pytest.mark.parametrize(
    "case", [Case("gpu-tall-skinny", MulMat(32, 256, 9)), Case("gpu-decode", MulMat(16, 64, 1, "q4_0"))]
)
def test_the_benchmark_times_them_beside_xla(pallas, case, monkeypatch):
    monkeypatch.setattr(contenders, "dram_bytes", lambda _: 1000)
    monkeypatch.setattr(contenders, "_GPU_TURNS", 2)
    monkeypatch.setattr(contenders, "_LONGEST_CHAIN", 2)
    result = run.measure(case, 1, {"f32": 1e12}, [])
    assert (list(result["peers"]), result["missing"]) == (["XLA"], [])
    assert max(result["nmse"].values()) < 1e-10


def test_an_older_card_under_a_jax_without_triton_is_told_what_it_needs(monkeypatch):
    monkeypatch.setattr(gpu, "backend", lambda: "mosaic")
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    for capability, is_refused in [("8.9", True), ("9.0", False), ("12.0", False)]:
        card = SimpleNamespace(device_kind="NVIDIA", compute_capability=capability)
        monkeypatch.setattr(jax, "devices", lambda card=card: [card])
        assert ("needs Hopper or later" in str(gpu.platform_refusal())) == is_refused
