"""Hexagon's MUL_MAT and MUL_MAT_ID on the matrix unit (HMX), before and after the pull request of notebook 02.

For each block of tokens, the HVX threads narrow the activations to f16 tiles. Then the weight passes through VTCM in
chunks of rows: the DMA fetches a chunk, HVX dequantises it, HMX multiplies it, and HVX stores the results. Above 32
tokens the buffers of a chunk come in two copies, so that these four overlap.

The pull request starts each fetch earlier, and has a new layout (`layouts.product_after`).
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from kernelbook.chips.hexagon import formats, layouts, solvers
from kernelbook.chips.hexagon import hmx_arithmetic as arithmetic
from kernelbook.chips.hexagon.hardware import FLOATS, QUANTISED, SIDE, VECTOR, raw_row
from kernelbook.chips.hexagon.jobs import Job, jobs, tokens_of_jobs
from kernelbook.chips.hexagon.layouts import Chunk, Layout, Product, ProductParts
from kernelbook.chips.hexagon.npu import FEW_TOKENS, HexagonKernel, Npu, unsupported
from kernelbook.design.block import Block, with_neighbours
from kernelbook.design.kernel import choice
from kernelbook.errors import InputError
from kernelbook.shapes import F32, MulMat, MulMatId, ceil_div, pieces, round_up, row_bytes
from kernelbook.sim.operands import Operand
from kernelbook.sim.steps import Work
from kernelbook.text import Section

_PIPELINED_ABOVE = 32  # tokens


def pipelined_before(npu: "ProductSteps") -> None:
    """For one block of tokens, which is in tiles. `i` is a chunk of the weight's rows."""
    npu.fetch(0)
    npu.fetch(1)
    for i in npu.chunks():
        npu.wait_for("fetch weights")
        npu.dequantise(i)
        if i > 0:
            npu.fetch(i + 1)  # which the very next round waits for
        npu.multiply(i)
        if i > 0:
            npu.wait_for("multiply")  # of the chunk before, while HMX goes on with this one
            npu.store(i - 1)
    npu.wait_for("multiply")
    npu.store(npu.last_chunk)


def pipelined_after(npu: "ProductSteps") -> None:
    npu.fetch(0)
    npu.fetch(1)
    for i in npu.chunks():
        npu.wait_for("fetch weights")
        npu.dequantise(i)
        npu.fetch(i + 2)  # into the raw buffer that has just been emptied
        npu.multiply(i)
        if i > 0:
            npu.wait_for("multiply")
            npu.store(i - 1)
    npu.wait_for("multiply")
    npu.store(npu.last_chunk)


def serial_before(npu: "ProductSteps") -> None:
    """For up to 32 tokens, and for experts. Nothing overlaps."""
    npu.fetch(0)
    for i in npu.chunks():
        npu.wait_for("fetch weights")
        npu.dequantise(i)
        npu.multiply(i)
        npu.wait_for("multiply")
        npu.store(i)
        npu.fetch(i + 1)


def serial_after(npu: "ProductSteps") -> None:
    """The next fetch overlaps the multiply and the store. The batched kernel, with two raw buffers, always ran so."""
    ahead = npu.product.raw_copies
    for i in range(ahead):
        npu.fetch(i)
    for i in npu.chunks():
        npu.wait_for("fetch weights")
        npu.dequantise(i)
        npu.fetch(i + ahead)
        npu.multiply(i)
        npu.wait_for("multiply")
        npu.store(i)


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
    # The pull request's own slip: it fetches rows that exist, but the wrong ones, and so leaves others unread.
    second_chunk_bug: bool = False

    product: Product
    chunk: Chunk  # the host's

    def body(self, block: Block, *operands: Operand) -> None:
        npu = ProductSteps(block, self)
        if self.pipelined:
            pipeline = pipelined_after if self.early_fetch else pipelined_before
        else:
            pipeline = serial_after if self.early_fetch or self.product.group > 1 else serial_before
        if isinstance(self.op, MulMat):
            npu.lock_hmx()
        for job in jobs(npu, self.op, self.product.group, operands):
            if isinstance(self.op, MulMatId):
                npu.lock_hmx()
            npu.start(job)
            for tokens in npu.blocks_of_tokens():
                npu.load_activations(tokens)
                pipeline(npu)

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
        chunk = self._overridden(product, solvers.solve_expert(product, self.vtcm_size))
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


