"""One case's operands, and each contender's way to compute it.

Entering `jit` or a ggml graph costs more than a small op, so a contender makes a chain of calls, each after the last.
ggml's buffers are as it allocates them, while ours get huge pages through NumPy.
"""

import timeit
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import kernelbook as kb
from kernelbook.bench.cases import Case
from kernelbook.bench.ggml_builds import Build, Graph, NoRepacking
from kernelbook.ops import reference
from kernelbook.ops.cpu import bridge, peaks
from kernelbook.ops.weights import Weight, from_bytes, stored_rows
from kernelbook.shapes import F32, FlashAttn, MulMat, MulMatId, ceil_div

OURS = "kernelbook"
_CHAIN_S, _LONGEST_CHAIN = 2e-3, 32
_LEAST_DRAM, _MOST_DRAM = 384 << 20, 2 << 30
_GPU_TURNS = 16  # of a chain, since a launch from the host takes as long as twenty small kernels
_READ_WIDTH = 1024  # floats that a plain read reduces to one, on a GPU
_POOL = 509  # distinct rows in a weight: quantising them all would take most of the run


class Contender(NamedTuple):
    call: Callable[[], Any]  # gives the last result
    calls: int


class Race(NamedTuple):
    contenders: dict[str, Contender]
    expected: np.ndarray
    copies: int = 1  # of the bytes that a call reads, which the calls take in turn


class _Weights(NamedTuple):
    own: list[Weight]  # copies in the op's type
    wide: list[Weight]  # copies in f32, for the libraries
    distinct: np.ndarray  # the values of the distinct rows
    picks: np.ndarray  # which of those each row is


def dram_bytes(on_gpu: bool) -> int:
    """A size that no cache holds much of."""
    sizes = [
        int(path.read_text().strip(" K\n")) << 10 for path in Path("/sys/devices/system/cpu/cpu0/cache").glob("*/size")
    ]
    return _LEAST_DRAM if on_gpu else min(max([_LEAST_DRAM, *(8 * size for size in sizes)]), _MOST_DRAM)


def _chained(op: Callable[..., jax.Array], x: np.ndarray, others: Sequence[Any], calls: int) -> Contender:
    """`op(x, other)` under one `jit`, cycling through `others`.

    To keep the calls in order, one value of x is written again after each, plus 0 times a value of its result.
    """
    corner, value = (0,) * x.ndim, x.flat[0]

    def chain(x: jax.Array, others: Sequence[Any]) -> tuple[jax.Array, jax.Array]:
        for number in range(calls):
            y = op(x, others[number % len(others)])
            again = jnp.full((1,) * x.ndim, value + 0 * y[(0,) * y.ndim])
            x = jax.lax.dynamic_update_slice(x, again, corner)  # `x.at` may copy all of x
        return x, y

    compiled, held, others = jax.jit(chain, donate_argnums=0), [jnp.array(x)], jax.device_put(others)

    def call() -> jax.Array:
        held[0], y = compiled(held[0], others)  # x is donated, and so never copied
        return y.block_until_ready()

    return Contender(call, calls)


def _chained_on_gpu(op: Callable[..., jax.Array], x: np.ndarray, others: Sequence[Any], calls: int) -> Contender:
    """As `_chained`. Writing to x would launch a kernel as long as the op's, so a barrier keeps the order."""

    def turn(others: Sequence[Any], _: int, state: Any) -> Any:
        x, results = state[0], []
        for number in range(calls):
            x, y = jax.lax.optimization_barrier((x, op(x, others[number % len(others)])))
            results.append(y)  # or XLA would drop the call
        return x, results

    @jax.jit
    def chain(x: jax.Array, others: Sequence[Any]) -> list[jax.Array]:
        start = x, [jnp.zeros_like(jax.eval_shape(op, x, others[0]))] * calls
        return jax.lax.fori_loop(0, _GPU_TURNS, partial(turn, others), start)[1]

    operands = jax.device_put((x, others))
    return Contender(lambda: chain(*operands)[-1].block_until_ready(), _GPU_TURNS * calls)


def _looped(op: Callable[[Any], Any], others: Sequence[Any], calls: int) -> Contender:
    return Contender(lambda: [op(others[number % len(others)]) for number in range(calls)][-1], calls)


def _fastest(*ways: Contender) -> Contender:
    """A peer gets the best of its ways to write the op."""
    return min(ways, key=lambda way: min(timeit.repeat(way.call, number=1, repeat=3)) / way.calls)


