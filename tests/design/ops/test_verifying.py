"""`verify` on a user's op: it fails the usual mistakes, and passes a right kernel however touchy the function is."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kernelbook as kb
from kernelbook.design import Engine, Kernel, Op, verify

GPU = "rtx-4090"


def verified(stated, function):
    class Mine(Kernel):
        op = stated

        def body(self, block, *arrays):
            Engine(block, "warps").compute(function, *arrays[:-1], into=arrays[-1])

    return verify(Mine, GPU, orders=1)


def norm(x, eps=1e-6):
    return x / jnp.sqrt((x * x).mean(axis=1, keepdims=True) + eps)


def swiglu(w, x, activation=jax.nn.silu):
    return activation(x @ w.T)


def softmax(x, top=True):
    weights = jnp.exp(x - top * x.max(axis=1, keepdims=True))
    return weights / weights.sum(axis=1, keepdims=True)


def attention(q, k):
    return jax.nn.softmax(q @ k.T) @ k


def turned(x, positions):
    return x * jnp.cos(positions[:, None] * 1e-4 ** (jnp.arange(64, dtype=x.dtype) / 64))


def stored(x, rows, cache):
    return cache.at[rows].set(x)


NORM = Op(norm, x=(4, 256))
GLU = Op(swiglu, w=((16, 256), "q4_0"), x=(2, 256))
SOFTMAX = Op(lambda x: jax.nn.softmax(x), x=(4, 256))
ROUGH_SUM = Op(lambda x: x + 1, x=((256, 256), "f16"))
BEST = Op(lambda x: x.argmax(axis=1), x=(4, 256))
TURN = Op(turned, x=(4, 64), positions=np.arange(4))
CACHE = Op(stored, x=(1, 64), rows=np.array([9]), cache=((4096, 64), "f16"))
MUTANTS = {
    "no eps, into Q8_1": (Op(norm, x=(4, 256), results="q8_1"), lambda x: norm(x, 0), "activations of about 0.000977"),
    "no maximum behind a scale": (
        Op(lambda x: jax.nn.softmax(x / 11), x=(4, 256)),
        lambda x: softmax(x / 11, top=False),
        "not finite",
    ),
    "a maximum that starts at 0": (
        Op(lambda x: x.max(axis=1), x=(4, 256)),
        lambda x: x.max(axis=1, initial=0),
        "negative",
    ),
    "an index for a position": (TURN, lambda x, positions: turned(x, jnp.arange(4) + 0 * positions), "in reverse"),
    "no eps": (NORM, lambda x: norm(x, 0), "activations of about 0.000977"),
    "gelu for silu": (GLU, lambda w, x: swiglu(w, x, jax.nn.gelu), "NMSE"),
    "no maximum": (SOFTMAX, lambda x: softmax(x, top=False), "about 512, with values that are not finite"),
    "one wrong value": (ROUGH_SUM, lambda x: (x + 1.0).at[17, 5].add(1), "in 1 value(s): y[17, 5]"),
    "an id off by one": (BEST, lambda x: x.argmax(axis=1).at[2].add(1), "in 1 value(s): y[2]"),
}
RIGHT = {
    "frequencies as powers, far along": (
        Op(turned, x=(4, 64), positions=30_000 + np.arange(4)),
        lambda x, positions: x * jnp.cos(positions[:, None] * jnp.float32(1e-4 ** (1 / 64)) ** jnp.arange(64)),
    ),
    "the top logits for the top probabilities": (
        Op(lambda x: jax.lax.top_k(jax.nn.softmax(x), 4)[1], x=(4, 64)),
        lambda x: jax.lax.top_k(x, 4)[1],
    ),
    "a norm by rsqrt": (NORM, lambda x: x * jax.lax.rsqrt((x * x).sum(axis=1, keepdims=True) / 256 + 1e-6)),
    "silu spelt out": (GLU, lambda w, x: swiglu(w, x, lambda y: y / (1 + jnp.exp(-y)))),
    "a softmax with its maximum": (SOFTMAX, softmax),
    "an id by sorting": (BEST, lambda x: x.argsort(axis=1)[:, -1]),
    "a sharp softmax": (Op(attention, q=(4, 64), k=(48, 64)), lambda q, k: softmax((k @ q.T).T) @ k),
    "a sharp softmax in f16": (
        Op(attention, q=(4, 64), k=((48, 64), "f16")),
        lambda q, k: softmax(q.astype(jnp.float16).astype(jnp.float32) @ k.astype(jnp.float32).T) @ k,
    ),
    "a sum that cancels": (
        Op(lambda x: (x + 100).mean(axis=1) - 100, x=(4, 256)),
        lambda x: (x[:, ::-1] + 100).sum(axis=1) / 256 - 100,
    ),
    "a sine of large angles": (Op(lambda x: jnp.sin(1000 * x / 3), x=(4, 256)), lambda x: jnp.sin(x * (1000 / 3))),
    "minus infinity in a result": (
        Op(lambda x: jnp.where(jnp.tri(8) > 0, x, -jnp.inf), x=(8, 8)),
        lambda x: x + jnp.log(jnp.tri(8)),
    ),
    "a quantised result": (Op(norm, x=(4, 256), results="q4_0"), lambda x: norm(3 * x, 9e-6)),
}


@pytest.mark.parametrize("name", MUTANTS)
def test_a_mutant_fails_for_its_own_reason(name):
    op, function, message = MUTANTS[name]
    assert message in verified(op, function).failures[0]


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_kernel_passes(name):
    (trial,) = verified(*RIGHT[name])
    assert trial.failures == []
    assert trial.nmse is not None


@pytest.mark.parametrize("shift", [0, 1])
def test_a_row_that_is_stored_one_off_passes_the_check_but_not_verify(shift):
    class Store(Kernel):
        op = Op(lambda cache, x, rows: cache.at[rows].set(x), cache=((4096, 32), "q8_0"), x=(1, 32), rows=np.array([7]))

        def body(self, block, cache, x, rows):
            Engine(block, "warps").copy(x[0], into=cache[rows.known[0] + shift])

    assert kb.plan(Store.op, GPU, Store).check() == []
    assert verify(Store, GPU, orders=1).passed == (shift == 0)


@pytest.mark.parametrize("shift", [0, 1])
def test_a_row_that_is_gathered_one_off_passes_the_check_but_not_verify(shift):
    class Gather(Kernel):
        op = Op(lambda table, ids: table[ids], table=(64, 8), ids=np.array([7, 3]))

        def blocks(self):
            return 2

        def body(self, block, table, ids, y):
            Engine(block, "warps").copy(table[ids.known[block.index] + shift], into=y[block.index])

    assert kb.plan(Gather.op, GPU, Gather).check() == []
    assert verify(Gather, GPU, orders=1).passed == (shift == 0)


def test_a_size_that_is_written_into_the_kernel_fails_on_the_other_sizes():
    op = Op(lambda x: x.mean(axis=1), x=(2, "width"), width=256)
    own, *others = verified(op, lambda x: x.sum(axis=1) / 256)
    assert own.failures == []
    assert [bool(trial.failures) for trial in others] == [True] * max(len(others), 3)


def test_a_wrong_second_result_is_named():
    class Both(Kernel):
        op = Op(lambda x: {"low": x.min(axis=1), "high": x.max(axis=1)}, x=(4, 32))

        def body(self, block, x, low, high):
            Engine(block, "warps").compute(lambda x: (x.min(axis=1), abs(x).max(axis=1)), x, into=(low, high))

    assert "in high" in verify(Both, GPU, orders=1).failures[0]


def test_a_function_that_random_inputs_break_asks_for_samples():
    with pytest.raises(kb.InputError, match="give it sample values"):
        verified(Op(lambda x: jnp.log(x), x=(4, 8)), jnp.log)
    assert verified(Op(lambda x: jnp.log(x), x=np.arange(1.0, 9.0)), jnp.log)


@pytest.mark.parametrize("factor", [1, 1.1])
def test_the_rest_of_a_cache_does_not_hide_a_wrong_update(factor):
    class Store(Kernel):
        op = CACHE

        def body(self, block, x, rows, cache):
            Engine(block, "warps").compute(lambda x: factor * x, x[0], into=cache[rows.known[0]])

    assert CACHE.flops < 100
    assert verify(Store, GPU, orders=1).passed == (factor == 1)


def test_sizes_that_the_function_does_not_take_are_passed_over():
    def pairs(x):
        return x.reshape(len(x), -1, 2).sum(axis=-1)

    trials = verified(Op(pairs, x=("tokens", lambda half: 2 * half), tokens=2, half=8), pairs)
    assert trials.passed
    assert {"x 3x6 f32", "x 37x74 f32"} <= {trial.op.split("(")[1].split(";")[0] for trial in trials}
    odd = verified(Op(pairs, x=(2, "width"), width=8), pairs)
    assert odd.passed
    assert [trial.op.split()[1] for trial in odd] == ["2x8", "2x2", "2x38"]
