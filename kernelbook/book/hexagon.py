"""The study of Hexagon's layouts and pipelines, as notebook 02 uses it."""

from kernelbook.studies.case import figures, peaks, rates
from kernelbook.studies.hexagon.case import Case
from kernelbook.studies.hexagon.gains import ablation, op_times, survey
from kernelbook.studies.hexagon.host import timings
from kernelbook.studies.hexagon.rates import causes, comparison, contexts, scores, slowdowns, speculation
from kernelbook.studies.hexagon.search import chunk_map, search
from kernelbook.studies.hexagon.walkthrough import SOURCES, check, devices, kernels, sizes

__all__ = [
    "SOURCES", "Case", "ablation", "causes", "check", "chunk_map", "comparison", "contexts", "devices", "figures",
    "kernels", "op_times", "peaks", "rates", "scores", "search", "sizes", "slowdowns", "speculation", "survey",
    "timings",
]  # fmt: skip
