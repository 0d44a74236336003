"""ggml's own CPU backend as the oracle, at its own limit. `make test` builds it."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kernelbook as kb
from kernelbook.bench.ggml_builds import Graph, installed
from kernelbook.ops import reference
from kernelbook.ops.weights import TYPES
from kernelbook.shapes import BLOCKS

pytest.importorskip("ggml")
LIMIT = 5e-4
types = pytest.mark.parametrize("type", [type for type in TYPES if type != "q8_1"])  # ggml multiplies by no such weight


def uniform(*shape):
    return np.random.default_rng(shape).uniform(-1, 1, shape).astype(np.float32)


def assert_agree(op, operands, *numbers, **options):
    graph = Graph(installed(), 2)
    sinks = options.get("sinks")
    tensors = [operand if operand is None else graph.tensor(operand) for operand in operands]
    graph.add(op, *tensors, *numbers, sinks=sinks if sinks is None else graph.tensor(sinks))
    for implementation in ("cpu", "xla"):
        result = getattr(kb, op)(*operands, **options, implementation=implementation)
        assert (1,) * (4 - result.ndim) + result.shape == graph.shape()
        assert reference.nmse(result.ravel(), graph().astype(np.float64)) < LIMIT


@types
@settings(max_examples=4)
@given(st.integers(16, 70), st.integers(2, 9), st.integers(1, 20), st.sampled_from([((), ()), ((2, 3), (4, 6))]))
def test_mul_mat(type, rows, blocks, tokens, leading):
    k = max(BLOCKS[type][0], 32) * blocks
    assert_agree(
        "mul_mat",
        (kb.quantize(uniform(*leading[0], rows, k), type), uniform(*leading[1], tokens, k)),
    )


@types
@settings(max_examples=3)
@given(st.integers(3, 9), st.integers(1, 3), st.integers(1, 30), st.booleans())
def test_mul_mat_id(type, experts, used, tokens, shared):
    ids = uniform(tokens, experts).argsort()[:, :used].astype(np.int32)
    assert_agree(
        "mul_mat_id", (kb.quantize(uniform(experts, 40, 256), type), uniform(tokens, 1 if shared else used, 256), ids)
    )


@pytest.mark.parametrize("type", ["q8_0", "q4_0"])
@pytest.mark.parametrize("tokens", [1, 35])
def test_flash_attn_ext_with_a_quantised_cache(type, tokens):
    k, v = (kb.quantize(uniform(2, 203, size), type) for size in (64, 96))
    mask = np.where(uniform(tokens, 203) > 0.5, -np.inf, 0).astype(np.float16)
    assert_agree("flash_attn_ext", (4 * uniform(8, tokens, 64), k, v, mask), 0.2, 0, 0, scale=0.2)


@settings(max_examples=16)
@given(
    sizes=st.tuples(
        st.integers(1, 2), st.sampled_from([1, 3, 4]), st.sampled_from([1, 3, 35, 75]), st.integers(1, 300)
    ),
    mask_heads=st.sampled_from([0, 1, 2]),
    sunk=st.booleans(),
    max_bias=st.sampled_from([0, 8]),
    softcap=st.sampled_from([0, 10]),
)
def test_flash_attn_ext(sizes, mask_heads, sunk, max_bias, softcap):
    (sequences, group, tokens, kv), max_bias = sizes, max_bias * bool(mask_heads)
    k, v = (uniform(sequences, 2, kv, size).astype(np.float16) for size in (64, 48))
    noise = uniform(sequences, mask_heads, tokens, kv)
    mask = np.where(noise > 0.5, -np.inf, noise).astype(np.float16) if mask_heads else None
    operands, sinks = (
        (4 * uniform(sequences, 2 * group, tokens, 64), k, v, mask),
        uniform(2 * group) * 5 if sunk else None,
    )
    options = {"scale": 0.2, "max_bias": max_bias, "logit_softcap": softcap}
    assert_agree("flash_attn_ext", operands, *options.values(), **options, sinks=sinks)
