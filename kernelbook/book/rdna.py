"""The study of the tall-skinny GEMM, as notebook 03 uses it."""

from kernelbook.studies.case import figures, what_if
from kernelbook.studies.rdna.case import TALL, Case
from kernelbook.studies.rdna.host import timings
from kernelbook.studies.rdna.published import comparison, scores
from kernelbook.studies.rdna.walkthrough import SOURCES, check, lane_states, launches, op_times, savings, widening

__all__ = [
    "SOURCES", "TALL", "Case", "check", "comparison", "figures", "lane_states", "launches", "op_times", "savings",
    "scores", "timings", "what_if", "widening",
]  # fmt: skip