def _in_ggml(
    builds: Sequence[Build], fill: Callable[[Graph], None], calls: int, repacks: bool = True
) -> dict[str, Contender]:
    found = {}
    for build, repack in product(builds, [False, True] if repacks else [False]):
        with suppress(NoRepacking):
            graph = Graph(build, bridge.cores(), repack)
            fill(graph)
            found[f"{build.name} repacked" if repack else build.name] = Contender(graph, calls)
    return found


def _calls(op: MulMat | MulMatId | FlashAttn) -> int:
    return int(min(max(_CHAIN_S / (op.flops / 4e11 + op.bytes / 4e10), 1), _LONGEST_CHAIN))


@lru_cache(1)
def _weights(type: str, shape: tuple[int, ...], least_bytes: int = 1) -> _Weights:
    """The copies in each type take at least so many bytes."""
    random = np.random.default_rng(0)
    pool = kb.quantize(random.standard_normal((_POOL, shape[-1]), np.float32), type)
    values, picks = np.asarray(kb.dequantize(pool)), random.integers(0, _POOL, shape[:-1])

    def copies(rows: np.ndarray, type: str) -> list[Weight]:
        raw = rows[picks]
        return [from_bytes(raw, type, shape) for _ in range(ceil_div(least_bytes, raw.nbytes))]

    own = copies(stored_rows(pool), type)
    wide = own if type == "f32" else copies(values.view(np.uint8), "f32")
    return _Weights(own, wide, values, picks)


def _product(case: Case, op: MulMat, builds: Sequence[Build]) -> Race:
    least_bytes = dram_bytes(case.on_gpu) if case.is_streamed else 1
    own, wide, values, picks = _weights(op.weight_type, (op.rows, op.k), least_bytes)
    x = np.random.default_rng(1).standard_normal((op.tokens, op.k), np.float32)
    expected = reference.mul_mat(values, x)[:, picks]
    if case.is_streamed:
        calls, wide_calls = len(own), len(wide)
    elif case.on_gpu:
        calls = wide_calls = _LONGEST_CHAIN
    else:
        calls = _calls(op)
        wide_calls = calls if op.weight_type == "f32" else ceil_div(calls, 8)

    def chained(implementation: str, weights: list[Weight], calls: int) -> Contender:
        chain = _chained_on_gpu if case.on_gpu else _chained
        return chain(lambda x, w: kb.mul_mat(w, x, implementation=implementation), x, weights, calls)

    if case.on_gpu:  # XLA is held to full f32 precision, as the kernels are. It calls cuBLAS on the weight as f32
        xla = _fastest(chained("xla", wide, wide_calls), chained("xla", own, wide_calls))
        return Race({OURS: chained("gpu", own, calls), "XLA": xla}, expected, len(own))

    def fill(graph: Graph) -> None:
        weights = [graph.tensor(own[0], weight=True) for _ in own]
        for number in range(calls):  # each has its own activation, which ik_llama.cpp would otherwise quantise once
            graph.add("mul_mat", weights[number % len(own)], graph.tensor(x))

    gemms = [lambda x, w: x @ w.T, lambda x, w: (w @ x.T).T]
    gemvs = [lambda x, w: np.stack([w @ row for row in x])] if 1 < op.tokens <= 4 else []
    arrays, matrices = [w.stored for w in wide], [np.asarray(w.stored) for w in wide]
    contenders = {
        OURS: chained("auto", own, calls),
        **_in_ggml(builds, fill, calls),
        "BLAS": _fastest(*(_looped(partial(way, x), matrices, wide_calls) for way in gemms + gemvs)),
        "XLA": _fastest(*(_chained(way, x, arrays, wide_calls) for way in gemms)),
    }
    return Race(contenders, expected, len(own))


