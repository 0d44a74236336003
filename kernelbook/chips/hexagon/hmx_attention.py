"""Hexagon's FLASH_ATTN_EXT on the matrix unit (HMX), before and after the pull request of notebook 02.

A block's rows are some tokens, each with all the heads that share a KV head. For each block of keys, the DMA fetches
K and V, HVX puts them into tiles, HMX multiplies out the scores, HVX does the online softmax, and HMX updates the
output. In the pipelined kernel, HMX updates for one block while HVX prepares the next.

The pull request starts each fetch earlier, and brings Q by DMA. Its solver sees the exact sizes of a tighter layout
(`layouts.attention_after`) in place of an estimate, so some blocks grow.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, ClassVar

from kernelbook.chips.hexagon import hmx_arithmetic as arithmetic
from kernelbook.chips.hexagon import layouts, solvers
from kernelbook.chips.hexagon.hardware import SIDE, VECTOR
from kernelbook.chips.hexagon.layouts import MASK_SLOTS, Attending, AttentionParts, Layout
from kernelbook.chips.hexagon.npu import FEW_TOKENS, HexagonKernel, Npu
from kernelbook.design.block import Block, with_neighbours
from kernelbook.design.kernel import choice
from kernelbook.errors import require_count
from kernelbook.shapes import F16, F32, FlashAttn, ceil_div
from kernelbook.sim.buffers import Part
from kernelbook.sim.operands import Operand
from kernelbook.text import Section

SOFTMAX_ROWS = 64  # that a thread takes at once


def pipelined_before(npu: "AttentionSteps") -> None:
    """Q is in tiles, and the first K and V are on their way. The backend fetches one block `ahead`."""
    for j in npu.blocks_of_keys():
        npu.fetch_mask(j)
        npu.wait_for("fetch K", "fetch V")
        npu.update(j - 1)  # on HMX, while HVX tiles K
        npu.tile_k(j)
        npu.scores(j)
        npu.fetch_kv(j + npu.ahead)  # only now
        npu.tile_v(j)
        npu.wait_for("update", "scores", "fetch mask")
        npu.softmax(j)
    npu.update(npu.last_block)
    npu.wait_for("update")


def pipelined_after(npu: "AttentionSteps") -> None:
    for j in npu.blocks_of_keys():
        npu.fetch_mask(j)
        npu.fetch_kv(j + npu.ahead)  # before any wait
        npu.update(j - 1)  # which needs neither K nor V of this block
        npu.wait_for("fetch K")
        npu.tile_k(j)
        npu.scores(j)
        npu.wait_for("fetch V")  # only once it is needed
        npu.tile_v(j)
        npu.wait_for("update", "scores", "fetch mask")
        npu.softmax(j)
    npu.update(npu.last_block)
    npu.wait_for("update")


def sequential_before(npu: "AttentionSteps") -> None:
    """With too few blocks for a pipeline, one thread does the vector work, and waits for each of HMX's jobs."""
    for j in npu.blocks_of_keys():
        npu.fetch_mask(j)
        npu.wait_for("fetch K", "fetch V")
        npu.tile_k(j)
        npu.scores(j)
        npu.fetch_kv(j + npu.ahead)
        npu.wait_for("scores")
        npu.tile_v(j)
        npu.wait_for("fetch mask")
        npu.softmax(j)
        npu.update(j)
        npu.wait_for("update")


def sequential_after(npu: "AttentionSteps") -> None:
    for j in npu.blocks_of_keys():
        npu.fetch_mask(j)
        npu.fetch_kv(j + npu.ahead)
        npu.wait_for("fetch K")
        npu.tile_k(j)
        npu.scores(j)
        npu.wait_for("scores", "fetch V")
        npu.tile_v(j)
        npu.wait_for("fetch mask")
        npu.softmax(j)
        npu.update(j)
        npu.wait_for("update")


