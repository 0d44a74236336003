"""The study of Hexagon's layouts and pipelines, as notebook 02 uses it."""

from kernelbook.book.case import figures, peaks, rates
from kernelbook.book.hexagon.case import Case
from kernelbook.book.hexagon.chunk_search import chunk_map, search
from kernelbook.book.hexagon.faults import faults
from kernelbook.book.hexagon.gains import ablation, op_times, survey
from kernelbook.book.hexagon.host import timings
from kernelbook.book.hexagon.walkthrough import SOURCES, check, devices, kernels, sizes
from kernelbook.book.hexagon.whole_model import causes, comparison, contexts, scores, slowdowns, speculation

__all__ = [
    "SOURCES", "Case", "ablation", "causes", "check", "chunk_map", "comparison", "contexts", "devices", "faults",
    "figures", "kernels", "op_times", "peaks", "rates", "scores", "search", "sizes", "slowdowns", "speculation",
    "survey", "timings",
]  # fmt: skip
