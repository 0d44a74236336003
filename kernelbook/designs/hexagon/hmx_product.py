"""MUL_MAT and MUL_MAT_ID on HMX: the plan and its steps."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from kernelbook.cost.checker import Finding, check
from kernelbook.cost.device import Device
from kernelbook.cost.steps import Pipeline, Step, Work
from kernelbook.designs.base import Buffer, Range
from kernelbook.designs.hexagon import layouts, solvers
from kernelbook.designs.hexagon.hardware import QUANTISED, SCALE_BYTES, SIDE, VECTOR, raw_row
from kernelbook.designs.hexagon.jobs import ProductPlan
from kernelbook.designs.hexagon.layouts import Chunk, Layout, Product
from kernelbook.designs.hexagon.overrides import Overrides
from kernelbook.designs.hexagon.program import Caller
from kernelbook.display import Section
from kernelbook.errors import InputError
from kernelbook.shapes import F16, F32, MulMat, MulMatId, ceil_div, pieces, round_up, row_bytes

_PIPELINED_ABOVE = 32  # tokens


class At(NamedTuple):
    """Where a step is: its job, block of tokens, and chunk of rows."""

    job: int
    first_token: int
    tokens: int
    first_row: int = 0
    rows: int = 0


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class HmxProduct(ProductPlan):
    SWITCHES = ("new_layout", "early_fetch", "hold_lock", "workers_poll", "hmx_polls", "place", "wait_dma", "wait_hmx")

    product: Product
    chunk: Chunk  # the host's

    def sizes(self) -> dict[str, Any]:
        if isinstance(self.op, MulMatId):  # the host's chunk is nominal
            return {}
        sizes: dict[str, Any] = {"chunk_tokens": self.chunk.tokens, "chunk_rows": self.chunk.rows}
        if self.chunk.threads:
            sizes |= {"prep_threads": self.chunk.threads, "pipelined": self.product.copies > 1}
        return sizes

    def switches(self) -> tuple[str, ...]:
        return ("chunk_tokens", "chunk_rows", *self.SWITCHES) if isinstance(self.op, MulMatId) else self.SWITCHES

    def tiling(self, tokens: int) -> tuple[Chunk, Layout]:
        """Of a job. For an expert, the NPU ignores the host's layout: it solves again, and packs the old way."""
        if isinstance(self.op, MulMat):
            return self.chunk, self.buffers
        p, vtcm = self.product._replace(tokens=round_up(tokens, SIDE), new=False), self.device.size("vtcm_size")
        solved = next((c for c in solvers.ranked_chunks(p, vtcm, 0) if solvers.fits(p, c, vtcm)), Chunk(SIDE, SIDE, 0))
        chunk = _overridden(p, solved, vtcm, self.options)
        return chunk, layouts.placed(layouts.hmx_product(p, chunk), self.options.place)

    def _layouts(self) -> list[Layout]:
        return [self.tiling(tokens)[1] for tokens in sorted(set(self.jobs) - {0})]

    def remarks(self) -> list[Section]:
        if isinstance(self.op, MulMat):
            return []
        peak, busy = max(map(layouts.total, self._layouts())), [tokens for tokens in self.jobs if tokens]
        each, chunk = " to ".join(map(str, sorted({min(busy), max(busy)}))), self.tiling(max(busy))[0]
        text = f"with uniform routing, {len(busy)} take {each} tokens each. The host's buffers are nominal: the NPU "
        text += f"solves for each ({chunk.tokens} tokens x {chunk.rows} rows for the busiest), and uses {peak:,} B"
        return [("Experts", text)]

    def check(self) -> list[Finding]:
        buffers = [buffer for layout in self._layouts() for buffer in layout]
        return check(self.pipeline().steps, buffers, dict(self.capacities))

    def add_steps(self, pipeline: Pipeline) -> None:
        caller, jobs = Caller(self, pipeline), self.jobs
        if isinstance(self.op, MulMat):
            caller.lock()
        for job in caller.in_turn(jobs):
            if not jobs[job]:
                continue
            if isinstance(self.op, MulMatId):
                caller.lock()
            steps = Steps(self, caller, *self.tiling(jobs[job]))
            blocks = pieces(jobs[job], steps.chunk.tokens)
            caller.compute("set scales", writes=[steps.scales])
            for block in caller.in_turn(blocks):
                at = At(job, block * steps.chunk.tokens, blocks[block])
                steps.stage(at) if steps.chunk.threads else steps.gather(at)
                steps.chunks(at)

    def execute(self, steps: Iterable[Step], *arrays: Any) -> Any:
        from kernelbook.designs.hexagon.kernels import products  # needs JAX, which planning does not

        return products.on_hmx(self, steps, *arrays)


