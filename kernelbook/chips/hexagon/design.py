"""Which kernel runs an op: the matrix unit (HMX) if it can, then the vector unit (HVX), and last the CPU.

In other builds the kernels stay those of the pull request. Only the choice among them follows the build.

Joined matmuls are `not-fused`, and run one after another, if they do not fit together or the last two differ in rows.
"""

from dataclasses import replace

from kernelbook.chips.hexagon import others
from kernelbook.chips.hexagon.hardware import HARDWARE, QUANTISED
from kernelbook.chips.hexagon.hmx_attention import HmxPipe, HmxSeq
from kernelbook.chips.hexagon.hmx_product import HmxTiled
from kernelbook.chips.hexagon.hvx_attention import HvxAttention
from kernelbook.chips.hexagon.hvx_product import HvxFlat, HvxProduct, HvxTiled
from kernelbook.chips.hexagon.npu import FEW_TOKENS, joins
from kernelbook.design.dispatch import Chain, Formula, Link
from kernelbook.design.graph import Habits, Node, is_the_weight_of_a_norm
from kernelbook.design.plan import Cost
from kernelbook.design.preparing import Request
from kernelbook.device.builds import AFTER_THE_PULL_REQUEST, MOVED, REWORKED, WIDENED
from kernelbook.shapes import AnyOp, MulMat

_PRODUCTS: list[Link] = [HmxTiled, HvxTiled, HvxFlat, Formula(others.NOT_FUSED, others.not_fused)]
_ATTENTION: list[Link] = [HmxPipe, HmxSeq, HvxAttention]
_THE_REST = [Formula("hvx", others.streamed), Formula("cpu", others.on_cpu)]


def _takes_in(first: Node, second: Node) -> bool:
    is_a_bare_product = isinstance(first.op, MulMat) and not first.takes_in
    return (is_a_bare_product and second.names == ("add",)) or is_the_weight_of_a_norm(first, second)


DESIGN = Chain(
    "hexagon-vtcm", [*_PRODUCTS, *_ATTENTION, *_THE_REST], HARDWARE, Habits(joins, _takes_in, host_work=True)
)

# The early builds' three rules come from ggml's source of 21 June 2026. Qualcomm's runs of late June agree.
_EARLY_MOST_ROWS = 16384
_EARLY_K = 256


def _is_too_tall(op: AnyOp) -> bool:
    return isinstance(op, MulMat) and op.weight_type in QUANTISED and max(op.parts or [op.rows]) > _EARLY_MOST_ROWS


def _tall_on_cpu(request: Request) -> Cost | None:
    reason = f"in this build, a quantised weight may have at most {_EARLY_MOST_ROWS:,} rows on the NPU"
    return others.on_cpu(request)._replace(reason=reason) if _is_too_tall(request.op) else None


class SinksOnHvx(HvxAttention):
    name = HvxAttention.name

    def refusal(self) -> str | None:
        return super().refusal() if self.op.sinks else "only attention with sinks comes to it before HMX"

    def why(self) -> str:
        return "in this build, HMX takes no attention with sinks"


class UnevenOnHvx(HvxProduct):
    name = HvxFlat.name
    TILED = False

    def refusal(self) -> str | None:
        is_uneven = self.op.weight_type in QUANTISED and self.op.tokens > FEW_TOKENS and self.op.k % _EARLY_K
        return super().refusal() if is_uneven else "only an uneven k comes to it before HMX"

    def solve(self) -> str | None:
        self.depth = self.depth or 2  # the activations leave room for no more
        return super().solve()

    def why(self) -> str:
        return f"in this build, HMX takes a quantised weight only if {_EARLY_K} divides its k"


def _with_first(*links: Link, habits: Habits = DESIGN.habits) -> Chain:
    return replace(DESIGN, links=[*links, *DESIGN.links], habits=habits)


_SCAN = Formula("hvx", others.scan_with_handover)
_CHUNKS = Formula("hmx-chunks", others.scan_in_chunks)
_EARLY_HABITS = DESIGN.habits._replace(joins=lambda op: joins(op) and not _is_too_tall(op))
_FROM_BUILD = {
    0: _with_first(Formula("cpu", _tall_on_cpu), SinksOnHvx, UnevenOnHvx, _SCAN, habits=_EARLY_HABITS),
    REWORKED: DESIGN,
    AFTER_THE_PULL_REQUEST: _with_first(_SCAN),
    WIDENED: _with_first(Formula(MOVED, others.moved_to_npu), _CHUNKS, _SCAN),
}


def in_build(build: int | None) -> Chain:
    """A device that names no build stands for the pull request's."""
    return _FROM_BUILD[max(first for first in _FROM_BUILD if first <= (build or REWORKED))]
