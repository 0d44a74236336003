"""The study of Hexagon's dual-row dot, as notebook 05 uses it."""

from kernelbook.book.case import figures, peaks
from kernelbook.book.hexagon.gains import op_times
from kernelbook.book.hexagon.whole_model import causes
from kernelbook.book.rx2.case import Case, comparison
from kernelbook.book.rx2.gains import attention_gains, check, lengths
from kernelbook.book.rx2.host import timings
from kernelbook.book.rx2.lanes import SOURCES, counts, errors, lane_states, special_sums

__all__ = [
    "SOURCES", "Case", "attention_gains", "causes", "check", "comparison", "counts", "errors", "figures",
    "lane_states", "lengths", "op_times", "peaks", "special_sums", "timings",
]  # fmt: skip
