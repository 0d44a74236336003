"""The study of Hexagon's dual-row dot, as notebook 05 uses it."""

from kernelbook.studies.case import figures, peaks
from kernelbook.studies.hexagon.gains import op_times
from kernelbook.studies.hexagon.rates import causes
from kernelbook.studies.rx2.case import Case
from kernelbook.studies.rx2.gains import attention_gains, check, lengths
from kernelbook.studies.rx2.host import timings
from kernelbook.studies.rx2.lanes import SOURCES, counts, errors, lane_states, special_sums
from kernelbook.studies.rx2.published import comparison

__all__ = [
    "SOURCES", "Case", "attention_gains", "causes", "check", "comparison", "counts", "errors", "figures",
    "lane_states", "lengths", "op_times", "peaks", "special_sums", "timings",
]  # fmt: skip
