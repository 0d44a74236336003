"""What the notebooks import: computed prose, tables, source listings, figures, and a package for each pull request."""

from kernelbook.book import aie, et, hexagon, plots, rdna, runs, rx2
from kernelbook.book.explorer import explore
from kernelbook.book.page import literal, record, say, source, table
from kernelbook.book.published import measurements
from kernelbook.book.upstream import cite
from kernelbook.text import duration

__all__ = [
    "aie", "cite", "duration", "et", "explore", "hexagon", "literal", "measurements", "plots", "rdna", "record",
    "runs", "rx2", "say", "source", "table",
]  # fmt: skip
