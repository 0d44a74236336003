"""GPU kernels as a user writes them, with public names only, and a GPU with round numbers to time them on."""

from collections import deque

import jax.numpy as jnp
import numpy as np
from kernels import tile

import kernelbook as kb
from kernelbook.design import Buffer, Engine, FlashAttn, Kernel, MulMat, ceil_div
from kernelbook.design.plan import seconds_of
from kernelbook.ops import reference

# Four SMs at 1 GHz, with 128 lanes each. A pipe that is busy for one cycle is busy for a nanosecond.
ROUND = {
    "peak_rate": "1.024 TFLOP/s",
    "matrix_rate": "8.192 TFLOP/s",
    "mma_rate": "8.192 TFLOP/s",
    "dram_bandwidth": "100 GB/s",
    "copy_bandwidth": "100 GB/s",
    "cache_bandwidth": "400 GB/s",
    "worker_bandwidth": "100 GB/s",
    "local_bandwidth": "128 GB/s",
    "load_bandwidth": "128 GB/s",
    "dram_size": "8 GiB",
    "launch": "4 us",
    "clock": "1 GHz",
    "workers": "4 count",
    "cache_size": "1 MiB",
    "local_size": "96 KiB",
    "register_size": "256 KiB",
    "threads_per_worker": "2048 count",
    "blocks_per_worker": "16 count",
    "access_size": "128 B",
}


def write_gpu(folder, architecture="ga100", name="round", **changes):
    """A figure that is changed to None is left out."""
    figures = "".join(f'{key} = "{value}"\n' for key, value in (ROUND | changes).items() if value)
    chip = f'[chip]\narchitecture = "{architecture}"\n' if architecture else ""
    path = folder / f"{name}.toml"
    backend = "metal" if architecture == "apple" else "cuda"
    path.write_text(f'backend = "{backend}"\n{chip}[figures]\n{figures}')
    return path


def halves(rows, k, tokens, **others):
    return MulMat(rows, k, tokens, "f16", "f16", **others)


def seconds(*arguments, **overrides):
    return seconds_of(kb.plan(*arguments, **overrides))


def load(*arguments, **overrides):
    """The work on a GPU's pipes, by parameter. Unlike a time, it needs nothing compiled for the device."""
    pipes = kb.plan(*arguments, **overrides).pipeline().pipes
    return pipes and pipes.load


def profile(*arguments, **overrides):
    return kb.explain(kb.plan(*arguments, **overrides)).profile


def busy(*arguments, **overrides):
    """The nanoseconds for which each pipe works."""
    explained = kb.explain(kb.plan(*arguments, **overrides))
    return {pipe: share * explained.seconds * 1e9 for pipe, share in explained.profile.pipes.items()}


def rules(plan):
    return {finding.rule for finding in plan.check()}


def is_right(plan):
    """Of a matmul, on small whole numbers, which every float holds exactly."""
    random = np.random.default_rng(0)
    w = kb.quantize(random.integers(-2, 3, (plan.op.rows, plan.op.k)).astype(np.float32), plan.op.weight_type)
    x = random.integers(-2, 3, (plan.op.tokens, plan.op.k)).astype(np.float32)
    return bool(np.allclose(kb.run(plan, w, x), reference.mul_mat(kb.dequantize(w), x), atol=1e-3))


def is_attention_right(plan):
    op, random = plan.op, np.random.default_rng(0)
    q, k, v = (random.integers(-1, 2, (1, 1, count, op.dk)).astype(np.float32) for count in (op.tokens, op.kv, op.kv))
    weights = np.exp(q[0, 0] @ k[0, 0].T / op.dk**0.5)
    expected = weights @ v[0, 0] / weights.sum(axis=1, keepdims=True)
    result = kb.run(plan, q, k, v, np.zeros((op.tokens, op.kv), np.float32))
    return bool(np.allclose(np.reshape(result, expected.shape), expected, atol=1e-2))


