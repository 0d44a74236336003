"""The kernels that the tall-skinny one is compared with: ggml's vector kernel, and the library."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

from kernelbook.cost.steps import Pipeline, Step
from kernelbook.designs.base import Plan
from kernelbook.designs.rdna.hardware import LANES, WAVES, first_touch, missing
from kernelbook.designs.rdna.overrides import Overrides
from kernelbook.shapes import F32, MulMat, ceil_div

MMVF_STEP = 2 * WAVES * LANES  # values of k in a turn: two for each thread
_MEASURED_K, _MEASURED_ROWS, _GENEROUS_ROWS = 2048, 32, 128


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class RdnaPlan(Plan):
    SWITCHES: ClassVar[tuple[str, ...]] = ("hot_weights", "hot_activations")

    op: MulMat
    options: Overrides

    def missed(self, weights: bool) -> float:
        hot = self.options.hot_weights if weights else self.options.hot_activations
        return missing(self.device, hot, self.op.bytes)


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Mmvf(RdnaPlan):
    """A block for each row of the weight, or, with the operands swapped, for each token."""

    ROUGH = "a plain model of one block"

    swapped: bool = False

    def add_steps(self, pipeline: Pipeline) -> None:
        op, device = self.op, self.device
        blocks, columns = (op.tokens, op.rows) if self.swapped else (op.rows, op.tokens)
        room = device.size("processors") * device.size("simds") * device.size("waves_per_simd") // WAVES
        busy = [min(room, blocks - first) for first in range(0, blocks, room)]
        for round in pipeline.rounds(busy):
            waves = ceil_div(busy[round], device.size("processors")) * WAVES / device.size("simds")
            for turn in pipeline.rounds([0] * ceil_div(op.k, MMVF_STEP)):
                size = min(MMVF_STEP, op.k) * F32
                wait, traffic = first_touch(busy[round] * size, self.missed(weights=not self.swapped))
                traffic = {**traffic, "l1_bandwidth": busy[round] * size * (1 + columns)}
                loaded = pipeline.add(
                    "load weights", "loads", wait, traffic=traffic, after=[pipeline.last_on.get("SIMDs")]
                )
                pipeline.add("multiply", "SIMDs", {"instruction": waves * 2 * columns}, after=[loaded], at=(turn,))
            # Two butterflies of five stages, with LDS between them.
            pipeline.add("reduce", "SIMDs", {"instruction": waves * columns * 20, "barrier": 2 * columns})

    def execute(self, steps: Iterable[Step], *arrays: Any) -> Any:
        from kernelbook.designs.rdna import kernels  # needs JAX, which planning does not

        return kernels.mmvf(*arrays)


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Library(RdnaPlan):
    """hipBLASLt is a black box: a fixed cost and a rate, both fitted on one shape of weight.

    For another shape, `generous` assumes the best of it: that the fixed cost shrinks with k, and that its tile has
    room for 128 rows at the price of 32.
    """

    ROUGH = "a fixed cost and a rate that stand for a library whose kernels are unknown"
    SWITCHES = (*RdnaPlan.SWITCHES, "generous")

    def add_steps(self, pipeline: Pipeline) -> None:
        op, setup, rows = self.op, 1.0, float(max(self.op.rows, _MEASURED_ROWS))
        if self.options.generous:
            setup, rows = (
                min(op.k / _MEASURED_K, 1),
                max(min(op.rows, _MEASURED_ROWS), op.rows * _MEASURED_ROWS / _GENEROUS_ROWS),
            )
        missed = op.weight_bytes * self.missed(weights=True) + op.activation_bytes * self.missed(weights=False)
        traffic = {**first_touch(op.bytes, missed / op.bytes)[1], "peak_rate": op.flops}
        pipeline.add("set up", "library", {"library_setup": setup})
        pipeline.add("multiply", "library", {"library_rate": op.flops * rows / op.rows}, traffic=traffic)

    def execute(self, steps: Iterable[Step], *arrays: Any) -> Any:
        import kernelbook as kb

        return kb.mul_mat(*arrays, implementation="xla")
