"""The ops around the big three."""

from kernelbook.design import ceil_div
from kernelbook.formulas.stock.kernel import Costs, StockKernel, added, launches
from kernelbook.shapes import HostWork, Recurrence, SmallOp

_FUSED_DELTA_NET = 8350
_CHUNK = 64  # tokens


class Small(StockKernel):
    LABEL = "small"

    op: SmallOp

    def costs(self) -> Costs:
        return self.streamed(self.op.bytes)


class Scan(StockKernel):
    """A state space, or a delta net. That was at first a graph of small ops, with some for each chunk of tokens."""

    LABEL = "scan"

    op: Recurrence

    def costs(self) -> Costs:
        op = self.op
        costs: Costs = {"small_op_bandwidth": op.bytes, "recurrence_rate": op.flops}
        if not op.corrects or self.rules.build >= _FUSED_DELTA_NET:
            return costs
        ops = 15 if op.tokens == 1 else 25 + 10 * ceil_div(op.tokens, _CHUNK)
        return added(costs, launches(ops), {"small_op_bandwidth": 6 * op.bytes})


class Gaps(StockKernel):
    """What the ops of a pass leave between them. A captured graph and fused ops leave less, as new builds show."""

    LABEL = "gaps"

    op: HostWork

    def costs(self) -> Costs:
        return {"enqueue": self.op.ops}
