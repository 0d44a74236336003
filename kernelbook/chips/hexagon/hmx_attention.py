"""Hexagon's FLASH_ATTN_EXT on the matrix unit (HMX), before and after the pull request of notebook 02.

A block's rows are some tokens, each with all the heads that share a KV head. For each block of keys, the DMA fetches
K and V, HVX puts them into tiles, HMX multiplies out the scores, HVX does the online softmax, and HMX updates the
output. In the pipelined kernel, HMX updates for one block while HVX prepares the next.

The pull request has the host's solver and the NPU share one layout function (`layouts.hmx_attention`). The solver
then sees exact sizes in place of an estimate, and some blocks grow. Q now comes by DMA, and each fetch starts earlier.
"""

from collections import deque
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from kernelbook.chips.hexagon import formats, layouts, solvers
from kernelbook.chips.hexagon.formats import Tiles, finish, from_tiles, product, to_tiles
from kernelbook.chips.hexagon.hardware import SCALE_BYTES, SIDE, TILE_BYTES, VECTOR, VTCM
from kernelbook.chips.hexagon.layouts import MASK_SLOTS, Attending, Layout
from kernelbook.chips.hexagon.npu import FEW_TOKENS, Caller, HexagonKernel
from kernelbook.chips.hexagon.softmax import FLOOR, LOG2_E, mask_in_f16, reciprocal
from kernelbook.design.block import Block, with_neighbours
from kernelbook.design.choices import choice
from kernelbook.display import Section
from kernelbook.errors import require_count
from kernelbook.ops.flash_attn import slopes
from kernelbook.shapes import F16, F32, FlashAttn, ceil_div, round_up
from kernelbook.sim.buffers import BYTES, Buffer, Part
from kernelbook.sim.operands import Operand

SOFTMAX_ROWS = 64  # that a thread takes at once
HIDDEN = -16  # a mask value at or below this counts as minus infinity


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

    def refusal(self) -> str | None:
        is_uneven = self.op.dk % (2 * SIDE) or self.op.dv % (2 * SIDE)
        return super().refusal() or (f"head sizes must be multiples of {2 * SIDE}" if is_uneven else None)

    def declines(self) -> str | None:
        if self.op.dk <= 128 and self.op.tokens <= FEW_TOKENS:
            return self.refusal() or f"for head sizes up to 128, it is kept for more than {FEW_TOKENS} tokens"
        return super().declines()

    def body(self, block: Block, q: Operand, k: Operand, v: Operand, mask: Operand, sinks: Operand, y: Operand) -> None:
        op = self.op
        caller = Caller(block, self)
        npu = Npu(caller, self)
        token_blocks = _cut(op.tokens, self.block_tokens)
        key_blocks = [self.key_blocks(tokens, mask) for tokens in token_blocks]
        caller.lock()
        npu.set_scales()
        for sequence in caller.in_turn(op.sequences):
            for number in caller.in_turn(list(map(_sizes, token_blocks, key_blocks))):
                tokens = token_blocks[number]
                masks_stay = len(key_blocks[number]) <= MASK_SLOTS  # then the first KV head fetches them for all
                for kv_head in caller.in_turn([head == 0 for head in range(op.kv_heads)]):
                    heads = slice(kv_head * op.group, (kv_head + 1) * op.group)
                    npu.start(q[sequence, heads, tokens], mask[sequence, heads, tokens], heads, _length(tokens))
                    fetches_masks = op.mask and (kv_head == 0 or not masks_stay)
                    self.attend(
                        block, npu, k[sequence, kv_head], v[sequence, kv_head], key_blocks[number], fetches_masks
                    )
                    npu.finish(sinks[heads], into=y[sequence, tokens, heads])

    def key_blocks(self, tokens: slice, mask: Operand) -> list[slice]:
        """The blocks of keys that these tokens attend to. The backend takes them all, even those that are masked."""
        return _cut(self.op.kv, self.block_keys)

    def attend(
        self, block: Block, npu: "Npu", k: Operand, v: Operand, blocks: list[slice], fetches_masks: bool
    ) -> None:
        """One block of tokens against the keys of one KV head.

        The sequential kernel waits for HMX after each of its steps. The pipelined one leaves a block's update pending,
        and starts it in the next round, so that HVX has work beside it.
        """
        caller = npu.caller
        ahead = self.kv_copies - 1

        def fetch(number: int) -> None:
            if number < len(blocks):
                arriving.append(npu.fetch_kv(k, v, blocks[number]))

        arriving: deque[Arriving] = deque()
        q_fetched = npu.fetch_q()
        for number in range(ahead):
            fetch(number)
        npu.tile_q(q_fetched)
        pending: Update | None = None
        kinds = with_neighbours([_length(keys) for keys in blocks], before=1, after=ahead)
        for number in block.steady(kinds, looks_back=ahead):
            keys, fetched = blocks[number], arriving.popleft()
            mask_fetched = npu.fetch_mask(keys) if fetches_masks else None
            if self.early_fetch:
                fetch(number + ahead)
            else:
                caller.wait(fetched.k_step, fetched.v_step)
            updating = npu.update(pending) if pending else None
            caller.wait(fetched.k_step)
            scoring = npu.scores(npu.tile_k(fetched.k, keys), keys)
            if not self.early_fetch:
                fetch(number + ahead)
            if not self.PIPELINED:
                caller.wait(scoring)
            caller.wait(fetched.v_step)
            v_tiles = npu.tile_v(fetched.v, keys)
            caller.wait(updating, scoring, mask_fetched)
            pending = Update(npu.softmax(keys), v_tiles, _length(keys))
            if not self.PIPELINED:
                caller.wait(npu.update(pending))
                pending = None
        if pending:
            caller.wait(npu.update(pending))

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
        """Raw Q borrows the two O buffers, if it fits in them."""
        buffers = layouts.stack(
            layouts.hmx_attention(self.attending(self.PIPELINED), self.block_tokens, self.block_keys)
        )
        first_o = buffers[1]
        raw_q = self.op.group * self.block_tokens * self.op.dk * F32
        if self.q_by_dma and raw_q <= 2 * first_o.size:
            return (*buffers, Buffer("raw Q", (raw_q,), BYTES, memory=VTCM, offset=first_o.offset))
        return buffers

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


