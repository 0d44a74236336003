"""What the backend gave to the NPU before the pull request, and what it has given to it since.

The kernels stay those of the pull request. Only the choice among them follows the build.
"""

from dataclasses import replace
from typing import Any

from kernelbook.chips.hexagon.design import DESIGN
from kernelbook.chips.hexagon.hardware import QUANTISED, SIDE
from kernelbook.chips.hexagon.hvx_attention import HvxAttention
from kernelbook.chips.hexagon.hvx_product import HvxFlat, HvxProduct
from kernelbook.chips.hexagon.npu import HexagonKernel
from kernelbook.chips.hexagon.others import Minor, OnCpu
from kernelbook.chips.hexagon.support import FEW_TOKENS, MOST_ROWS, joins, unsupported
from kernelbook.design import Block, FlashAttn, Kernel, MulMat, MulMatId, Operand, ceil_div, round_up
from kernelbook.design.dispatch import Backend, Habits
from kernelbook.device.device import Device
from kernelbook.device.hexagon import AFTER_THE_PULL_REQUEST, MOVED, REWORKED, WIDENED
from kernelbook.display import Section
from kernelbook.errors import InputError
from kernelbook.shapes import BIG_OPS, Op, Recurrence, is_quantised, row_bytes
from kernelbook.sim.checker import Finding

_EARLY_MOST_ROWS = 16384
_LATER_TYPES = ("q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "q5_0", "q5_1", "bf16", "f16", "f32")
_BLOCK = 256  # a length that every type's blocks divide


def _is_too_tall(op: Op) -> bool:
    return isinstance(op, MulMat) and op.weight_type in QUANTISED and max(op.parts or [op.rows]) > _EARLY_MOST_ROWS


class TallOnCpu(OnCpu):
    name = "cpu"

    @classmethod
    def applies(cls, op: Op) -> bool:
        return _is_too_tall(op)

    def why(self) -> str:
        return f"in this build, a quantised weight may have at most {_EARLY_MOST_ROWS:,} rows on the NPU"


class SinksOnHvx(HvxAttention):
    name = HvxAttention.name

    @classmethod
    def applies(cls, op: Op) -> bool:
        return isinstance(op, FlashAttn) and op.sinks

    def why(self) -> str:
        return "in this build, HMX takes no attention with sinks"


class UnevenOnHvx(HvxProduct):
    name = HvxFlat.name
    TILED = False

    @classmethod
    def applies(cls, op: Op) -> bool:
        if not isinstance(op, MulMat | MulMatId):
            return False
        return op.weight_type in QUANTISED and op.tokens > FEW_TOKENS and op.k % _BLOCK != 0

    def solve(self) -> str | None:
        self.depth = self.depth or 2  # the activations leave room for no more
        return super().solve()

    def why(self) -> str:
        return f"in this build, HMX takes a quantised weight only if {_BLOCK} divides its k"


def _nearest_type(op: MulMat | MulMatId) -> str:
    if op.weight_type in QUANTISED:
        return op.weight_type
    if isinstance(op, MulMat) and not is_quantised(op.weight_type):
        return "f16"
    size = row_bytes(op.weight_type, _BLOCK)
    return min(("q4_0", "q8_0"), key=lambda one: abs(row_bytes(one, _BLOCK) - size))


def _like_product(op: MulMat | MulMatId) -> tuple[MulMat | MulMatId, int]:
    """With a few tokens the weight's bytes decide the time, so its rows are scaled to keep them."""
    weight_type = _nearest_type(op)
    rows = op.rows
    if op.tokens <= FEW_TOKENS:
        rows = ceil_div(rows * row_bytes(op.weight_type, _BLOCK), row_bytes(weight_type, _BLOCK))
    calls = ceil_div(rows, MOST_ROWS)
    return replace(op, weight_type=weight_type, rows=round_up(ceil_div(rows, calls), SIDE)), calls


def _like(op: MulMat | MulMatId | FlashAttn) -> tuple[Op, int]:
    """An op that the pull request's kernels take, and how many calls of it stand for this one."""
    if isinstance(op, FlashAttn):
        return replace(op, key_type="f16", value_type="f16", sequences=1), op.sequences
    return _like_product(op)


class MovedToNpu(HexagonKernel):
    """An op that upstream has since moved to the NPU, costed as the nearest that the pull request's kernels take."""

    name = MOVED
    ROUGH = "the time of the pull request's kernels on a like op"

    op: MulMat | MulMatId | FlashAttn
    like: Kernel
    calls: int

    @classmethod
    def applies(cls, op: Op) -> bool:
        if not isinstance(op, BIG_OPS):
            return False
        if isinstance(op, FlashAttn):
            is_new = op.sequences > 1 or bool(unsupported(op))
            return is_new and {op.key_type, op.value_type} <= {"f16", "q8_0"}
        is_known = op.weight_type in (*QUANTISED, *_LATER_TYPES) and not getattr(op, "parts", ())
        return is_known and bool(unsupported(op)) and not unsupported(_like_product(op)[0])

    @classmethod
    def unsupported(cls, op: Op, is_named: bool) -> None:
        return None

    def solve(self) -> None:
        like, self.calls = _like(self.op)
        self.like = self.request.plan(like)

    def why(self) -> str:
        return "in this build, the NPU takes it"

    def body(self, block: Block, *operands: Operand) -> None:
        if not block.pipeline.is_timed:
            raise InputError(f"there is no device kernel to run: this build's is only costed, as {self.like.op}")
        block.launched_with({})
        for _ in range(self.calls):
            block.pipeline.append(self.like.pipeline(block.pipeline.whole))

    def check(self) -> list[Finding]:
        return self.like.check()

    def checked_as(self) -> Op:
        return self.like.checked_as()

    def choices(self) -> dict[str, Any]:
        return self.like.choices()

    def identity(self) -> tuple[Any, ...]:
        return *super().identity(), self.like

    def remarks(self) -> list[Section]:
        return [("Costed as", f"{self.calls} x {self.like.op} on {self.like.kernel}")]


class ScanWithHandover(Minor):
    """In Qualcomm's runs a recurrent layer costs a time that does not grow with the model, and differs by system.

    That it goes to the CPU and back is a hypothesis.
    """

    name = Minor.name

    op: Recurrence

    def body(self, block: Block) -> None:
        super().body(block)
        block.launched_with({"launch": 1, "round_trip": 1})


def _before(kernels: list[type[Kernel]], habits: Habits = DESIGN.habits) -> Backend:
    """These kernels are tried before the pull request's."""
    return Backend(DESIGN.name, [*kernels, *DESIGN.kernels], DESIGN.hardware, habits)


def _joined_early(op: MulMat) -> bool:
    return joins(op) and not _is_too_tall(op)


_FROM_BUILD = {
    0: _before([TallOnCpu, SinksOnHvx, UnevenOnHvx, ScanWithHandover], DESIGN.habits._replace(joins=_joined_early)),
    REWORKED: DESIGN,
    AFTER_THE_PULL_REQUEST: _before([ScanWithHandover]),
    WIDENED: _before([MovedToNpu, ScanWithHandover]),
}


def in_the_build_of(device: Device) -> Backend:
    """A device that names no build stands for the pull request's."""
    build = device.build or REWORKED
    return _FROM_BUILD[max(first for first in _FROM_BUILD if first <= build)]
