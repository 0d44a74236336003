"""The study of the batched GEMV, as notebook 04 uses it."""

from kernelbook.descriptors.legality import violations
from kernelbook.descriptors.pattern import Pattern, equivalent
from kernelbook.studies.aie.host import compile_times
from kernelbook.studies.aie.published import build_costs, build_law, builds, comparison, gemv, scores
from kernelbook.studies.aie.walkthrough import SHAPES, SOURCES, check, coverage, splits
from kernelbook.studies.case import figures

__all__ = [
    "SHAPES", "SOURCES", "Pattern", "build_costs", "build_law", "builds", "check", "comparison", "compile_times",
    "coverage", "equivalent", "figures", "gemv", "scores", "splits", "violations",
]  # fmt: skip
