"""What a kernel's body is given to work with: the blocks that run at once, their buffers, and their loops."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from kernelbook.design.generic import Activity, Resources
from kernelbook.design.gpu.costs import GpuCosts
from kernelbook.design.ops.form import Softmax
from kernelbook.design.plain_costs import PlainCosts
from kernelbook.device.device import Device
from kernelbook.errors import InputError, require_count, unknown
from kernelbook.sim.buffers import Buffer, Part
from kernelbook.sim.steps import Pipeline, Work, require_work

# From the kinds of a loop's rounds, and how far its waits reach back at least, to the rounds to add steps for.
Rounds = Callable[[Sequence[Hashable], int], Iterator[int]]


def with_neighbours(kinds: Sequence[Hashable], before: int = 0, after: int = 0) -> list[Hashable]:
    """Kinds of rounds for `Block.rounds`, where a round also fetches for later ones, or finishes earlier ones.

    The first round is unlike the rest too, since it has nothing to wait for.
    """
    padded = [None] * before + [*kinds] + [None] * after
    return [(number == 0, *padded[number : number + before + after + 1]) for number in range(len(kinds))]


class Ring:
    """The copies of a buffer, which are filled in turn and released in the same order."""

    def __init__(self, slots: Sequence[Part]) -> None:
        self.slots = slots
        self._taken = 0
        self._releases: list[int] = []

    def next(self) -> Part:
        """The copy to fill next."""
        self._taken += 1
        return self.slots[(self._taken - 1) % len(self.slots)]

    def release(self, step: int) -> None:
        """`step` is the last to use the oldest copy that is in use."""
        self._releases.append(step)

    @property
    def released(self) -> int | None:
        """The step that released the copy that `next` gave last. Wait for it before you fill that copy."""
        use = self._taken - 1 - len(self.slots)
        return self._releases[use] if 0 <= use < len(self._releases) else None


class Block:
    """All the blocks of one wave. They take the same steps, each on its own part of the operands.

    `index` is a block's place in the grid, as an array with an item for each block, or a tuple of such arrays.
    `count` is how many blocks the wave has.
    """

    index: Any
    count: int
    activity: Activity

    def __init__(
        self,
        pipeline: Pipeline,
        device: Device,
        buffers: Sequence[Buffer],
        chip: Callable[[], Resources],
        softmax: Softmax | None,
        rounds: Rounds | None,
        on_a_gpu: GpuCosts | None,
    ) -> None:
        self.pipeline = pipeline
        self.device = device
        self.buffers = {buffer.name: buffer for buffer in buffers}
        self._chip = chip
        self._softmax = softmax
        self._rounds = rounds
        self._on_a_gpu = on_a_gpu
        self.has_threads = on_a_gpu is not None and on_a_gpu.has_threads
        self.uses_generic_engines = False
        # Each engine's name, and the waits for its next step, which a barrier takes up.
        self.waiting: list[tuple[str, list[int | None]]] = []
        self.arriving: dict[str, tuple[int, str]] = {}  # the latest prefetch into each buffer, and its engine
        self.traces: dict[Hashable, Any] = {}  # of the functions that `compute` was given

    @cached_property
    def chip(self) -> Resources:
        return self._chip()

    @cached_property
    def costs(self) -> PlainCosts | GpuCosts:
        self.uses_generic_engines = True
        return self._on_a_gpu or PlainCosts(self.chip, self.pipeline.is_timed)

    def start_wave(self, grid: int | tuple[int, ...], numbers: np.ndarray, count: int, is_last: bool) -> None:
        self.index = np.unravel_index(numbers, grid) if isinstance(grid, tuple) else numbers
        self.count = count
        self.activity = Activity(count, is_last)
        self.waiting.clear()
        self.arriving.clear()
        if self._on_a_gpu:
            self._on_a_gpu.start_wave(count)

    @property
    def width(self) -> int:
        """The items of `index`. A short last wave repeats its last block, whose copies write nothing."""
        return np.size(self.index[0] if isinstance(self.index, tuple) else self.index)

    @property
    def softmax(self) -> Softmax:
        if self._softmax is None:
            raise InputError("only attention has a softmax")
        return self._softmax

    def buffer(self, name: str) -> Part:
        if name not in self.buffers:
            hint = f"For a buffer with copies, use block.ring({name!r})." if f"{name} 0" in self.buffers else ""
            raise unknown("buffer", name, self.buffers, hint)
        return self.buffers[name].whole()

    def ring(self, name: str) -> Ring:
        if name in self.buffers:
            return Ring([self.buffer(name)])
        if name not in self._copies:
            raise unknown("buffer", name, self._copies or self.buffers)
        return Ring([buffer.whole() for buffer in self._copies[name]])

    @cached_property
    def _copies(self) -> dict[str, list[Buffer]]:
        copies: dict[str, list[Buffer]] = {}
        for name, buffer in self.buffers.items():
            stem, _, number = name.rpartition(" ")
            if number.isdecimal():
                copies.setdefault(stem, []).append(buffer)
        return copies

    def rounds(self, kinds: int | Sequence[Hashable], looks_back: int | None = None) -> Iterator[int]:
        """As `range`. If the loop is very long, timing finds its steady state from its steps, and skips ahead.

        If rounds differ, give a value for each: neighbours with equal values take equal steps. Timing watches 64
        rounds or 1,000 steps before it skips, so give `looks_back` only if a wait reaches more rounds back than that.
        """
        kinds = _checked(kinds, looks_back)
        return self._rounds(kinds, looks_back or 0) if self._rounds else iter(range(len(kinds)))

    def steady(self, kinds: int | Sequence[Hashable], looks_back: int | None = None) -> Iterator[int]:
        """As `rounds`, but you promise that it repeats, so timing skips ahead at once. The checker holds you to that.

        No step may wait for one that is more than `looks_back` rounds earlier: by default, as many as the longest
        ring has copies. 0 says that each round has ended before the next starts.
        """
        kinds = _checked(kinds, looks_back)
        if self.pipeline.whole:
            return self.rounds(kinds)
        if looks_back is None:
            looks_back = max(map(len, self._copies.values()), default=1)
        return self.pipeline.steady(kinds, looks_back)

    def barrier(self) -> int:
        """Every step of the block before this ends before any after it starts, but for copies that are in flight."""
        waits = [step for _, own in self.waiting for step in own]
        for _, own in self.waiting:
            own.clear()
        return self.pipeline.barrier(self.waiting[0][0] if self.waiting else "block", self.costs.barrier, waits)

    def launched_with(self, work: Work) -> None:
        """What the op pays before its first step, in place of one `launch`."""
        require_work(work, self.device.columns)
        self.pipeline.overhead = work

    def in_the_background(self, traffic: Work) -> None:
        """Traffic of the whole op that no step waits for, but that the op cannot end without."""
        require_work(traffic, self.device.columns)
        self.pipeline.background = traffic


def _checked(kinds: int | Sequence[Hashable], looks_back: int | None) -> Sequence[Hashable]:
    """A kind for each round."""
    if looks_back is not None:
        require_count("looks_back", looks_back, least=0)
    if isinstance(kinds, int | np.integer):
        return [0] * kinds
    if not isinstance(kinds, Sequence):
        raise InputError(f"rounds takes a whole number or a list, alike in every block, not {kinds!r:.40}")
    return kinds
