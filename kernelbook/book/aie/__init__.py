"""The study of the batched GEMV, as notebook 04 uses it."""

from kernelbook.book.aie.host import compile_times
from kernelbook.book.aie.published import build_costs, build_law, builds, comparison, gemv, scores
from kernelbook.book.aie.walkthrough import SHAPES, SOURCES, check, coverage, splits
from kernelbook.book.case import figures
from kernelbook.descriptors.legality import violations
from kernelbook.descriptors.pattern import Pattern, equivalent

__all__ = [
    "SHAPES", "SOURCES", "Pattern", "build_costs", "build_law", "builds", "check", "comparison", "compile_times",
    "coverage", "equivalent", "figures", "gemv", "scores", "splits", "violations",
]  # fmt: skip