class Steps:
    """Of one job."""

    def __init__(self, plan: HmxProduct, caller: Caller, chunk: Chunk, layout: Layout) -> None:
        self.plan, self.caller, self.chunk, self.p, self.threads = plan, caller, chunk, plan.product, plan.threads
        self.buffers: dict[str, Buffer] = {buffer.name: buffer for buffer in layout}
        self.scales = self.buffers["scales"].part(0, SCALE_BYTES)

    def chunks(self, block: At) -> None:
        """Fetch, dequantise, multiply and store each chunk of rows, for one block of tokens."""
        caller, p, widths = self.caller, self.p, pieces(self.p.rows, self.chunk.rows)
        early, pipelined = self.plan.options.early_fetch or p.group > 1, p.copies > 1
        ahead = p.raw_copies if early else 1  # how far the fetches run before the dequantising

        def at(i: int) -> At:
            return block._replace(first_row=i * self.chunk.rows, rows=widths[i])

        def refill(i: int, turn: int) -> None:
            if p.raw_copies <= i + ahead < len(widths):
                arriving.append(self.fetch(at(i + ahead), (turn + ahead) % p.raw_copies))

        arriving = deque(self.fetch(at(i), i) for i in range(min(p.raw_copies, len(widths))))
        running: deque[tuple[int, At, int]] = deque()
        kinds = [(min(i, 2), *widths[max(i - 1, 0) : i + 3]) for i in range(len(widths))]
        for turn, i in enumerate(caller.pipeline.rounds(kinds, looks_back=p.raw_copies)):
            caller.wait(arriving.popleft())
            self.dequantise(at(i), turn % p.raw_copies, turn % p.copies)
            if early or pipelined:
                refill(i, turn)
            running.append(self.multiply(at(i), turn % p.copies))
            if len(running) == p.copies:  # if pipelined, this is the chunk before
                self.store(*running.popleft())
            if not (early or pipelined):
                refill(i, turn)
        while running:
            self.store(*running.popleft())

    def _height(self, at: At) -> int:
        return round_up(self.p.group * at.tokens, SIDE)

    def _activations(self, at: At) -> Range:
        return self.buffers["activations"].part(0, self._height(at) * self.p.k * F16)

    def _raw(self, at: At, slot: int) -> Range:
        return self.buffers[f"raw weights {slot}"].part(0, at.rows * self.p.raw_row)

    def _weights(self, at: At, slot: int) -> Range:
        return self.buffers[f"f16 weights {slot}"].part(0, at.rows * self.p.k * F16)

    def _output(self, at: At, slot: int) -> Range:
        return self.buffers[f"output {slot}"].part(0, self._height(at) * at.rows * F16)

    def stage(self, block: At) -> None:
        """Each preparing thread streams f32 rows through its share of the staging buffer, 32 rows to a task."""
        staging, threads, row = self.buffers["staging"], self.chunk.threads, self.p.k * F32
        each = 4 if staging.size >= 2 * layouts.least_staging(self.p.k, threads) else 2  # rows in a request
        slots = [[staging.part((2 * t + s) * each * row, each * row) for t in range(threads)] for s in range(2)]
        firsts = [first for first in range(0, block.tokens, each) if first // SIDE % threads == 0]  # thread 0's
        counts = [sum(min(max(block.tokens - first - t * SIDE, 0), each) for t in range(threads)) for first in firsts]

        def fetch(i: int, slot: int) -> int:
            at = block._replace(first_row=firsts[i], rows=each)
            return self.caller.fetch("fetch activations", counts[i] * row, each, slots[slot], at)

        self.caller.fork(min(threads, ceil_div(block.tokens, SIDE)))
        for i, slot in self.caller.stream(counts, 2, fetch):
            work, at = {"convert_vector": each * row / VECTOR}, block._replace(first_row=firsts[i], rows=each)
            self.caller.compute("convert", work, reads=slots[slot], writes=[self._activations(block)], at=at)

    def gather(self, block: At) -> None:
        """Without staging, the threads read their rows straight from DRAM, in pairs."""
        rows, vectors = self.p.group * block.tokens, self.p.k * F32 / VECTOR
        work = dict.fromkeys(
            ["load_vector", "convert_vector"], min(2 * ceil_div(rows, 2 * self.threads), rows) * vectors
        )
        self.caller.fork(min(self.threads, ceil_div(rows, 2)))
        self.caller.compute("gather", work, dram=rows * self.p.k * F32, writes=[self._activations(block)], at=block)

    def fetch(self, at: At, slot: int) -> int:
        kind, k = self.plan.op.weight_type, self.p.k
        rows = at.rows * k // SIDE**2 if kind in QUANTISED else at.rows  # every quantised tile is a descriptor row
        return self.caller.fetch("fetch weights", at.rows * row_bytes(kind, k), rows, [self._raw(at, slot)], at)

    def dequantise(self, at: At, raw_slot: int, slot: int) -> None:
        tiles = ceil_div(at.rows * self.p.k // SIDE**2, self.threads)
        work: Work = {"dequantise_tile": tiles}
        if self.plan.op.weight_type not in QUANTISED:
            work = {"transpose_vector": 16 * tiles, "convert_vector": 32 * tiles * (self.plan.op.weight_type == "f32")}
        self.caller.fork(self.threads)
        self.caller.compute(
            "dequantise", work, reads=[self._raw(at, raw_slot)], writes=[self._weights(at, slot)], at=at
        )

    def multiply(self, at: At, slot: int) -> tuple[int, At, int]:
        tiles = self.p.group * ceil_div(at.tokens, SIDE) * at.rows * self.p.k // SIDE**2
        reads, writes = [self._activations(at), self._weights(at, slot), self.scales], [self._output(at, slot)]
        step = self.caller.multiply("multiply", tiles, pipelined=self.p.copies > 1, reads=reads, writes=writes, at=at)
        return step, at, slot

    def store(self, multiplied: int, at: At, slot: int) -> None:
        """Widen to f32, and write to DRAM with ordinary vector stores."""
        tokens = self.p.group * at.tokens
        work = {"store_vector": ceil_div(tokens, self.threads) * at.rows / SIDE}
        self.caller.wait(multiplied)
        self.caller.fork(min(self.threads, tokens))
        self.caller.compute("store", work, dram=tokens * at.rows * F32, reads=[self._output(at, slot)], at=at)


def _descending(most: int, room: int) -> range:
    return range(min(most, round_up(room + 1, SIDE)), 0, -SIDE)


def _overridden(p: Product, solved: Chunk, vtcm: int, o: Overrides) -> Chunk:
    """Where the user gave one side of the chunk, the other is the longest that fits."""
    most_tokens, threads = round_up(p.tokens, SIDE), solved.threads
    if not (o.chunk_tokens or o.chunk_rows):
        return solved
    tokens = [min(o.chunk_tokens, most_tokens)] if o.chunk_tokens else _descending(most_tokens, vtcm // p.k)
    rows = [min(o.chunk_rows, p.rows)] if o.chunk_rows else _descending(p.rows, vtcm // p.k)
    chunks = [Chunk(height, width, threads) for height in tokens for width in rows]
    return next((chunk for chunk in chunks if solvers.fits(p, chunk, vtcm)), chunks[-1])


def solve(op: MulMat | MulMatId, device: Device, o: Overrides) -> tuple[Product, Chunk | None]:
    """As the host does. The chunk is None if nothing fits, unless the user has set it."""
    vtcm, threads = device.size("vtcm_size"), device.size("threads")
    if (o.prep_threads or 0) > threads:
        raise InputError(f"prep_threads={o.prep_threads} is more than the {threads} HVX threads of {device.name}")
    p = Product(op.tokens, round_up(op.rows, SIDE), op.k, raw_row(op.weight_type, op.k), new=bool(o.new_layout))
    if isinstance(op, MulMatId):
        p = p._replace(tokens=op.tokens * op.used)
        return p, solvers.solve_chunk(p, vtcm, 0)
    if op.repeat[0] > 1 and (chunk := solvers.solve_chunk(grouped := p._replace(group=op.repeat[0]), vtcm, 0)):
        return grouped, _overridden(grouped, chunk, vtcm, o)
    p = p._replace(copies=2 if (op.tokens > _PIPELINED_ABOVE if o.pipelined is None else o.pipelined) else 1)
    chunk = solvers.solve_chunk(p, vtcm, threads)
    if chunk is None and (o.chunk_tokens or o.chunk_rows):
        chunk = Chunk(SIDE, SIDE, 1)
    return p, chunk and _overridden(p, chunk._replace(threads=o.prep_threads or chunk.threads), vtcm, o)
