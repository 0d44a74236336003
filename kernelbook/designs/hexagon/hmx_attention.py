"""FLASH_ATTN_EXT on HMX: the plan and its steps."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from kernelbook.cost.device import Device
from kernelbook.cost.steps import Pipeline, Step
from kernelbook.designs.base import Buffer, Range
from kernelbook.designs.hexagon import layouts, solvers
from kernelbook.designs.hexagon.hardware import SIDE, VECTOR, VTCM
from kernelbook.designs.hexagon.layouts import MASK_SLOTS, Attending, Layout
from kernelbook.designs.hexagon.overrides import Overrides
from kernelbook.designs.hexagon.program import Caller, HexagonPlan
from kernelbook.designs.hexagon.solvers import Block
from kernelbook.display import Section
from kernelbook.shapes import F16, F32, FlashAttn, ceil_div, pieces, round_up

SOFTMAX_ROWS = 64  # that a thread takes at once


class At(NamedTuple):
    """Where a step is. A block's rows are its tokens, each with all the heads that share this KV head."""

    sequence: int
    first_token: int
    tokens: int
    kv_head: int
    first_key: int = 0
    keys: int = 0


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class HmxAttention(HexagonPlan):
    SWITCHES = (
        "new_layout", "early_fetch", "q_by_dma", "hold_lock", "workers_poll", "hmx_polls", "compact_diagonal",
        "place", "wait_dma", "wait_hmx",
    )  # fmt: skip

    op: FlashAttn
    block: Block

    @property
    def pipelined(self) -> bool:
        return self.kernel == "hmx-pipe"

    def sizes(self) -> dict[str, Any]:
        return {"block_tokens": self.block.tokens, "block_keys": self.block.keys}

    def remarks(self) -> list[Section]:
        hazard = "on HMX, a mask of -16 or less hides a position before any slope is applied, so distant ones are lost"
        return [("ALiBi", hazard)] if self.op.max_bias else []

    def add_steps(self, pipeline: Pipeline) -> None:
        op, caller = self.op, Caller(self, pipeline)
        steps, blocks = Steps(self, caller), pieces(op.tokens, self.block.tokens)
        masks_stay = ceil_div(op.kv, self.block.keys) <= MASK_SLOTS  # then the first KV head fetches them for all
        caller.lock()
        caller.compute("set scales", writes=[steps.scales])
        for sequence in caller.in_turn([0] * op.sequences):
            for block in caller.in_turn(blocks):
                for head in caller.in_turn([head > 0 for head in range(op.kv_heads)]):
                    at = At(sequence, block * self.block.tokens, blocks[block], head)
                    steps.head(at, fetch_masks=op.mask and not (head and masks_stay))

    def execute(self, steps: Iterable[Step], *arrays: Any) -> Any:
        from kernelbook.designs.hexagon.kernels import attention  # needs JAX, which planning does not

        return attention.on_hmx(self, steps, *arrays)