class Arriving(NamedTuple):
    """The buffers for a block of K and of V, and the steps that fill them."""

    k: Buffer
    v: Buffer
    k_step: int
    v_step: int


class Update(NamedTuple):
    probabilities: Part
    v_tiles: Part
    keys: int


class Npu:
    """The steps of the kernel, with what each costs."""

    def __init__(self, caller: Caller, kernel: HmxAttention) -> None:
        self.caller = caller
        self.kernel = kernel
        self.op = kernel.op
        self.buffers = caller.block.buffers
        self.options = caller.block.softmax
        self.threads = kernel.threads if kernel.PIPELINED else 1
        self.scales = self.buffers["scales"].part(0, (2, SCALE_BYTES // F16), "f16")  # for outputs, and for scores
        self.statistics = self._whole("statistics", 4, "f32", F32)  # the first two rows: maximums, and totals
        self.slopes = self._whole("slopes", 1, "f16", F16)
        self.updates = 0  # O moves between its two buffers with each

    def _whole(self, name: str, rows: int, type: str, size: int) -> Part:
        buffer = self.buffers[name]
        return buffer.part(0, (rows, buffer.size // rows // size), type)

    def _tiles(self, name: str, height: int, width: int) -> Part:
        return self.buffers[name].part(0, (round_up(height, SIDE) * round_up(width, SIDE),), "f16")

    def _o(self, ahead: int = 0) -> Part:
        return self._tiles(f"O tiles {(self.updates + ahead) % 2}", self.rows, self.op.dv)

    def _mask_slot(self, keys: int) -> Part:
        masks = self.buffers["masks"]
        start = self.softmaxes % MASK_SLOTS * masks.size // MASK_SLOTS
        return masks.part(start, (self.tokens, round_up(keys, VECTOR // F16)), "f16")

    def set_scales(self) -> None:
        self.caller.work("set scales", does=partial(_scales, self.options.scale), writes=[self.scales])

    def start(self, q: Operand, mask: Operand, heads: slice, tokens: int) -> None:
        """Begin a block of rows. `q` and `mask` are (heads, tokens, ...)."""
        self.q = q
        self.mask = mask
        self.heads = heads
        self.tokens = tokens
        self.rows = self.op.group * tokens
        self.fetches = 0
        self.softmaxes = 0
        self.q_tiles = self._tiles("Q tiles", self.rows, self.op.dk)
        self.diagonal = self._tiles("diagonal", self.rows, SIDE if self.kernel.compact_diagonal else self.rows)

    def _raw_q(self) -> Part:
        return self.buffers["raw Q"].part(0, (self.rows, self.op.dk), "f32")

    def fetch_q(self) -> int | None:
        if "raw Q" not in self.buffers:
            return None
        raw = self._raw_q()
        return self.caller.fetch("fetch Q", [self.q], [raw], size=raw.size, rows=self.rows, does=_as_rows)

    def tile_q(self, fetched: int | None) -> None:
        """Raw Q lies in the O buffers, so they are cleared only once it is converted."""
        caller, dk = self.caller, self.op.dk
        vectors = ceil_div(self.rows, self.threads) * dk / SIDE
        caller.wait(fetched)
        caller.fork(self.threads)
        if fetched is None:
            work = {"load_vector": vectors, "convert_vector": vectors}
            dram = self.rows * dk * F32
            caller.work(
                "tile Q", work, dram=dram, does=lambda q: tiled(_as_rows(q)), reads=[self.q], writes=[self.q_tiles]
            )
        else:
            caller.work("tile Q", {"convert_vector": vectors}, does=tiled, reads=[self._raw_q()], writes=[self.q_tiles])
        does = partial(self._cleared, self.heads, self.tokens)
        caller.work("clear", does=does, writes=[self._o(), self.statistics, self.slopes])

    def _cleared(self, heads: slice, tokens: int) -> tuple[Any, ...]:
        own = np.tile(slopes(self.op.heads, self.options.max_bias)[heads], tokens)
        return 0, [[FLOOR], [0], [0], [0]], _padded(own, self.slopes.shape[1])

    def fetch_kv(self, k: Operand, v: Operand, keys: slice) -> Arriving:
        slot = self.fetches % self.kernel.kv_copies
        self.fetches += 1
        count = _length(keys)
        raw_k, raw_v = self.buffers[f"raw K {slot}"], self.buffers[f"raw V {slot}"]
        steps = []
        for kind, cache, buffer, size in (("fetch K", k, raw_k, self.op.dk), ("fetch V", v, raw_v, self.op.dv)):
            raw = buffer.part(0, (count, size), "f16")
            steps.append(self.caller.fetch(kind, [cache[keys]], [raw], size=count * size * F16, rows=count))
        return Arriving(raw_k, raw_v, *steps)

    def fetch_mask(self, keys: slice) -> int:
        slot = self._mask_slot(_length(keys))
        size = self.tokens * _length(keys) * F16
        does = partial(mask_in_f16, width=slot.shape[1])
        return self.caller.fetch("fetch mask", [self.mask[0, :, keys]], [slot], size=size, rows=self.tokens, does=does)

    def tile_k(self, raw: Buffer, keys: slice) -> Part:
        """K is transposed on its way into tiles."""
        return self._tile("tile K", "transpose_vector", tiled_transpose, raw, "K tiles", (_length(keys), self.op.dk))

    def tile_v(self, raw: Buffer, keys: slice) -> Part:
        """V only has its rows paired. The pipelined kernel has two buffers, as HMX may still be reading one."""
        into = f"V tiles {self.softmaxes % 2 if self.kernel.PIPELINED else 0}"
        return self._tile("tile V", "convert_vector", tiled, raw, into, (_length(keys), self.op.dv))

    def _tile(self, kind: str, cost: str, does: Any, raw: Buffer, into: str, shape: tuple[int, int]) -> Part:
        keys, size = shape
        tiles = self._tiles(into, keys, size)
        work = {cost: ceil_div(keys, self.threads) * size * F16 / VECTOR}
        self.caller.fork(self.threads)
        self.caller.work(kind, work, does=does, reads=[raw.part(0, shape, "f16")], writes=[tiles])
        return tiles

    def _multiply(self, kind: str, columns: int, depth: int, does: Any, reads: list[Part], into: Part) -> int:
        tiles = ceil_div(self.rows, SIDE) * ceil_div(columns, SIDE) * ceil_div(depth, SIDE)
        pipelined = self.kernel.PIPELINED
        return self.caller.multiply(
            kind, tiles, pipelined=pipelined, does=does, reads=[*reads, self.scales], writes=[into]
        )

    def scores(self, k_tiles: Part, keys: slice) -> int:
        count, dk = _length(keys), self.op.dk
        into = self._tiles("scores", self.rows, count)
        return self._multiply("scores", count, dk, partial(scores, dk=dk), [self.q_tiles, k_tiles], into)

    def softmax(self, keys: slice) -> Part:
        """It gives the probabilities, and puts on the diagonal the factor that rescales each row of O."""
        count = _length(keys)
        tasks = ceil_div(self.rows, SOFTMAX_ROWS)
        own_rows = min(ceil_div(tasks, self.threads) * SOFTMAX_ROWS, self.rows)
        masks: list[Part | Operand] = [self._mask_slot(count)] if self.op.mask else []
        if self.options.mask_per_head or not self.op.mask:  # a slot has no room for a mask for each head
            masks.append(self.mask[:, :, keys])
        probabilities = self._tiles("probabilities", self.rows, count)
        self.caller.fork(min(self.threads, tasks))
        self.caller.work(
            "softmax",
            {"softmax_row": own_rows, "softmax_vector": own_rows * ceil_div(count * F16, VECTOR)},
            does=partial(self._softmax, self.rows, count),
            reads=[self._tiles("scores", self.rows, count), self.statistics, self.slopes, *masks],
            updates=[self.diagonal],
            writes=[self._whole("row buffers", 1, "f16", F16), probabilities, self.statistics],
        )
        self.softmaxes += 1
        return probabilities

    def _softmax(self, rows: int, keys: int, scores: Any, statistics: Any, slopes: Any, *rest: Any) -> tuple[Any, ...]:
        *_, mask, diagonal = rest
        height, width = round_up(rows, SIDE), round_up(keys, SIDE)
        mask = mask_in_f16(_as_rows(mask), width) if mask.ndim == 3 else mask.repeat(self.op.group, axis=0)[:, :width]
        largest, total = statistics[:2, :height].copy()
        softcap = self.options.logit_softcap
        p, rescale, largest, total = softmax(scores, _padded(mask, height), slopes[0, :height], largest, total, softcap)
        statistics[:2, :height] = largest, total
        passed_through = np.resize(scores, self.buffers["row buffers"].size // F16)
        return _with_diagonal(diagonal, rescale), passed_through, p, statistics

    def update(self, pending: Update) -> int:
        """O = diagonal x O + P x V. The diagonal is one more tile along the depth."""
        dv = self.op.dv
        reads = [self.diagonal, self._o(), pending.probabilities, pending.v_tiles]
        step = self._multiply("update", dv, pending.keys + SIDE, partial(update, dv=dv), reads, self._o(1))
        self.updates += 1
        return step

    def finish(self, sinks: Operand, into: Operand) -> None:
        """Divide each row by its total, which HMX does as one more product with the diagonal, and store it."""
        caller, dv = self.caller, self.op.dv
        does = partial(_inverted_sums, self.rows)
        caller.work("invert sums", does=does, reads=[self.statistics, sinks], updates=[self.diagonal])
        caller.wait(self._multiply("divide", dv, SIDE, partial(divide, dv=dv), [self.diagonal, self._o()], self._o(1)))
        caller.fork(self.threads)
        work = {"store_vector": ceil_div(self.rows, self.threads) * dv / SIDE}
        does = partial(_results, (self.tokens, self.op.group, dv))
        caller.work("store", work, dram=self.rows * dv * F32, does=does, reads=[self._o(1)], writes=[into])


# The arithmetic, in the device's number formats.


def _scales(scale: float) -> np.ndarray:
    return np.stack([formats.scale_block(1), formats.scale_block(scale)])


def _as_rows(by_head: np.ndarray) -> np.ndarray:
    """(heads, tokens, n) as a block's rows, in which the heads of a token are neighbours."""
    return by_head.swapaxes(0, 1).reshape(-1, by_head.shape[-1])


def _padded(rows: np.ndarray, height: int) -> np.ndarray:
    """The rows that fill the last tile repeat the last real one."""
    return rows.take(np.arange(height), axis=0, mode="clip")


tiled = jax.jit(to_tiles)


@jax.jit
def tiled_transpose(matrix: jax.Array) -> Tiles:
    return to_tiles(matrix.T)


@partial(jax.jit, static_argnames="dk")
def scores(q: Tiles, k: Tiles, scales: jax.Array, dk: int) -> Tiles:
    return finish(product(from_tiles(q, dk), from_tiles(k, len(k) // dk)), scales[1])


@partial(jax.jit, static_argnums=5)
def softmax(
    scores: Tiles, mask: jax.Array, slope: jax.Array, largest: jax.Array, total: jax.Array, softcap: float
) -> tuple[Tiles, jax.Array, jax.Array, jax.Array]:
    """One block, in base 2: its probabilities, the factor for what came before, and the new maximum and sum."""
    s = from_tiles(scores, len(scores) // len(largest))
    if softcap:
        s = softcap * jnp.tanh(s / softcap)
    s = jnp.where(mask <= HIDDEN, -jnp.inf, (s + slope[:, None].astype(jnp.float32) * mask) * LOG2_E)
    now = jnp.maximum(largest, s.max(axis=1))
    p = jnp.exp2(s - now[:, None]).astype(jnp.float16)
    rescale = jnp.exp2(largest - now).astype(jnp.float16)
    return to_tiles(p), rescale, now, total * rescale + p.astype(jnp.float32).sum(axis=1)


def _used_tiles(diagonal: Any, rows: int) -> Any:
    """Each band of 32 rows meets only its own tile of the diagonal. A buffer that is not compact has the rest too."""
    tiles = diagonal.reshape(-1, TILE_BYTES // F16)
    bands = rows // SIDE
    return tiles if len(tiles) == bands else tiles[:: bands + 1]


@jax.jit
def _as_diagonal(factors: jax.Array) -> jax.Array:
    bands = jnp.where(jnp.eye(SIDE, dtype=bool), factors.reshape(-1, SIDE, 1), 0)
    return to_tiles(bands.reshape(-1, SIDE)).reshape(len(bands), -1)


def _with_diagonal(diagonal: np.ndarray, factors: jax.Array) -> np.ndarray:
    _used_tiles(diagonal, len(factors))[...] = _as_diagonal(factors)
    return diagonal


def _rescaled(diagonal: Tiles, o: Tiles, dv: int) -> jax.Array:
    factors = from_tiles(_used_tiles(diagonal, len(o) // dv).ravel(), SIDE)
    return product(factors.reshape(-1, SIDE, SIDE), from_tiles(o, dv).reshape(-1, SIDE, dv)).reshape(-1, dv)


@partial(jax.jit, static_argnames="dv")
def update(diagonal: Tiles, o: Tiles, p: Tiles, v: Tiles, scales: jax.Array, dv: int) -> Tiles:
    return finish(_rescaled(diagonal, o, dv) + product(from_tiles(p, len(v) // dv), from_tiles(v, dv)), scales[0])


def _inverted_sums(rows: int, statistics: np.ndarray, sinks: np.ndarray, diagonal: np.ndarray) -> np.ndarray:
    height = round_up(rows, SIDE)
    largest, total = statistics[:2, :height]
    return _with_diagonal(diagonal, reciprocal(largest, total, _padded(np.resize(sinks, rows), height)))


@partial(jax.jit, static_argnames="dv")
def divide(diagonal: Tiles, o: Tiles, scales: jax.Array, dv: int) -> Tiles:
    return finish(_rescaled(diagonal, o, dv), scales[0])


def _results(shape: tuple[int, int, int], o: Tiles) -> np.ndarray:
    tokens, heads, dv = shape
    return np.asarray(formats.widened(o, dv))[: tokens * heads].reshape(shape)
