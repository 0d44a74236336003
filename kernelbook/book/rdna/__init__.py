"""The study of the tall-skinny GEMM, as notebook 03 uses it."""

from kernelbook.book.case import what_if
from kernelbook.book.rdna.case import TALL, Case
from kernelbook.book.rdna.measured import comparison, scores, timings
from kernelbook.book.rdna.walkthrough import SOURCES, check, figures, lane_states, launches, op_times, savings, widening

__all__ = [
    "SOURCES", "TALL", "Case", "check", "comparison", "figures", "lane_states", "launches", "op_times", "savings",
    "scores", "timings", "what_if", "widening",
]  # fmt: skip
