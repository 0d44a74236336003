"""Which blocks take part in a step, once `where` has left some of them out."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from kernelbook.shapes import ceil_div
from kernelbook.sim.buffers import Part
from kernelbook.sim.operands import Operand
from kernelbook.sim.steps import Access

_ADDED = ("mask", "sinks")  # a block that reads zeros for these still has all its work to do

Sources = dict[str, Any]  # by operand, the blocks that have real values of it: True for all, or a truth value for each


class Team(NamedTuple):
    """The blocks that take part in a step."""

    active: Any  # True for all, or a truth value for each
    sharing: float  # how many of them take turns on one worker
    presence: float  # the share of the step's delays that the wave waits out


class _Filled(NamedTuple):
    stop: int
    sources: Sources


class Activity:
    """A block that was left out of a factor of a product is left out of the product, and of what is made from it.

    So each part of a buffer remembers the operands that its values come from. Running sums come from none.
    """

    def __init__(self, count: int, is_last_wave: bool) -> None:
        self._count = count
        self._is_last_wave = is_last_wave
        self._picked = np.zeros(count, bool)  # the blocks that `where` has let into some step
        self._filled: dict[tuple[str, int], _Filled] = {}  # by buffer and first byte

    def team(self, reads: Sequence[Access], writes: Sequence[Access], workers: int) -> Team:
        """Call it once for each step, in order.

        A block that ends early makes room for one of the next wave. So a wave lasts as long as the mean of its blocks
        that have work, and only the last one as its longest.
        """
        active = self._active(reads, writes)
        if active is True:
            return Team(active, ceil_div(self._count, workers), 1)
        taking_part = np.resize(active, self._count)  # without the repeats that fill up a short wave
        self._picked |= taking_part
        count = int(taking_part.sum())
        if self._is_last_wave or not count:
            return Team(active, ceil_div(count, workers), min(count, 1))
        working = int(self._picked.sum())
        return Team(active, ceil_div(working, workers) * count / working, count / working)

    def _active(self, reads: Sequence[Access], writes: Sequence[Access]) -> Any:
        parts = [part for part in writes if isinstance(part, Part)]
        updated = {_key(part) for part in reads if isinstance(part, Part)} & {*map(_key, parts)}
        sources: Sources = {}
        for access in reads:
            if isinstance(access, Part) and _key(access) in updated:
                continue
            for name, active in self._sources(access).items():
                if name not in _ADDED or len(reads) == 1:
                    sources[name] = sources.get(name, False) | active
        for part in parts:
            self._filled[_key(part)] = _Filled(part.stop, {} if _key(part) in updated else sources)

        is_wanted: Any = False
        for access in writes:
            is_wanted = is_wanted | (access.active if isinstance(access, Operand) else True)
        for active in sources.values():
            is_wanted = is_wanted & active
        return is_wanted

    def _sources(self, access: Access) -> Sources:
        if isinstance(access, Operand):
            return {access.name: access.active}
        filled = self._filled.get(_key(access)) or self._filled.get((access.buffer.name, access.buffer.offset))
        return filled.sources if filled and access.stop <= filled.stop else {}


def _key(part: Part) -> tuple[str, int]:
    return part.buffer.name, part.start