class Steps:
    def __init__(self, plan: HmxAttention, caller: Caller) -> None:
        self.plan, self.caller, self.op = plan, caller, plan.op
        self.buffers: dict[str, Buffer] = {buffer.name: buffer for buffer in plan.buffers}
        self.threads = plan.threads if plan.pipelined else 1
        self.scales = self.buffers["scales"].whole()
        self.updates = 0  # O moves between its two buffers with each

    def head(self, block: At, fetch_masks: bool) -> None:
        """One block of tokens against all the keys of one KV head."""
        caller, plan, lengths = self.caller, self.plan, pieces(self.op.kv, self.plan.block.keys)
        early = plan.options.early_fetch

        def at(j: int) -> At:
            return block._replace(first_key=j * plan.block.keys, keys=lengths[j])

        def fetch_next(j: int, turn: int) -> list[int]:
            return self.fetch_keys(at(j + 1), (turn + 1) % 2) if j + 1 < len(lengths) else []

        raw_q, arriving = self.fetch_queries(block), fetch_next(-1, -1)
        self.tile_queries(block, raw_q)
        owed: tuple[At, int] | None = None  # the block whose update has yet to start
        kinds = [(j > 0, *lengths[max(j - 1, 0) : j + 2]) for j in range(len(lengths))]
        for turn, j in enumerate(caller.pipeline.rounds(kinds)):
            (k, v), v_slot = arriving, turn % 2 if plan.pipelined else 0
            mask = self.fetch_mask(at(j), turn) if fetch_masks else None
            if early:
                arriving = fetch_next(j, turn)
            else:
                caller.wait(k, v)
            update = owed and self.update(*owed)
            caller.wait(k)
            self.tile("K", at(j), turn % 2, "K tiles")
            scores = self.scores(at(j))
            if not early:
                arriving = fetch_next(j, turn)
            if not plan.pipelined:
                caller.wait(scores)
            caller.wait(v)
            self.tile("V", at(j), turn % 2, f"V tiles {v_slot}")
            caller.wait(update, scores, mask)
            self.softmax(at(j), turn)
            owed = at(j), v_slot
            if not plan.pipelined:
                caller.wait(self.update(*owed))
                owed = None
        caller.wait(owed and self.update(*owed))
        self.finish(block)

    def _rows(self, at: At) -> int:
        return round_up(self.op.group * at.tokens, SIDE)

    def _tiles(self, name: str, height: int, width: int) -> Range:
        return self.buffers[name].part(0, round_up(height, SIDE) * round_up(width, SIDE) * F16)

    def _o(self, at: At, ahead: int = 0) -> Range:
        return self._tiles(f"O tiles {(self.updates + ahead) % 2}", self._rows(at), self.op.dv)

    def _diagonal(self, at: At) -> Range:
        return self._tiles("diagonal", self._rows(at), SIDE if self.plan.options.compact_diagonal else self._rows(at))

    def _raw(self, name: str, at: At, slot: int) -> Range:
        return self.buffers[f"raw {name} {slot}"].part(0, at.keys * (self.op.dk if name == "K" else self.op.dv) * F16)

    def _mask(self, at: At, turn: int) -> Range:
        masks = self.buffers["masks"]
        return masks.part(turn % MASK_SLOTS * masks.size // MASK_SLOTS, at.tokens * round_up(at.keys * F16, VECTOR))

    def _raw_q(self, at: At) -> Range:
        return self.buffers["raw Q"].part(0, self.op.group * at.tokens * self.op.dk * F32)

    def fetch_queries(self, at: At) -> int | None:
        if "raw Q" not in self.buffers:
            return None
        part = self._raw_q(at)
        return self.caller.fetch("fetch Q", part.stop - part.start, self.op.group * at.tokens, [part], at)

    def fetch_keys(self, at: At, slot: int) -> list[int]:
        parts = {name: self._raw(name, at, slot) for name in "KV"}
        return [self.caller.fetch(f"fetch {name}", p.stop - p.start, at.keys, [p], at) for name, p in parts.items()]

    def fetch_mask(self, at: At, turn: int) -> int:
        return self.caller.fetch("fetch mask", at.tokens * at.keys * F16, at.tokens, [self._mask(at, turn)], at)

    def tile_queries(self, at: At, fetched: int | None) -> None:
        """Raw Q lies in the O buffers, so they are cleared only once it is converted."""
        caller, op, rows = self.caller, self.op, self.op.group * at.tokens
        vectors, tiles = ceil_div(rows, self.threads) * op.dk / SIDE, self._tiles("Q tiles", rows, op.dk)
        caller.wait(fetched)
        caller.fork(self.threads)
        if fetched is None:
            work = {"load_vector": vectors, "convert_vector": vectors}
            caller.compute("tile Q", work, dram=rows * op.dk * F32, writes=[tiles], at=at)
        else:
            caller.compute("tile Q", {"convert_vector": vectors}, reads=[self._raw_q(at)], writes=[tiles], at=at)
        caller.compute(
            "clear", writes=[self._o(at), *(self.buffers[b].whole() for b in ("statistics", "slopes"))], at=at
        )

    def tile(self, name: str, at: At, slot: int, into: str) -> None:
        """K is transposed on its way into tiles. V only has its rows paired."""
        size, figure = (self.op.dk, "transpose_vector") if name == "K" else (self.op.dv, "convert_vector")
        work, tiles = {figure: ceil_div(at.keys, self.threads) * size * F16 / VECTOR}, self._tiles(into, at.keys, size)
        self.caller.fork(self.threads)
        self.caller.compute(f"tile {name}", work, reads=[self._raw(name, at, slot)], writes=[tiles], at=at)

    def _multiply(self, kind: str, at: At, columns: int, depth: int, reads: list[Range], result: Range) -> int:
        tiles = self._rows(at) // SIDE * ceil_div(columns, SIDE) * ceil_div(depth, SIDE)
        reads = [*reads, self.scales]
        return self.caller.multiply(kind, tiles, pipelined=self.plan.pipelined, reads=reads, writes=[result], at=at)

    def scores(self, at: At) -> int:
        rows, dk = self._rows(at), self.op.dk
        reads = [self._tiles("Q tiles", rows, dk), self._tiles("K tiles", at.keys, dk)]
        return self._multiply("scores", at, at.keys, dk, reads, self._tiles("scores", rows, at.keys))

    def softmax(self, at: At, turn: int) -> None:
        rows = self.op.group * at.tokens
        groups = ceil_div(rows, SOFTMAX_ROWS)
        own = min(ceil_div(groups, self.threads) * SOFTMAX_ROWS, rows)
        work = {"softmax_row": own, "softmax_vector": own * ceil_div(at.keys * F16, VECTOR)}
        statistics, slopes, scratch = (self.buffers[name].whole() for name in ("statistics", "slopes", "row buffers"))
        reads = [self._tiles("scores", rows, at.keys), statistics, slopes, *[self._mask(at, turn)] * self.op.mask]
        writes = [scratch, self._tiles("probabilities", rows, at.keys), self._diagonal(at), statistics]
        self.caller.fork(min(self.threads, groups))
        self.caller.compute("softmax", work, reads=reads, writes=writes, at=at)

    def update(self, at: At, slot: int) -> int:
        """O = diagonal x O + P x V. The diagonal is one more tile along the depth."""
        p, v = (
            self._tiles("probabilities", self._rows(at), at.keys),
            self._tiles(f"V tiles {slot}", at.keys, self.op.dv),
        )
        step = self._multiply(
            "update", at, self.op.dv, at.keys + SIDE, [self._diagonal(at), self._o(at), p, v], self._o(at, 1)
        )
        self.updates += 1
        return step

    def finish(self, at: At) -> None:
        caller, dv, rows = self.caller, self.op.dv, self.op.group * at.tokens
        caller.compute("invert sums", reads=[self.buffers["statistics"].whole()], writes=[self._diagonal(at)], at=at)
        caller.wait(self._multiply("divide", at, dv, SIDE, [self._diagonal(at), self._o(at)], self._o(at, 1)))
        caller.fork(self.threads)
        work = {"store_vector": ceil_div(rows, self.threads) * dv / SIDE}
        caller.compute("store", work, dram=rows * dv * F32, reads=[self._o(at, 1)], at=at)


def attending(op: FlashAttn, device: Device, o: Overrides, pipelined: bool | None = None) -> Attending:
    """As the solver assumes it, or once it is known whether the kernel is `pipelined`."""
    threads = 1 if pipelined is False else device.size("threads")
    pipelined = solvers.expects_pipeline(op.kv, threads) if pipelined is None else pipelined
    return Attending(op, threads, pipelined, bool(o.new_layout), o.compact_diagonal)


def solve(op: FlashAttn, device: Device, o: Overrides) -> Block | None:
    """The solver's block, with the sides that the user has set."""
    block = solvers.solve_block(attending(op, device, o), device.size("vtcm_size"))
    if not (o.block_tokens or o.block_keys):
        return block
    block = block or Block(ceil_div(SIDE, op.group), solvers.KEY_STEP)
    return Block(o.block_tokens or block.tokens, o.block_keys or block.keys)


def layout(a: Attending, block: Block, q_by_dma: bool) -> Layout:
    """Raw Q borrows the two O buffers, if it fits in them."""
    buffers = layouts.stack(layouts.hmx_attention(a, *block))
    first, raw_q = buffers[1], a.op.group * block.tokens * a.op.dk * F32
    return (*buffers, Buffer("raw Q", VTCM, first.offset, raw_q)) if q_by_dma and raw_q <= 2 * first.size else buffers
