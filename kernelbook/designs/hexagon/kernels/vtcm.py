"""The device's local memory."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from kernelbook.designs.base import Range

_UNWRITTEN = 0xFF  # NaN as f16 and as f32


class Vtcm:
    """Every buffer is a view of one array, so two that overlap really overwrite each other."""

    def __init__(self, size: int) -> None:
        self.bytes = np.full(size, _UNWRITTEN, np.uint8)

    def view(self, part: Range, dtype: Any = np.uint8) -> np.ndarray:
        """A range that runs off the end reads as NaN, and keeps nothing."""
        if part.stop > len(self.bytes):
            return np.full(part.stop - part.start, _UNWRITTEN, np.uint8).view(dtype)
        return self.bytes[part.start : part.stop].view(dtype)

    def read(self, part: Range, dtype: Any = np.uint8) -> np.ndarray:
        """A copy, because JAX may still be reading it when a later step writes."""
        return self.view(part, dtype).copy()

    def write(self, part: Range, values: Any) -> None:
        raw = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        self.view(part)[: len(raw)] = raw

    def read_each(self, parts: Iterable[Range], dtype: Any = np.uint8) -> np.ndarray:
        return np.stack([self.view(part, dtype) for part in parts])

    def write_each(self, parts: Iterable[Range], values: Any) -> None:
        """One row of `values` for each thread that has work."""
        for part, row in zip(parts, np.asarray(values), strict=False):
            self.write(part, row)