class HmxAttention(HexagonKernel):
    PIPELINED: ClassVar[bool]
    kv_copies = 2  # of the buffers that K and V arrive in

    op: FlashAttn
    block_tokens: int = choice(least=1)
    block_keys: int = choice(least=1, multiple_of=solvers.KEY_STEP)
    # The pull request's changes.
    new_layout: bool = choice()  # the buffers are rounded less
    early_fetch: bool = choice()  # the next K and V are queued before the wait for these
    q_by_dma: bool = choice()  # Q is fetched into the output buffers, and not read by the threads
    hold_lock: bool = choice()  # HMX stays locked for a batch of ops, and always has its own thread
    workers_poll: bool = choice()  # idle HVX threads poll, which they now do from v81
    hmx_polls: bool = choice()  # HMX's thread polls, which it now does only from v81
    # Not in the pull request: keep only the tiles of the diagonal that are used.
    compact_diagonal: bool = False
    # These can make the kernel wrong, which the checker must find.
    place: str | None = None
    wait_dma: bool = True
    wait_hmx: bool = True

    def body(self, block: Block, q: Operand, k: Operand, v: Operand, mask: Operand, sinks: Operand, y: Operand) -> None:
        op = self.op
        npu = AttentionSteps(block, self)
        if self.PIPELINED:
            pipeline = pipelined_after if self.early_fetch else pipelined_before
        else:
            pipeline = sequential_after if self.early_fetch else sequential_before
        token_blocks = _cut(op.tokens, self.block_tokens)
        key_blocks = [self.key_blocks(tokens, mask) for tokens in token_blocks]
        npu.lock_hmx()
        npu.set_scales()
        for sequence in npu.in_turn(op.sequences):
            for number in npu.in_turn(list(map(_sizes, token_blocks, key_blocks))):
                tokens = token_blocks[number]
                for kv_head in npu.in_turn([head == 0 for head in range(op.kv_heads)]):
                    heads = slice(kv_head * op.group, (kv_head + 1) * op.group)
                    npu.start_rows(q[sequence, heads, tokens], mask[sequence, heads, tokens], heads, _length(tokens))
                    npu.start_keys(k[sequence, kv_head], v[sequence, kv_head], key_blocks[number])
                    npu.tile_q()
                    pipeline(npu)
                    npu.finish(sinks[heads], into=y[sequence, tokens, heads])

    def key_blocks(self, tokens: slice, mask: Operand) -> list[slice]:
        """The blocks of keys that these tokens attend to. The backend takes them all, even those that are masked."""
        return _cut(self.op.kv, self.block_keys)

    def refusal(self) -> str | None:
        is_uneven = self.op.dk % (2 * SIDE) or self.op.dv % (2 * SIDE)
        return super().refusal() or (f"head sizes must be multiples of {2 * SIDE}" if is_uneven else None)

    def declines(self) -> str | None:
        if self.op.dk <= 128 and self.op.tokens <= FEW_TOKENS:
            return self.refusal() or f"for head sizes up to 128, it is kept for more than {FEW_TOKENS} tokens"
        return super().declines()

    # The size of a block.

    def attending(self, pipelined: bool | None = None) -> Attending:
        """As the solver assumes it, or once it is known whether the kernel is `pipelined`."""
        threads = 1 if pipelined is False else self.threads
        if pipelined is None:
            pipelined = solvers.expects_pipeline(self.op.kv, threads)
        return Attending(self.op, threads, pipelined, self.new_layout, self.compact_diagonal, self.kv_copies)

    def solve(self) -> str | None:
        """The solver's block, with the sides that the user has set. Those need not fit."""
        require_count("kv_copies, of which one is filled while another is used,", self.kv_copies, least=2)
        self.follow_the_variant()
        is_overridden = bool(self.block_tokens or self.block_keys)
        solved = solvers.solve_block(self.attending(), self.vtcm_size)
        if solved is None and not is_overridden:
            return f"the solver finds no block that fits in {self.vtcm_size:,} B of VTCM"
        solved = solved or solvers.Block(ceil_div(SIDE, self.op.group), solvers.KEY_STEP)
        self.block_tokens = self.block_tokens or solved.tokens
        self.block_keys = self.block_keys or solved.keys
        if self.PIPELINED and (ceil_div(self.op.kv, self.block_keys) < solvers.LEAST_BLOCKS or self.threads < 2):
            return f"a pipeline needs {solvers.LEAST_BLOCKS} blocks of keys and 2 threads"
        return None if is_overridden else self.excess(self._stock_layout())

    def _stock_layout(self) -> Layout:
        sizes = layouts.hmx_attention(self.attending(self.PIPELINED), self.block_tokens, self.block_keys)
        layout = layouts.stack(sizes)
        return layouts.with_raw_q(layout, self.op, self.block_tokens) if self.q_by_dma else layout

    def layout(self) -> Layout:
        return layouts.placed(self._stock_layout(), self.place)

    def why(self) -> str:
        reason = f"the head sizes suit HMX, and the keys make {ceil_div(self.op.kv, self.block_keys)} block(s)"
        return reason if self.PIPELINED else f"{reason}; one HVX thread helps"

    def remarks(self) -> list[Section]:
        hazard = "on HMX, a mask of -16 or less hides a position before any slope is applied, so distant ones are lost"
        return [("ALiBi", hazard)] if self.op.max_bias else []


class HmxPipe(HmxAttention):
    PIPELINED = True


