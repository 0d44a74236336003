"""The ET-SoC-1 study, as notebook 01 uses it."""

from kernelbook.book.case import figures, peaks, rates, what_if
from kernelbook.book.et.case import Case
from kernelbook.book.et.crossovers import kernel_times, rule, thresholds
from kernelbook.book.et.host import machine, timings
from kernelbook.book.et.walkthrough import SOURCES, check, products, splits
from kernelbook.book.et.whole_model import causes, comparison, gain, rate, scores, sisters

__all__ = [
    "SOURCES", "Case", "causes", "check", "comparison", "figures", "gain", "kernel_times", "machine", "peaks",
    "products", "rate", "rates", "rule", "scores", "sisters", "splits", "thresholds", "timings", "what_if",
]  # fmt: skip
