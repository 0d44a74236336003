"""What the notebooks import: computed prose, tables, source listings, figures, and a module for each study."""

from kernelbook.book import et, hexagon, plots
from kernelbook.book.page import literal, record, say, source, table
from kernelbook.display import duration

__all__ = ["duration", "et", "hexagon", "literal", "plots", "record", "say", "source", "table"]
