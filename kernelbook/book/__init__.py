"""What any notebook imports: prose, tables and listings, published and measured times, and plots."""

from kernelbook.book import plots
from kernelbook.book.explorer import explore
from kernelbook.book.failures import stop_at_errors
from kernelbook.book.inputs import parameters, require_counts, weight
from kernelbook.book.measured import benchmark
from kernelbook.book.page import literal, record, say, source, table
from kernelbook.book.published import measurements, sample, study
from kernelbook.book.upstream import cite
from kernelbook.text import duration

__all__ = [
    "benchmark", "cite", "duration", "explore", "literal", "measurements", "parameters", "plots", "record",
    "require_counts", "sample", "say", "source", "study", "table", "weight",
]  # fmt: skip

stop_at_errors()
