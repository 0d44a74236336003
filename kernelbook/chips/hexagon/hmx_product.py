"""Hexagon's MUL_MAT and MUL_MAT_ID on the matrix unit (HMX), before and after the pull request of notebook 02.

For each block of tokens, the HVX threads narrow the activations to f16 tiles. Then the weight passes through VTCM in
chunks of rows: the DMA fetches a chunk, HVX dequantises it, HMX multiplies it, and HVX stores the results. Above 32
tokens the buffers of a chunk come in two copies, so that these four overlap.

The pull request has the host, which sizes the chunks, and the NPU share one layout function (`layouts.hmx_product`).
In it the activations' staging buffer overlaps the chunks' buffers, and so can grow. Each fetch also starts earlier.
"""

from collections import deque
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from kernelbook.chips.hexagon import formats, layouts, solvers
from kernelbook.chips.hexagon.formats import Tiles, from_tiles, to_tiles
from kernelbook.chips.hexagon.hardware import FLOATS, QUANTISED, SCALE_BYTES, SIDE, VECTOR, raw_row, tile_in_vtcm
from kernelbook.chips.hexagon.jobs import Job, jobs, tokens_of_jobs
from kernelbook.chips.hexagon.layouts import Chunk, Layout, Product
from kernelbook.chips.hexagon.npu import FEW_TOKENS, Caller, HexagonKernel, unsupported
from kernelbook.design.block import Block, with_neighbours
from kernelbook.design.choices import choice
from kernelbook.display import Section
from kernelbook.errors import InputError
from kernelbook.ops.weights import DTYPES
from kernelbook.shapes import F16, F32, MulMat, MulMatId, ceil_div, pieces, round_up, row_bytes
from kernelbook.sim.buffers import Buffer, Part
from kernelbook.sim.operands import Operand
from kernelbook.sim.steps import Work

_PIPELINED_ABOVE = 32  # tokens


