"""The kernels of the published timings that are no GEMM: plain loops, attention, a GEMV and sums."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp

from kernelbook.design import Block, Buffer, Engine, FlashAttn, Kernel, MulMat, Operand, ceil_div

Row = Mapping[str, str]
Call = tuple[Any, type[Kernel], dict[str, Any]]  # an op, its kernel and the overrides
STREAM_WAVES = 512  # that stand for all of a plain loop's
_DOUBLE = 2  # values of f32 that stand for one of f64
_ARRAYS_READ = {"read": 1, "scale": 1, "triad": 3}


def tile(number: Any, size: int) -> slice:
    return slice(number * size, (number + 1) * size)


class Stream(Kernel):
    """Each thread takes one f64 value of each array, as in gpu-benches. It is timed, and gives no product."""

    threads: int = 256
    blocks_per_sm: int = 2
    writes: bool = True

    def block_threads(self) -> int:
        return self.threads

    def resident(self) -> int:
        return self.blocks_per_sm * self.device.size("workers")

    def blocks(self) -> int:
        return self.op.rows // (_DOUBLE * self.threads)

    def layout(self) -> list[Buffer]:
        return [Buffer("values", (_DOUBLE * self.threads,), memory="registers")]

    def compulsory_bytes(self) -> float:
        return 0

    def body(self, block: Block, w: Operand, x: Operand, y: Operand) -> None:
        own = tile(block.index, _DOUBLE * self.threads)
        into = y[0, own] if self.writes else block.buffer("values")
        arrays = (w[own, number] for number in range(self.op.k))
        Engine(block, "warps").compute(lambda *values: sum(values[1:], values[0]), *arrays, into=into)


def of_a_stream(row: Row, workers: int) -> tuple[Call, float]:
    """With how many such calls the row's loop is. It has too many blocks to list."""
    threads, blocks_per_sm = int(row["threads"]), int(row["blocks_per_sm"])
    values = STREAM_WAVES * workers * blocks_per_sm * threads
    op = MulMat(_DOUBLE * values, _ARRAYS_READ[row["op"]], 1, transposed=("w",))
    overrides = {"threads": threads, "blocks_per_sm": blocks_per_sm, "writes": row["op"] != "read", "launch": 1e-6}
    return (op, Stream, overrides), int(row["values"]) / values


def scores_of(q: Any, k: Any) -> Any:
    return jnp.dot(q, k.T, preferred_element_type=jnp.float32)


def soften(top: Any, total: Any, sums: Any, scores: Any, scale: float) -> Any:
    new_top = jnp.maximum(top, scale * scores.max(axis=1))
    weights, fade = jnp.exp(scale * scores - new_top[:, None]), jnp.exp(top - new_top)
    return new_top, fade * total + weights.sum(axis=1), fade[:, None] * sums, weights


def weigh(sums: Any, weights: Any, v: Any) -> Any:
    return sums + jnp.dot(weights.astype(v.dtype), v, preferred_element_type=jnp.float32)