class ProductSteps(Npu):
    """The steps, with what each costs. `i` is the number of a chunk of the weight's rows."""

    kernel: HmxTiled

    def start(self, job: Job) -> None:
        self.job = job
        self.product = self.kernel.product
        self.chunk, layout = self.kernel.tiling(job.tokens)
        self.vtcm = ProductParts(layout, self.product)
        self.widths = pieces(self.product.rows, self.chunk.rows)
        self.last_chunk = len(self.widths) - 1
        self.work("set scales", does=partial(arithmetic.scale_blocks, 1), writes=[self.vtcm.scales])

    def blocks_of_tokens(self) -> Iterator[slice]:
        heights = pieces(self.job.tokens, self.chunk.tokens)
        for number in self.in_turn(heights):
            yield slice(number * self.chunk.tokens, number * self.chunk.tokens + heights[number])

    def chunks(self) -> Iterator[int]:
        return self.block.steady(with_neighbours(self.widths, before=1, after=2), looks_back=self.product.raw_copies)

    def _rows(self, i: int) -> slice:
        return slice(i * self.chunk.rows, i * self.chunk.rows + self.widths[i])

    def _weight_tiles(self, i: int) -> int:
        return self.widths[i] * self.product.k // SIDE**2

    def load_activations(self, tokens: slice) -> None:
        """Start a block of tokens: narrow its activations into f16 tiles."""
        self.tokens = tokens.stop - tokens.start
        self.activations = self.vtcm.activations(self.tokens)
        self.results = self.job.results(tokens)
        if self.chunk.threads:
            self._stage(self.job.activations(tokens)[0].masked())
        else:
            self._gather(self.job.activations(tokens))

    def _stage(self, x: Operand) -> None:
        """Each preparing thread streams f32 rows through its share of the staging buffer, 32 rows to a task."""
        slots = self.vtcm.staging(self.chunk.threads)
        threads, request_rows, k = slots[0].shape
        offsets = SIDE * np.arange(threads)  # of each thread's rows from those of thread 0
        first_rows = [row for row in range(0, self.tokens, request_rows) if row // SIDE % threads == 0]  # of thread 0
        rows_left = self.tokens - np.add.outer(first_rows, offsets)  # by request and thread
        real_rows = rows_left.clip(0, request_rows).sum(axis=1).tolist()  # in each request, of all threads

        def fetch(request: int) -> None:
            first = first_rows[request] + offsets
            rows, size = x[first : first + request_rows], real_rows[request] * k * F32
            self.queue_dma("fetch activations", size=size, rows=request_rows, reads=[rows], writes=[slots[request % 2]])

        self.fork(min(threads, ceil_div(self.tokens, SIDE)))
        work = {"convert_vector": request_rows * k * F32 / VECTOR}
        for request in self.stream("fetch activations", real_rows, 2, fetch):
            does = partial(arithmetic.put_rows, first_rows[request], SIDE, self.tokens)
            self.work("convert", work, does=does, reads=[slots[request % 2]], updates=[self.activations])

    def _gather(self, x: Operand) -> None:
        """Without staging, the threads read their rows straight from DRAM, in pairs."""
        rows, row = self.product.group * self.tokens, self.product.k * F32
        own_rows = min(2 * ceil_div(rows, 2 * self.threads), rows)
        work = dict.fromkeys(["load_vector", "convert_vector"], own_rows * row / VECTOR)
        does = partial(arithmetic.put_rows, 0, self.tokens, rows)
        self.fork(min(self.threads, ceil_div(rows, 2)))
        self.work("gather", work, dram=rows * row, does=does, reads=[x], updates=[self.activations])

    def fetch(self, i: int) -> None:
        """Past the last chunk, it does nothing."""
        if i > self.last_chunk:
            return
        width, weight_type = self.widths[i], self.kernel.op.weight_type
        is_misplaced = self.kernel.second_chunk_bug and self.product.group > 1 and i == 1
        self.queue_dma(
            "fetch weights",
            size=width * row_bytes(weight_type, self.product.k),
            rows=self._weight_tiles(i) if weight_type in QUANTISED else width,
            does=partial(formats.as_delivered, weight_type=weight_type),
            reads=[self.job.w[slice(1, 1 + width) if is_misplaced else self._rows(i)].masked()],
            writes=[self.vtcm.raw_weights(i, width)],
        )

    def dequantise(self, i: int) -> None:
        width, weight_type = self.widths[i], self.kernel.op.weight_type
        tiles = ceil_div(self._weight_tiles(i), self.threads)
        work: Work = {"dequantise_tile": tiles}
        if weight_type in FLOATS:  # a tile is 16 vectors of f16, or 32 of f32
            work = {"transpose_vector": 16 * tiles, "convert_vector": 32 * tiles if weight_type == "f32" else 0}
        does = partial(arithmetic.dequantise, weight_type=weight_type, k=self.product.k)
        raw, weights = self.vtcm.raw_weights(i, width), self.vtcm.weights(i, width)
        self.fork(self.threads)
        self.work("dequantise", work, does=does, reads=[raw], writes=[weights])

    def multiply(self, i: int) -> None:
        self.queue_hmx(
            "multiply",
            tiles=self.product.group * ceil_div(self.tokens, SIDE) * self._weight_tiles(i),
            pipelined=self.product.copies > 1,
            does=partial(arithmetic.multiply, k=self.product.k),
            reads=[self.activations, self.vtcm.weights(i, self.widths[i]), self.vtcm.scales],
            writes=[self.vtcm.output(i, self.widths[i], self.tokens)],
        )

    def store(self, i: int) -> None:
        group, width = self.product.group, self.widths[i]
        results = self.results[:, :, self._rows(i)].masked()
        self.fork(min(self.threads, group * self.tokens))
        self.store_tiles(self.vtcm.output(i, width, self.tokens), (group, self.tokens, width), into=results)