class HmxTiled(HexagonKernel):
    op: MulMat | MulMatId
    chunk_tokens: int | None = choice(least=1, multiple_of=SIDE)
    chunk_rows: int | None = choice(least=1, multiple_of=SIDE)
    prep_threads: int | None = choice(least=1)
    pipelined: bool | None = None
    # The pull request's changes.
    new_layout: bool = choice()  # staging overlaps the buffers that it never lives beside
    early_fetch: bool = choice()  # a raw buffer is refilled as soon as it is dequantised
    hold_lock: bool = choice()  # HMX stays locked for a batch of ops, and always has its own thread
    workers_poll: bool = choice()  # idle HVX threads poll, which they now do from v81
    hmx_polls: bool = choice()  # HMX's thread polls, which it now does only from v81
    # These can make the kernel wrong, which the checker must find.
    place: str | None = None
    wait_dma: bool = True
    wait_hmx: bool = True
    # The pull request's own slip, which only running finds: it fetches rows that exist, but the wrong ones.
    second_chunk_bug: bool = False

    product: Product
    chunk: Chunk  # the host's

    def declines(self) -> str | None:
        return f"it is kept for more than {FEW_TOKENS} tokens" if self.op.tokens <= FEW_TOKENS else None

    def refusal(self) -> str | None:
        op = self.op
        if unsupported(op):
            return unsupported(op)
        if op.k % SIDE or (op.rows % SIDE and op.weight_type in FLOATS):
            return f"k, and the rows of a float weight, must be multiples of {SIDE}"
        if op.activation_type != "f32":
            return "it takes f32 activations"
        if isinstance(op, MulMat) and op.parts:
            return "it does not fuse products"
        if isinstance(op, MulMat) and op.slices > 1 and op.weight_type != "f16":
            return "a batched product needs f16 weights"
        return None

    def why(self) -> str:
        return f"there are more than {FEW_TOKENS} tokens, and a chunk fits"

    def body(self, block: Block, *operands: Operand) -> None:
        caller = Caller(block, self)
        if isinstance(self.op, MulMat):
            caller.lock()
        for job in jobs(caller, self.op, self.product.group, operands):
            if isinstance(self.op, MulMatId):
                caller.lock()
            npu = Npu(caller, self, job)
            npu.set_scales()
            heights = pieces(job.tokens, npu.chunk.tokens)
            for number in caller.in_turn(heights):
                first = number * npu.chunk.tokens
                npu.load_activations(slice(first, first + heights[number]))
                self.multiply_chunks(block, npu)

    def multiply_chunks(self, block: Block, npu: "Npu") -> None:
        """Fetch, dequantise, multiply and store each chunk of rows, for one block of tokens.

        Before, the next fetch ran one chunk ahead. Now a raw buffer is refilled as soon as it is dequantised, as the
        batched kernel's always was.
        """
        copies, raw_copies = self.product.copies, self.product.raw_copies
        widths = pieces(self.product.rows, npu.chunk.rows)
        is_early = self.early_fetch or self.product.group > 1
        ahead = raw_copies if is_early else 1  # how far the fetches run before the dequantising
        refills_at_once = is_early or copies > 1

        def rows(chunk: int) -> slice:
            return slice(chunk * npu.chunk.rows, chunk * npu.chunk.rows + widths[chunk])

        def refill(chunk: int) -> None:
            if raw_copies <= chunk + ahead < len(widths):
                arriving.append(npu.fetch_weights(rows(chunk + ahead)))

        arriving = deque(npu.fetch_weights(rows(chunk)) for chunk in range(min(raw_copies, len(widths))))
        multiplying: deque[Pending] = deque()
        for chunk in block.steady(with_neighbours(widths, before=1, after=2), looks_back=raw_copies):
            weights = npu.dequantise(arriving.popleft(), rows(chunk))
            if refills_at_once:
                refill(chunk)
            multiplying.append(npu.multiply(weights, rows(chunk)))
            if len(multiplying) == copies:  # if pipelined, store the previous chunk while HMX multiplies this one
                npu.store(multiplying.popleft())
            if not refills_at_once:
                refill(chunk)
        while multiplying:
            npu.store(multiplying.popleft())

    # The size of a chunk.

    def solve(self) -> str | None:
        """As the host does, but for the sizes that the user has set."""
        self.follow_the_variant()
        if (self.prep_threads or 0) > self.threads:
            most = f"the {self.threads} HVX threads of {self.device.name}"
            raise InputError(f"prep_threads={self.prep_threads} is more than {most}")
        self.product, chunk = self._solved()
        if chunk is None:
            return f"the solver finds no chunk that fits in {self.vtcm_size:,} B of VTCM"
        self.chunk = chunk
        if isinstance(self.op, MulMat):
            self.chunk_tokens, self.chunk_rows = chunk.tokens, chunk.rows
        if chunk.threads:
            self.prep_threads = chunk.threads
            self.pipelined = self.product.copies > 1
        else:
            self.prep_threads = self.pipelined = None
        return None

    def _solved(self) -> tuple[Product, Chunk | None]:
        op, vtcm = self.op, self.vtcm_size
        product = Product(op.tokens, round_up(op.rows, SIDE), op.k, raw_row(op.weight_type, op.k), new=self.new_layout)
        if isinstance(op, MulMatId):
            product = product._replace(tokens=op.tokens * op.used)
            return product, solvers.solve_chunk(product, vtcm, 0)
        if op.repeat[0] > 1:  # the heads that share a weight are multiplied together, if that fits
            grouped = product._replace(group=op.repeat[0])
            chunk = solvers.solve_chunk(grouped, vtcm, 0)
            if chunk:
                return grouped, self._overridden(grouped, chunk)
        is_pipelined = op.tokens > _PIPELINED_ABOVE if self.pipelined is None else self.pipelined
        product = product._replace(copies=2 if is_pipelined else 1)
        chunk = solvers.solve_chunk(product, vtcm, self.threads)
        if chunk is None:
            if not (self.chunk_tokens or self.chunk_rows):
                return product, None
            chunk = Chunk(SIDE, SIDE, 1)
        return product, self._overridden(product, chunk._replace(threads=self.prep_threads or chunk.threads))

    def _overridden(self, product: Product, solved: Chunk) -> Chunk:
        """Where the user gave one side of the chunk, the other is the longest that fits."""
        if not (self.chunk_tokens or self.chunk_rows):
            return solved

        def candidates(given: int | None, most: int) -> range | list[int]:
            if given:
                return [min(given, most)]
            return range(min(most, round_up(self.vtcm_size // product.k + 1, SIDE)), 0, -SIDE)

        heights = candidates(self.chunk_tokens, round_up(product.tokens, SIDE))
        widths = candidates(self.chunk_rows, product.rows)
        chunks = [Chunk(height, width, solved.threads) for height in heights for width in widths]
        return next((chunk for chunk in chunks if solvers.fits(product, chunk, self.vtcm_size)), chunks[-1])

    def layout(self) -> Layout:
        layout = layouts.hmx_product(self.product, self.chunk)
        # For experts, the user's moves apply to the layouts that run, and not to the host's nominal one.
        return layout if isinstance(self.op, MulMatId) else layouts.placed(layout, self.place)

    def tiling(self, tokens: int) -> tuple[Chunk, Layout]:
        """Of a job. For an expert, the NPU ignores the host's layout: it solves again, and packs the old way."""
        if isinstance(self.op, MulMat):
            return self.chunk, self.buffers
        product = self.product._replace(tokens=round_up(tokens, SIDE), new=False)
        ranked = solvers.ranked_chunks(product, self.vtcm_size, 0)
        solved = next((chunk for chunk in ranked if solvers.fits(product, chunk, self.vtcm_size)), Chunk(SIDE, SIDE, 0))
        chunk = self._overridden(product, solved)
        return chunk, layouts.placed(layouts.hmx_product(product, chunk), self.place)

    @property
    def busy_jobs(self) -> list[int]:
        """The tokens of each job that has any."""
        return [tokens for tokens in tokens_of_jobs(self.op, self.product.group) if tokens]

    def remarks(self) -> list[Section]:
        if isinstance(self.op, MulMat):
            return []
        busy = self.busy_jobs
        each = " to ".join(map(str, sorted({min(busy), max(busy)})))
        chunk, _ = self.tiling(max(busy))
        peak = max(layouts.total(self.tiling(tokens)[1]) for tokens in set(busy))
        text = f"with uniform routing, {len(busy)} take {each} tokens each. The host's buffers are nominal: the NPU "
        text += f"solves for each ({chunk.tokens} tokens x {chunk.rows} rows for the busiest), and uses {peak:,} B"
        return [("Experts", text)]


class Pending(NamedTuple):
    """A buffer for a chunk of rows, and the step that fills it."""

    step: int
    buffer: Buffer
    rows: slice


class Npu:
    """The steps of one job, with what each costs."""

    def __init__(self, caller: Caller, kernel: HmxTiled, job: Job) -> None:
        self.caller = caller
        self.job = job
        self.product = kernel.product
        self.threads = kernel.threads
        self.weight_type = kernel.op.weight_type
        self.has_second_chunk_bug = kernel.second_chunk_bug and kernel.product.group > 1
        self.chunk, layout = kernel.tiling(job.tokens)
        self.buffers = {buffer.name: buffer for buffer in layout}
        self.scales = self.buffers["scales"].part(0, (SCALE_BYTES // F16,), "f16")

    def _next(self, name: str, copies: int) -> Buffer:
        """The copies of a buffer are used in turn, from the first for each block of tokens."""
        self.uses[name] = self.uses.get(name, -1) + 1
        return self.buffers[f"{name} {self.uses[name] % copies}"]

    def set_scales(self) -> None:
        self.caller.work("set scales", does=partial(formats.scale_block, 1), writes=[self.scales])

    def load_activations(self, tokens: slice) -> None:
        """Start a block of tokens: narrow its activations into f16 tiles."""
        self.tokens = tokens
        self.count = tokens.stop - tokens.start
        self.height = round_up(self.product.group * self.count, SIDE)
        self.uses: dict[str, int] = {}
        self.activations = self.buffers["activations"].part(0, (self.height * self.product.k,), "f16")
        if self.chunk.threads:
            self._stage(self.job.activations(tokens)[0].masked())
        else:
            self._gather(self.job.activations(tokens))

    def _stage(self, x: Operand) -> None:
        """Each preparing thread streams f32 rows through its share of the staging buffer, 32 rows to a task."""
        caller, threads, k = self.caller, self.chunk.threads, self.product.k
        staging = self.buffers["staging"]
        request_rows = 4 if staging.size >= 2 * layouts.least_staging(k, threads) else 2
        rings = staging.part(0, (threads, 2, request_rows, k), "f32")
        slots = [rings[:, 0], rings[:, 1]]
        offsets = SIDE * np.arange(threads)  # of each thread's rows from those of thread 0
        first_rows = [row for row in range(0, self.count, request_rows) if row // SIDE % threads == 0]  # of thread 0
        rows_left = self.count - np.add.outer(first_rows, offsets)  # by request and thread
        real_rows = rows_left.clip(0, request_rows).sum(axis=1).tolist()  # in each request, of all threads

        def fetch(request: int, slot: int) -> int:
            first = first_rows[request] + offsets
            rows = x[first : first + request_rows]
            size = real_rows[request] * k * F32
            return caller.fetch("fetch activations", [rows], [slots[slot]], size=size, rows=request_rows)

        caller.fork(min(threads, ceil_div(self.count, SIDE)))
        work = {"convert_vector": request_rows * k * F32 / VECTOR}
        for request, slot in caller.stream(real_rows, 2, fetch):
            does = partial(_tile_staged_rows, first_rows[request], self.count)
            caller.work("convert", work, does=does, reads=[slots[slot]], updates=[self.activations])

    def _gather(self, x: Operand) -> None:
        """Without staging, the threads read their rows straight from DRAM, in pairs."""
        rows, row = self.product.group * self.count, self.product.k * F32
        own_rows = min(2 * ceil_div(rows, 2 * self.threads), rows)
        work = dict.fromkeys(["load_vector", "convert_vector"], own_rows * row / VECTOR)
        self.caller.fork(min(self.threads, ceil_div(rows, 2)))
        self.caller.work("gather", work, dram=rows * row, does=_tile_rows, reads=[x], updates=[self.activations])

    def fetch_weights(self, rows: slice) -> Pending:
        width, k = rows.stop - rows.start, self.product.k
        buffer = self._next("raw weights", self.product.raw_copies)
        is_misplaced = self.has_second_chunk_bug and rows.start == self.chunk.rows
        step = self.caller.fetch(
            "fetch weights",
            [self.job.w[slice(1, 1 + width) if is_misplaced else rows].masked()],
            [buffer.part(0, (width * self.product.raw_row,))],
            size=width * row_bytes(self.weight_type, k),
            rows=width * k // SIDE**2 if self.weight_type in QUANTISED else width,  # a quantised tile is a row
            does=partial(formats.as_delivered, weight_type=self.weight_type),
        )
        return Pending(step, buffer, rows)

    def dequantise(self, fetched: Pending, rows: slice) -> Part:
        width, k = rows.stop - rows.start, self.product.k
        raw = fetched.buffer.part(0, (width * self.product.raw_row,))
        weights = self._next("f16 weights", self.product.copies).part(0, (width * k,), "f16")
        tiles = ceil_div(width * k // SIDE**2, self.threads)
        work: Work = {"dequantise_tile": tiles}
        if self.weight_type in FLOATS:  # a tile is 16 vectors of f16, or 32 of f32
            work = {"transpose_vector": 16 * tiles, "convert_vector": 32 * tiles if self.weight_type == "f32" else 0}
        self.caller.wait(fetched.step)
        self.caller.fork(self.threads)
        does = partial(dequantise, weight_type=self.weight_type, k=k)
        self.caller.work("dequantise", work, does=does, reads=[raw], writes=[weights])
        return weights

    def multiply(self, weights: Part, rows: slice) -> Pending:
        width, k = rows.stop - rows.start, self.product.k
        output = self._next("output", self.product.copies)
        step = self.caller.multiply(
            "multiply",
            tiles=self.product.group * ceil_div(self.count, SIDE) * width * k // SIDE**2,
            pipelined=self.product.copies > 1,
            does=partial(multiply, k=k),
            reads=[self.activations, weights, self.scales],
            writes=[output.part(0, (self.height * width,), "f16")],
        )
        return Pending(step, output, rows)

    def store(self, multiplied: Pending) -> None:
        """Widen to f32, and write to DRAM with ordinary vector stores."""
        width = multiplied.rows.stop - multiplied.rows.start
        tokens = self.product.group * self.count
        self.caller.wait(multiplied.step)
        self.caller.fork(min(self.threads, tokens))
        self.caller.work(
            "store",
            {"store_vector": ceil_div(tokens, self.threads) * width / SIDE},
            dram=tokens * width * F32,
            does=partial(_results, (self.product.group, self.count, width)),
            reads=[multiplied.buffer.part(0, (self.height * width,), "f16")],
            writes=[self.job.results(self.tokens)[:, :, multiplied.rows].masked()],
        )


def _tile_staged_rows(first: int, count: int, staged: np.ndarray, tiles: np.ndarray) -> np.ndarray:
    threads, each, _ = staged.shape
    rows = first + SIDE * np.arange(threads)[:, None] + np.arange(each)
    formats.put_rows(tiles, rows[rows < count], staged[rows < count])
    return tiles


def _tile_rows(x: np.ndarray, tiles: np.ndarray) -> np.ndarray:
    rows = x.reshape(-1, x.shape[-1])
    formats.put_rows(tiles, np.arange(len(rows)), rows)
    return tiles


@partial(jax.jit, static_argnames=("weight_type", "k"))
def dequantise(raw: jax.Array, weight_type: str, k: int) -> Tiles:
    """A chunk of the weight as it arrived, to f16 tiles of its transpose."""
    if weight_type not in QUANTISED:
        return to_tiles(raw.view(DTYPES[weight_type]).reshape(-1, k).T)
    values, scale, offset = formats.unpack(raw.reshape(-1, k // SIDE, tile_in_vtcm(weight_type)), weight_type)
    if weight_type == "mxfp4":  # f16 cannot hold every exponent
        scale = jnp.where(scale < -14, 0, jnp.ldexp(0.5, jnp.minimum(scale, 15)))
    weights = values * scale[..., None].astype(jnp.float32) + jnp.asarray(offset)[..., None]
    return to_tiles(weights.swapaxes(1, 2).reshape(-1, k).T)


@partial(jax.jit, static_argnames="k")
def multiply(activations: Tiles, weights: Tiles, scales: jax.Array, k: int) -> Tiles:
    sums = formats.product(from_tiles(activations, k), from_tiles(weights, len(weights) // k))
    return formats.finish(sums, scales)


def _results(shape: tuple[int, int, int], output: Tiles) -> np.ndarray:
    slices, tokens, width = shape
    return np.asarray(formats.widened(output, width))[: slices * tokens].reshape(shape)