def kernel_of(steps, *buffers, threads=128, blocks=1):
    """A kernel whose body is `steps(engine, w, x, y, *buffers)`."""

    class Own(Kernel):
        def blocks(self):
            return blocks

        def layout(self):
            return list(buffers)

        def body(self, block, w, x, y):
            steps(Engine(block, "warps"), w, x, y, *(block.buffer(one.name) for one in buffers))

    if threads is not None:
        Own.block_threads = lambda self: threads
    return Own


def product(x, w):
    return x @ w.T


def multiply(sums, x, w):
    return sums + jnp.dot(x, w.astype(x.dtype).T, preferred_element_type=sums.dtype)


class Tiled(Kernel):
    """As in CUDA: load two tiles, wait for all the threads, multiply, and wait again. It may omit one of these."""

    tile_tokens: int = 64
    tile_rows: int = 64
    tile_k: int = 32
    warps: int = 4
    stages: int = 1
    banks: str = "swizzled"
    padding: int = 0  # values after each row
    transposed: bool = False
    sums: str = "f32"
    vector: int | None = None
    reads: int | None = None
    unit: str | None = None
    warp_tile: tuple[int, int] | None = None
    thread_tile: tuple[int, int] | None = None
    omits: str = ""

    def block_threads(self):
        return 32 * self.warps

    def blocks(self):
        return ceil_div(self.op.tokens, self.tile_tokens), ceil_div(self.op.rows, self.tile_rows)

    def layout(self):
        how = {"copies": self.stages, "banks": self.banks, "transposed": self.transposed}
        return [
            Buffer("x", (self.tile_tokens, self.tile_k + self.padding), self.op.activation_type, **how),
            Buffer("w", (self.tile_rows, self.tile_k + self.padding), self.op.weight_type, **how),
            Buffer("sums", (self.tile_tokens, self.tile_rows), self.sums, memory="registers"),
        ]

    def start(self, block, w, x, y):
        """The two strips that the block multiplies, as functions of the round, and its part of the result."""
        tokens, rows = tile(block.index[0], self.tile_tokens), tile(block.index[1], self.tile_rows)
        return (
            lambda turn: (x[tokens, tile(turn, self.tile_k)].masked(), w[rows, tile(turn, self.tile_k)].masked()),
            y[tokens, rows].masked(),
        )

    def accumulate(self, warps, sums, tiles):
        how = {"unit": self.unit, "warp_tile": self.warp_tile, "thread_tile": self.thread_tile, "vector": self.reads}
        return warps.compute(multiply, sums, *tiles, into=sums, **how)

    def body(self, block, w, x, y):
        (windows, result), rings = self.start(block, w, x, y), (block.ring("x"), block.ring("w"))
        warps, sums = Engine(block, "warps"), block.buffer("sums")
        warps.fill(sums, 0)
        for turn in block.rounds(ceil_div(self.op.k, self.tile_k)):
            tiles = [ring.next()[:, : self.tile_k] for ring in rings]
            for window, own in zip(windows(turn), tiles, strict=True):
                warps.copy(window, into=own, vector=self.vector, asynchronous=False)
            if self.omits != "first barrier":
                block.barrier()
            self.accumulate(warps, sums, tiles)
            if self.omits != "second barrier":
                block.barrier()
        warps.copy(sums, into=result)


class Pipelined(Tiled):
    """With cp.async, some rounds ahead."""

    stages: int = 3
    asynchronous: bool = True

    def body(self, block, w, x, y):
        (windows, result), rings = self.start(block, w, x, y), (block.ring("x"), block.ring("w"))
        warps, sums = Engine(block, "warps"), block.buffer("sums")
        turns, ahead = ceil_div(self.op.k, self.tile_k), self.stages - 1

        def fetch(turn):
            tiles = [ring.next() for ring in rings]
            for window, own in zip(windows(turn), tiles, strict=True):
                loaded = warps.copy(window, into=own, vector=self.vector, asynchronous=self.asynchronous)
            return tiles, loaded

        warps.fill(sums, 0)
        coming = deque(fetch(turn) for turn in range(min(ahead, turns)))
        for turn in block.rounds(turns):
            tiles, loaded = coming.popleft()
            if self.omits != "wait":
                warps.wait(loaded)
            if self.omits != "barrier":
                block.barrier()
            if turn + ahead < turns:
                coming.append(fetch(turn + ahead))
            self.accumulate(warps, sums, tiles)
        warps.copy(sums, into=result)