class HmxSeq(HmxAttention):
    PIPELINED = False


def _cut(length: int, size: int) -> list[slice]:
    return [slice(first, min(first + size, length)) for first in range(0, length, size)]


def _length(span: slice) -> int:
    return span.stop - span.start


def _sizes(tokens: slice, key_blocks: list[slice]) -> tuple[int, ...]:
    """Two blocks of tokens take equal steps if these are equal."""
    return _length(tokens), *map(_length, key_blocks)


class AttentionSteps(Npu):
    """The steps, with what each costs. `j` is the number of a block of keys."""

    kernel: HmxAttention

    def __init__(self, block: Block, kernel: HmxAttention) -> None:
        super().__init__(block, kernel)
        self.op = kernel.op
        self.attending = kernel.attending(kernel.PIPELINED)
        self.threads = self.attending.threads
        self.ahead = kernel.kv_copies - 1
        self.vtcm = AttentionParts(block.buffers, self.attending, kernel.block_tokens)
        self.current = 0  # of O's two buffers. Each update moves it to the other

    def set_scales(self) -> None:
        does = partial(arithmetic.scale_blocks, 1, self.block.softmax.scale)
        self.work("set scales", does=does, writes=[self.vtcm.scales])

    def start_rows(self, q: Operand, mask: Operand, heads: slice, tokens: int) -> None:
        """Fetch Q, if it has a buffer to arrive in. `q` and `mask` are (heads, tokens, ...)."""
        if tokens != self.vtcm.tokens:
            self.vtcm = AttentionParts(self.block.buffers, self.attending, tokens)
        self.q = q
        self.mask = mask
        self.heads = heads
        self.rows = self.vtcm.rows
        if raw := self.vtcm.raw_q:
            self.queue_dma("fetch Q", size=raw.size, rows=self.rows, does=arithmetic.as_rows, reads=[q], writes=[raw])

    def start_keys(self, k: Operand, v: Operand, blocks: list[slice]) -> None:
        """Fetch the first of K and V. If the slots hold the masks of all blocks, only the first KV head needs them."""
        self.k = k
        self.v = v
        self.blocks = list(blocks)
        self.fetches_masks = self.op.mask and (self.heads.start == 0 or len(blocks) > MASK_SLOTS)
        for j in range(self.ahead):
            self.fetch_kv(j)

    def blocks_of_keys(self) -> Iterator[int]:
        """Those that timing skips are dropped, so that the rest still take the copies of a buffer in turn."""
        kinds = with_neighbours(list(map(_length, self.blocks)), before=1, after=self.ahead)
        for j, number in enumerate(self.block.steady(kinds, looks_back=self.ahead)):
            del self.blocks[j : number - len(kinds)]
            yield j

    @property
    def last_block(self) -> int:
        return len(self.blocks) - 1

    def tile_q(self) -> None:
        """Raw Q lies in the O buffers, so they are cleared only once it is converted."""
        vtcm, dk = self.vtcm, self.op.dk
        vectors = ceil_div(self.rows, self.threads) * dk / SIDE
        work = {"convert_vector": vectors}
        self.wait_for("fetch Q")
        self.fork(self.threads)
        if vtcm.raw_q:
            self.work("tile Q", work, does=arithmetic.tiled, reads=[vtcm.raw_q], writes=[vtcm.q_tiles])
        else:
            work, dram = {"load_vector": vectors, **work}, self.rows * dk * F32
            self.work("tile Q", work, dram=dram, does=arithmetic.tiled_rows, reads=[self.q], writes=[vtcm.q_tiles])
        max_bias = self.block.softmax.max_bias
        does = partial(arithmetic.cleared, self.op, max_bias, self.heads, vtcm.tokens, vtcm.slopes.shape[1])
        self.work("clear", does=does, writes=[vtcm.o_tiles[self.current], vtcm.statistics, vtcm.slopes])

    def fetch_kv(self, j: int) -> None:
        """Past the last block, it does nothing."""
        if j < len(self.blocks):
            keys = self.blocks[j]
            count = _length(keys)
            raw_k, raw_v = self.vtcm.raw_k(j, count), self.vtcm.raw_v(j, count)
            self.queue_dma("fetch K", size=raw_k.size, rows=count, reads=[self.k[keys]], writes=[raw_k])
            self.queue_dma("fetch V", size=raw_v.size, rows=count, reads=[self.v[keys]], writes=[raw_v])

    def fetch_mask(self, j: int) -> None:
        if self.fetches_masks:
            tokens, keys = self.vtcm.tokens, _length(self.blocks[j])
            source, slot = self.mask[0, :, self.blocks[j]], self.vtcm.mask(j, keys)
            does = partial(arithmetic.mask_in_f16, width=slot.shape[1])
            size = tokens * keys * F16
            self.queue_dma("fetch mask", size=size, rows=tokens, does=does, reads=[source], writes=[slot])

    def tile_k(self, j: int) -> None:
        """K is transposed on its way into tiles."""
        keys = _length(self.blocks[j])
        raw = self.vtcm.raw_k(j, keys)
        self._tile("tile K", "transpose_vector", arithmetic.tiled_transpose, raw, into=self.vtcm.k_tiles(keys))

    def tile_v(self, j: int) -> None:
        """V only has its rows paired."""
        keys = _length(self.blocks[j])
        raw = self.vtcm.raw_v(j, keys)
        self._tile("tile V", "convert_vector", arithmetic.tiled, raw, into=self.vtcm.v_tiles(j, keys))

    def _tile(self, kind: str, cost: str, does: Any, raw: Part, into: Part) -> None:
        keys, size = raw.shape
        work = {cost: ceil_div(keys, self.threads) * size * F16 / VECTOR}
        self.fork(self.threads)
        self.work(kind, work, does=does, reads=[raw], writes=[into])

    def _multiply(self, kind: str, columns: int, depth: int, does: Any, reads: list[Part], into: Part) -> None:
        tiles = ceil_div(self.rows, SIDE) * ceil_div(columns, SIDE) * ceil_div(depth, SIDE)
        reads = [*reads, self.vtcm.scales]
        self.queue_hmx(kind, tiles, pipelined=self.kernel.PIPELINED, does=does, reads=reads, writes=[into])

    def scores(self, j: int) -> None:
        keys, dk = _length(self.blocks[j]), self.op.dk
        reads = [self.vtcm.q_tiles, self.vtcm.k_tiles(keys)]
        self._multiply("scores", keys, dk, partial(arithmetic.multiply, k=dk), reads, into=self.vtcm.scores(keys))

    def softmax(self, j: int) -> None:
        """It gives the probabilities, and puts on the diagonal the factor that rescales each row of O."""
        vtcm, options, keys = self.vtcm, self.block.softmax, _length(self.blocks[j])
        tasks = ceil_div(self.rows, SOFTMAX_ROWS)
        own_rows = min(ceil_div(tasks, self.threads) * SOFTMAX_ROWS, self.rows)
        masks: list[Part | Operand] = [vtcm.mask(j, keys)] if self.op.mask else []
        if options.mask_per_head or not self.op.mask:  # a slot has no room for a mask for each head
            masks.append(self.mask[:, :, self.blocks[j]])
        room = vtcm.row_buffers.shape[1]
        self.fork(min(self.threads, tasks))
        self.work(
            "softmax",
            {"softmax_row": own_rows, "softmax_vector": own_rows * ceil_div(keys * F16, VECTOR)},
            does=partial(arithmetic.softmax, self.op.group, options.logit_softcap, self.rows, keys, room),
            reads=[vtcm.scores(keys), vtcm.statistics, vtcm.slopes, *masks],
            updates=[vtcm.diagonal],
            writes=[vtcm.row_buffers, vtcm.probabilities(keys), vtcm.statistics],
        )

    def update(self, j: int) -> None:
        """O = diagonal x O + P x V. The diagonal is one more tile along the depth. Before block 0, it does nothing."""
        if j >= 0:
            vtcm, dv, keys = self.vtcm, self.op.dv, _length(self.blocks[j])
            reads = [vtcm.diagonal, vtcm.o_tiles[self.current], vtcm.probabilities(keys), vtcm.v_tiles(j, keys)]
            self.current = 1 - self.current
            does = partial(arithmetic.update, dv=dv)
            self._multiply("update", dv, keys + SIDE, does, reads, into=vtcm.o_tiles[self.current])

    def finish(self, sinks: Operand, into: Operand) -> None:
        """Divide each row by its total, which HMX does as one more product with the diagonal, and store it."""
        vtcm, dv = self.vtcm, self.op.dv
        sums, divided = vtcm.o_tiles[self.current], vtcm.o_tiles[1 - self.current]
        does = partial(arithmetic.inverted_sums, self.rows)
        self.work("invert sums", does=does, reads=[vtcm.statistics, sinks], updates=[vtcm.diagonal])
        self._multiply("divide", dv, SIDE, partial(arithmetic.divide, dv=dv), [vtcm.diagonal, sums], into=divided)
        self.wait_for("divide")
        self.fork(self.threads)
        self.store_tiles(divided, (vtcm.tokens, self.op.group, dv), into)