class Attention(Kernel):
    """Flash attention with no mask. Each warp keeps its queries, and its scores, in registers."""

    op: FlashAttn
    tile_tokens: int = 64
    tile_keys: int = 64
    threads: int = 128
    stages: int = 1
    banks: str = "swizzled"
    early: bool = False  # with one stage: V is fetched during the scores, and the next K during the sums

    def refusal(self) -> str | None:
        op = self.op
        is_plain = not (op.mask or op.sinks or op.logit_softcap) and op.sequences == 1 and op.kv % self.tile_keys == 0
        return (
            None if is_plain and op.key_type == op.value_type == "f16" else "it takes whole tiles of f16, and no mask"
        )

    def block_threads(self) -> int:
        return self.threads

    def blocks(self) -> tuple[int, int]:
        return self.op.heads, ceil_div(self.op.tokens, self.tile_tokens)

    def layout(self) -> list[Buffer]:
        tokens, keys, op = self.tile_tokens, self.tile_keys, self.op
        shapes = {"top": (tokens,), "total": (tokens,), "sums": (tokens, op.dv), "scores": (tokens, keys)}
        return [
            Buffer("k", (keys, op.dk), "f16", self.stages, banks=self.banks),
            Buffer("v", (keys, op.dv), "f16", self.stages, banks=self.banks),
            Buffer("q", (tokens, op.dk), "f16", memory="registers"),
            *(Buffer(name, shape, memory="registers") for name, shape in shapes.items()),
        ]

    def body(self, block: Block, q: Operand, k: Operand, v: Operand, mask: Operand, sinks: Operand, y: Operand) -> None:
        head, tokens = block.index[0], tile(block.index[1], self.tile_tokens)
        warps, rings = Engine(block, "warps"), {"k": block.ring("k"), "v": block.ring("v")}
        own_q, *state = (block.buffer(name) for name in ("q", "top", "total", "sums", "scores"))
        _, total, sums, scores = state
        turns = self.op.kv // self.tile_keys
        how = {"unit": "mma", "warp_tile": (self.tile_tokens * 32 // self.threads, max(self.tile_keys, self.op.dv))}
        coming: dict[str, Any] = {}

        def fetch(cache: Operand, turn: int) -> None:
            if turn < turns:
                into = rings[cache.name].next()
                window = cache[0, head // self.op.group, tile(turn, self.tile_keys)]
                coming[cache.name] = into, warps.copy(window, into=into, vector=16, asynchronous=True)

        def arrived(cache: Operand, turn: int) -> Any:
            if self.stages == 1 and not self.early:
                fetch(cache, turn)
            held, step = coming[cache.name]
            warps.wait(step)
            block.barrier()
            return held

        warps.copy(q[0, head, tokens].masked(), into=own_q)
        for buffer, value in zip(state, (-1e30, 0, 0), strict=False):
            warps.fill(buffer, value)
        for cache in (k, v) if self.stages > 1 else (k,) * self.early:
            fetch(cache, 0)
        for turn in block.rounds(turns):
            keys = arrived(k, turn)
            if self.stages > 1 or self.early:
                fetch(*(k, turn + 1) if self.stages > 1 else (v, turn))
            warps.compute(scores_of, own_q, keys, into=scores, **how)
            warps.compute(soften, *state, block.softmax.scale, into=tuple(state))
            values = arrived(v, turn)
            if self.stages > 1 or self.early:
                fetch(v if self.stages > 1 else k, turn + 1)
            warps.compute(weigh, sums, scores, values, into=sums, **how)
        warps.compute(lambda total, sums: sums / total[:, None], total, sums, into=y[0, tokens, head].masked())


class Gemv(Kernel):
    """A block's threads share one row."""

    threads: int = 256
    vector: int = 16

    def refusal(self) -> str | None:
        return "it takes one token" if self.op.tokens > 1 else None

    def block_threads(self) -> int:
        return self.threads

    def blocks(self) -> int:
        return self.op.rows

    def body(self, block: Block, w: Operand, x: Operand, y: Operand) -> None:
        def dot(w: Any, x: Any) -> Any:
            return w.astype(jnp.float32) @ x.astype(jnp.float32)

        Engine(block, "warps").compute(dot, w[block.index], x[0], into=y[0, block.index], lanes="k", vector=self.vector)


class RowSum(Kernel):
    """Each thread sums some values, and a tree in shared memory sums the threads. It is timed, and ignores `x`."""

    threads: int = 256
    values: int = 256  # of a block
    vector: int = 4

    def block_threads(self) -> int:
        return self.threads

    def blocks(self) -> tuple[int, int]:
        return self.op.rows, ceil_div(self.op.k, self.values)

    def layout(self) -> list[Buffer]:
        return [Buffer("tree", (self.threads,), banks="plain")]

    def compulsory_bytes(self) -> float:
        return self.op.weight_bytes

    def body(self, block: Block, w: Operand, x: Operand, y: Operand) -> None:
        row, piece = block.index
        warps, tree, width = Engine(block, "warps"), block.buffer("tree"), self.threads
        own = w[row, tile(piece, self.values)].masked()
        warps.compute(lambda values: values.reshape(-1, self.threads).sum(axis=0), own, into=tree, vector=self.vector)
        while width := width // 2:
            block.barrier()
            warps.compute(jnp.add, tree[:width], tree[width : 2 * width], into=tree[:width])
        warps.reduce(tree[0], into=y[0, row])


def of_a_rung(row: Row) -> Call:
    """For a row of `other-ladders.csv`."""
    m, n, threads = (int(row[name]) for name in ("m", "n", "threads"))
    overrides: dict[str, Any] = {"threads": threads}
    if row["clock_mhz"]:
        overrides["clock"] = float(row["clock_mhz"]) / 1000
    if row["op"] == "attention":
        heads, size = int(row["batch"]), int(row["k"])
        overrides |= {"tile_tokens": row["block_m"], "tile_keys": row["block_n"], "stages": row["stages"]}
        overrides |= {
            "early": "prefetch" in row["load_path"],
            "banks": "plain" if row["smem_layout"] == "plain" else "swizzled",
        }
        return FlashAttn(heads, heads, m, n, size, size, mask=False), Attention, overrides
    overrides["vector"] = row["vector_bytes"]
    if row["op"] == "gemv":
        weight_type = {"int8": "i8", "int4": "q4_0"}.get(row["label"], "f16")
        return MulMat(n, int(row["k"]), m, weight_type, "f16", result_type="f16"), Gemv, overrides
    return MulMat(m, n, 1), RowSum, overrides | {"values": row["block_n"]}
