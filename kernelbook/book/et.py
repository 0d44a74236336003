"""The ET-SoC-1 study, as notebook 01 uses it."""

from kernelbook.studies.case import figures, peaks, rates, what_if
from kernelbook.studies.et.case import Case
from kernelbook.studies.et.host import machine, timings
from kernelbook.studies.et.rates import causes, comparison, gain, rate, scores, sisters
from kernelbook.studies.et.thresholds import kernel_times, rule, thresholds
from kernelbook.studies.et.walkthrough import SOURCES, check, products, splits

__all__ = [
    "SOURCES", "Case", "causes", "check", "comparison", "figures", "gain", "kernel_times", "machine", "peaks",
    "products", "rate", "rates", "rule", "scores", "sisters", "splits", "thresholds", "timings", "what_if",
]  # fmt: skip