def _experts(op: MulMatId, builds: Sequence[Build]) -> Race:
    """With one token, each call of the chain takes other experts, as each step of decode does."""
    (w,), (wide,), values, picks = _weights(op.weight_type, (op.experts, op.rows, op.k))
    random, calls = np.random.default_rng(1), op.experts // op.touched
    x = random.standard_normal((op.tokens, op.inputs // op.tokens, op.k), np.float32)
    orders = random.random((op.tokens, op.experts)).argsort().astype(np.int32)
    routes = [orders[:, number * op.used :][:, : op.used].copy() for number in range(calls)]
    inputs, experts = np.broadcast_to(x, (op.tokens, op.used, op.k)), np.asarray(wide.stored)

    def fill(graph: Graph) -> None:
        weight, activation = graph.tensor(w, weight=True), graph.tensor(x)
        for ids in routes:
            graph.add("mul_mat_id", weight, activation, graph.tensor(ids))

    def with_blas(ids: np.ndarray) -> np.ndarray:
        y = np.empty((*ids.shape, op.rows), np.float32)
        for expert in np.unique(ids):
            y[ids == expert] = inputs[ids == expert] @ experts[expert].T
        return y

    def chained(w: Weight, implementation: str) -> Contender:
        others = [(w, ids) for ids in routes]
        return _chained(lambda x, o: kb.mul_mat_id(o[0], x, o[1], implementation=implementation), x, others, calls)

    contenders = {OURS: chained(w, "auto"), **_in_ggml(builds, fill, calls), "BLAS": _looped(with_blas, routes, calls)}
    expected = np.take_along_axis(reference.mul_mat(values, inputs), picks[routes[-1]], axis=-1)
    return Race(contenders | {"XLA": chained(wide, "xla")}, expected, copies=calls)


def _attention(op: FlashAttn, builds: Sequence[Build]) -> Race:
    random, calls = np.random.default_rng(1), _calls(op)
    q = 3 * random.standard_normal((op.heads, op.tokens, op.dk), np.float32)  # a real softmax is far from flat
    k, v = (
        kb.quantize(random.standard_normal((op.kv_heads, op.kv, n), np.float32), op.key_type) for n in (op.dk, op.dv)
    )
    mask = np.where(np.tri(op.tokens, op.kv, op.kv - op.tokens), 0, -np.inf).astype(np.float16)
    wide = kb.dequantize(k), kb.dequantize(v), jnp.asarray(mask, jnp.float32)

    def fill(graph: Graph) -> None:
        padded = np.pad(mask, ((0, -op.tokens % 64), (0, 0)), constant_values=-np.inf)  # as older builds need it
        operands = [graph.tensor(operand) for operand in (q, k, v, padded)]
        for _ in range(calls):
            graph.add("flash_attn_ext", *operands, op.dk**-0.5, 0, 0)

    def unfused(xp: Any, q: Any, operands: Any) -> Any:
        k, v, mask = operands
        scores = (q.reshape(op.kv_heads, -1, op.dk) * op.dk**-0.5) @ k.swapaxes(1, 2)
        scores = scores.reshape(op.heads, op.tokens, op.kv) + mask
        weights = xp.exp(scores - scores.max(axis=-1, keepdims=True))
        sums = (weights.reshape(op.kv_heads, -1, op.kv) @ v).reshape(op.heads, op.tokens, op.dv)
        return (sums / weights.sum(axis=-1, keepdims=True)).swapaxes(0, 1)

    def chained(implementation: str) -> Contender:
        return _chained(lambda q, o: kb.flash_attn_ext(q, *o, implementation=implementation), q, [(k, v, mask)], calls)

    contenders = {
        OURS: chained("auto"),
        **_in_ggml(builds, fill, calls, repacks=False),
        "BLAS": _looped(partial(unfused, np, q), [[np.asarray(operand) for operand in wide]], 1),
        "XLA": _fastest(chained("xla"), _chained(partial(unfused, jnp), q, [wide], calls)),
    }
    return Race(contenders, reference.flash_attn_ext(q, *wide))


def race_for(case: Case, builds: Sequence[Build]) -> Race:
    op = case.op
    if isinstance(op, MulMat):
        return _product(case, op, builds)
    return _experts(op, builds) if isinstance(op, MulMatId) else _attention(op, builds)


def reader(size: int, copies: int, calls: int, on_gpu: bool = False) -> Contender:
    """It only reads as many bytes as a case does, from as large a set, and so from the same level of memory."""
    ones = np.ones((ceil_div(size, F32 * _READ_WIDTH), _READ_WIDTH), np.float32)
    buffers = [kb.quantize(ones, "f32").stored for _ in range(copies)]
    if on_gpu:
        return _chained_on_gpu(
            lambda x, data: jnp.maximum(data, x).min(axis=1), np.zeros(1), buffers, calls // _GPU_TURNS
        )

    def in_streams(streams: int) -> Contender:
        @jax.jit
        def chain(buffers: list[jax.Array]) -> jax.Array:
            sums = jnp.zeros(1)
            for number in range(calls):
                sums = peaks.read(buffers[number % copies].ravel(), sums, streams)
            return sums

        return Contender(lambda: chain(buffers).block_until_ready(), calls)

    return _fastest(in_streams(1), in_streams(4))  # processors differ in which they read faster