class Specialised(Tiled):
    """One engine loads and another multiplies, with rings between them."""

    stages: int = 2
    asynchronous: bool | None = None

    def body(self, block, w, x, y):
        (windows, result), rings = self.start(block, w, x, y), (block.ring("x"), block.ring("w"))
        loader, warps, sums = Engine(block, "loader"), Engine(block, "warps"), block.buffer("sums")
        warps.fill(sums, 0)
        for turn in block.rounds(ceil_div(self.op.k, self.tile_k)):
            tiles = [ring.next() for ring in rings]
            if self.omits != "release":
                loader.wait(rings[0].released)
            for window, own in zip(windows(turn), tiles, strict=True):
                loaded = loader.copy(window, into=own, vector=self.vector, asynchronous=self.asynchronous)
            if self.omits != "wait":
                warps.wait(loaded)
            rings[0].release(self.accumulate(warps, sums, tiles))
        warps.copy(sums, into=result)


class Prefetching(Tiled):
    """The next round's tiles wait in registers."""

    def layout(self):
        x, w, _ = buffers = super().layout()
        return buffers + [Buffer(f"next {one.name}", one.shape, one.type, memory="registers") for one in (x, w)]

    def body(self, block, w, x, y):
        (windows, result), rings = self.start(block, w, x, y), (block.ring("x"), block.ring("w"))
        warps, sums = Engine(block, "warps"), block.buffer("sums")
        held, turns = [block.buffer(f"next {name}") for name in "xw"], ceil_div(self.op.k, self.tile_k)

        def copy(sources, targets):
            for source, target in zip(sources, targets, strict=True):
                warps.copy(source, into=target, vector=self.vector)

        warps.fill(sums, 0)
        copy(windows(0), held)
        for turn in block.rounds(turns):
            tiles = [ring.next() for ring in rings]
            copy(held, tiles)
            if self.omits != "first barrier":
                block.barrier()
            if turn + 1 < turns:
                copy(windows(turn + 1), held)
            self.accumulate(warps, sums, tiles)
            if self.omits != "second barrier":
                block.barrier()
        warps.copy(sums, into=result)


class Gemv(Kernel):
    """The weight is read straight from global memory, unless it is `staged` in shared memory."""

    tile_rows: int = 32
    tile_k: int = 256
    warps: int = 4
    lanes: int | str | None = None
    vector: int | None = None
    staged: bool = False
    banks: str = "swizzled"
    omits: str = ""

    def refusal(self):
        return "it takes one token" if self.op.tokens > 1 else None

    def block_threads(self):
        return 32 * self.warps

    def blocks(self):
        return ceil_div(self.op.rows, self.tile_rows)

    def layout(self):
        staged = Buffer("w", (self.tile_rows, self.tile_k), self.op.weight_type, banks=self.banks)
        return [Buffer("sums", (self.tile_rows,), memory="registers")] + [staged] * self.staged

    def body(self, block, w, x, y):
        warps, sums, rows = Engine(block, "warps"), block.buffer("sums"), tile(block.index, self.tile_rows)
        warps.fill(sums, 0)
        for turn in block.rounds(ceil_div(self.op.k, self.tile_k)):
            sides = [w[rows, tile(turn, self.tile_k)].masked(), x[0, tile(turn, self.tile_k)].masked()]
            if self.staged:
                warps.copy(sides[0], into=block.buffer("w"), vector=self.vector, asynchronous=False)
                sides[0] = block.buffer("w")
                if self.omits != "first barrier":
                    block.barrier()
            warps.compute(
                lambda sums, w, x: sums + w @ x, sums, *sides, into=sums, lanes=self.lanes, vector=self.vector
            )
            if self.staged:
                block.barrier()
        warps.copy(sums, into=y[0, rows].masked())


