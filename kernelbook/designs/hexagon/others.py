"""The ops around the big three, which are costed and not run, and the CPU's share."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from kernelbook.cost.steps import Pipeline, Step
from kernelbook.designs.hexagon.hardware import SIDE, VECTOR
from kernelbook.designs.hexagon.program import Caller, HexagonPlan
from kernelbook.shapes import FlashAttn, HostWork, MulMatId, Recurrence, SmallOp, ceil_div


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class OnCpu(HexagonPlan):
    ROUGH = "a roofline at the CPU's rates"

    def add_steps(self, pipeline: Pipeline) -> None:
        pipeline.overhead = {"round_trip": 1}
        traffic = dict.fromkeys(["cpu_bandwidth", "dram_bandwidth"], self.op.bytes)
        pipeline.add("op", "CPU", traffic=traffic | {"cpu_rate": self.op.flops})

    def execute(self, steps: Iterable[Step], *arrays: Any) -> Any:
        import kernelbook as kb

        if isinstance(self.op, FlashAttn):
            options = dict(zip(["sinks", "scale", "max_bias", "logit_softcap"], arrays[4:], strict=True))
            return kb.flash_attn_ext(*arrays[:4], **options)
        return (kb.mul_mat_id if isinstance(self.op, MulMatId) else kb.mul_mat)(*arrays)


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Minor(HexagonPlan):
    SWITCHES = ("workers_poll",)

    op: SmallOp | Recurrence | HostWork

    def add_steps(self, pipeline: Pipeline) -> None:
        op, caller = self.op, Caller(self, pipeline)
        if isinstance(op, HostWork):
            pipeline.overhead = {}
            unmapped = max(op.weights - self.device.size("mapped_size"), 0)
            pipeline.add("host", "CPU", {"enqueue": op.ops, "remap_bandwidth": unmapped})
            return
        tasks = op.heads if isinstance(op, Recurrence) else op.rows
        own = ceil_div(tasks, self.threads) / tasks  # the busiest thread's share
        work = {"stream_vector": own * op.bytes / VECTOR}
        if isinstance(op, Recurrence):
            work["recurrence_vector"] = own * op.tokens * op.heads * op.size**2 / SIDE
        else:
            work["gelu_vector" if op.gelu else "sigmoid_vector"] = own * op.gated / SIDE
        caller.fork(min(tasks, self.threads))
        caller.compute("op", work, dram=op.bytes)

    def execute(self, steps: Iterable[Step], *arrays: Any) -> Any:
        raise AssertionError("kb.run refuses these ops")
