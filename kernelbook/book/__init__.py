"""What the notebooks import: computed prose, tables, source listings, figures, and a module for each study."""

from kernelbook.book import aie, et, hexagon, plots, rdna, rx2
from kernelbook.book.page import literal, record, say, source, table
from kernelbook.display import duration

__all__ = ["aie", "duration", "et", "hexagon", "literal", "plots", "rdna", "record", "rx2", "say", "source", "table"]
