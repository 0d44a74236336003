"""Plans of the two vector kernels. Output number i is row i % rows of token i // rows."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from kernelbook.cost.checker import Finding
from kernelbook.cost.device import Device
from kernelbook.cost.steps import Pipeline, Step
from kernelbook.designs.base import Buffer, Plan
from kernelbook.designs.et import gemv_steps
from kernelbook.designs.et.hardware import HARTS_PER_MINION, LANES, LINE, TILE_BYTES
from kernelbook.designs.et.overrides import Overrides
from kernelbook.shapes import F32, MulMat, ceil_div

MOST_STAGED = 512 << 10


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class GemvPlan(Plan):
    op: MulMat
    workers: int  # harts that take work
    chunk: int  # neighbouring outputs that one takes in a round
    stage: bool
    options: Overrides

    @property
    def outputs(self) -> int:
        return self.op.rows * self.op.tokens

    @property
    def rounds(self) -> int:
        return ceil_div(self.outputs, self.workers * self.chunk)

    def outputs_in(self, round: int) -> range:
        size = self.workers * self.chunk
        return range(round * size, min((round + 1) * size, self.outputs))

    def occupancy(self) -> np.ndarray:
        """(shires, harts of a shire): the outputs that each hart computes."""
        counts = np.bincount(np.arange(self.outputs) // self.chunk % self.workers, minlength=self.workers)
        harts = np.zeros(self.device.size("shires") * self.device.size("minions_per_shire") * HARTS_PER_MINION, int)
        harts[:: len(harts) // self.workers] = counts
        return harts.reshape(self.device.size("shires"), -1)

    def sizes(self) -> dict[str, Any]:
        return {"stage": self.stage} if self.kernel == "striped" else {}

    def switches(self) -> tuple[str, ...]:
        if self.kernel == "chunked":
            return ()
        return ("prefetch", "wait_staged", "atomic_store") if self.stage else ("prefetch", "atomic_store")

    def add_steps(self, pipeline: Pipeline) -> None:
        pipeline.background = {"dram_bandwidth": self.op.bytes - self.op.weight_bytes, "peak_rate": self.op.flops}
        (gemv_steps.chunked if self.kernel == "chunked" else gemv_steps.striped)(self, pipeline)

    def check(self) -> list[Finding]:
        """The checker follows one hart, so the fault that takes two is found here."""
        if self.kernel == "chunked" or self.options.atomic_store or min(self.outputs, self.workers) == 1:
            return super().check()
        message = f"up to {LINE} harts store into one line of the result, and each writes the whole line back"
        return [*super().check(), Finding("shared-line", message)]

    def execute(self, steps: Iterable[Step], *arrays: Any) -> Any:
        from kernelbook.designs.et import gemv_kernel  # needs JAX, which planning does not

        return gemv_kernel.execute(self, steps, *arrays)


def plan(op: MulMat, device: Device, variant: str, kernel: str, reason: str, o: Overrides) -> GemvPlan:
    minions, striped = device.size("shires") * device.size("minions_per_shire"), kernel == "striped"
    stage = striped and (op.activation_bytes <= MOST_STAGED if o.stage is None else o.stage)
    sums = 4 * LANES if striped else 1  # four vectors, or one number
    buffers = [Buffer("sums", "registers", 0, sums * F32)]
    if stage:
        buffers.append(Buffer("activation", "the shire's scratchpad", 0, op.activation_bytes))
    return GemvPlan(
        op=op,
        device=device,
        variant=variant,
        kernel=kernel,
        reason=reason,
        buffers=tuple(buffers),
        capacities=(("the shire's scratchpad", device.size("l2_scratchpad")), ("registers", TILE_BYTES)),
        workers=minions * HARTS_PER_MINION if striped else minions,
        chunk=1 if striped else LINE,
        stage=stage,
        options=o,
    )