def _scores(q, k):
    return jnp.dot(q, k.T, preferred_element_type=jnp.float32)


def _softmax(top, total, sums, scores, mask, keys_left, scale):
    scores = scores * scale + jnp.where(jnp.arange(mask.shape[1]) < keys_left, mask, -jnp.inf)
    new_top = jnp.maximum(top, scores.max(axis=1))
    weights, fade = jnp.exp(scores - new_top[:, None]), jnp.exp(top - new_top)
    return new_top, fade * total + weights.sum(axis=1), fade[:, None] * sums, weights


def _weighted(sums, weights, v):
    return sums + jnp.dot(weights.astype(v.dtype), v, preferred_element_type=jnp.float32)


def _attend(top, total, sums, q, k, v, mask, keys_left, scale):
    top, total, sums, weights = _softmax(top, total, sums, _scores(q, k), mask, keys_left, scale)
    return top, total, _weighted(sums, weights, v)


class Attention(Kernel):
    """Flash attention, with each round in one `compute`, or `split` into three."""

    op: FlashAttn
    tile_tokens: int = 64
    tile_keys: int = 64
    warps: int = 4
    banks: str = "swizzled"
    vector: int | None = None
    unit: str | None = None
    split: bool = False
    omits: str = ""

    def refusal(self):
        op = self.op
        is_plain = not (op.max_bias or op.sinks or op.logit_softcap) and op.key_type == op.value_type == "f16"
        return None if is_plain else "it takes plain attention on an f16 cache"

    def block_threads(self):
        return 32 * self.warps

    def blocks(self):
        return self.op.sequences, self.op.heads, ceil_div(self.op.tokens, self.tile_tokens)

    def layout(self):
        tokens, keys, op = self.tile_tokens, self.tile_keys, self.op
        shared = {"q": (tokens, op.dk), "k": (keys, op.dk), "v": (keys, op.dv)}
        held = {"top": (tokens,), "total": (tokens,), "sums": (tokens, op.dv)}
        if self.split:
            held["scores"] = tokens, keys
        buffers = [Buffer(name, shape, "f16", banks=self.banks) for name, shape in shared.items()]
        return buffers + [Buffer(name, shape, memory="registers") for name, shape in held.items()]

    def body(self, block, q, k, v, mask, sinks, y):
        sequence, head, group = block.index
        tokens, warps = tile(group, self.tile_tokens), Engine(block, "warps")
        state = tuple(block.buffer(name) for name in ("top", "total", "sums"))
        queries, keys, values = (block.buffer(name) for name in "qkv")
        for buffer, value in zip(state, (-1e30, 0, 0), strict=True):
            warps.fill(buffer, value)
        warps.copy(q[sequence, head, tokens].masked(), into=queries)
        for turn in block.rounds(ceil_div(self.op.kv, self.tile_keys)):
            own = tile(turn, self.tile_keys)
            for cache, into in ((k, keys), (v, values)):
                window = cache[sequence, head // self.op.group, own].masked()
                warps.copy(window, into=into, vector=self.vector, asynchronous=False)
            if self.omits != "first barrier":
                block.barrier()
            rest = mask[sequence, head, tokens, own].masked(), self.op.kv - own.start, block.softmax.scale
            if self.split:
                scores = block.buffer("scores")
                warps.compute(_scores, queries, keys, into=scores, unit=self.unit)
                warps.compute(_softmax, *state, scores, *rest, into=(*state, scores))
                warps.compute(_weighted, state[2], scores, values, into=state[2], unit=self.unit)
            else:
                warps.compute(_attend, *state, queries, keys, values, *rest, into=state, unit=self.unit)
            block.barrier()
        result = y[sequence, tokens, head].masked()
        warps.compute(lambda total, sums: sums / jnp.maximum(total, 1e-30)[:, None], *state[1:], into=result)
