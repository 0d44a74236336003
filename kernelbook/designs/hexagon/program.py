"""What the Hexagon plans share, and the thread that issues their steps."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from kernelbook.cost.steps import NO_WORK, Pipeline, Work
from kernelbook.designs.base import Buffer, Plan, Range
from kernelbook.designs.hexagon.hardware import TILE_FLOPS, from_dram
from kernelbook.designs.hexagon.overrides import Overrides


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class HexagonPlan(Plan):
    options: Overrides

    @property
    def threads(self) -> int:
        return self.device.size("threads")

    def per_thread(self, buffer: Buffer, start: int = 0, size: int | None = None) -> tuple[Range, ...]:
        """The same bytes of every thread's share of a buffer."""
        share = buffer.size // self.threads
        return tuple(buffer.part(t * share + start, share if size is None else size) for t in range(self.threads))


class Caller:
    """The thread that runs an op. It is one of the HVX threads, queues the DMA, and hands jobs to HMX.

    Whatever it starts comes after all that it has done or waited for, and after nothing else.
    """

    def __init__(self, plan: HexagonPlan, pipeline: Pipeline) -> None:
        self.options, self.pipeline = plan.options, pipeline
        self.seen: dict[str, int] = {}  # the latest step on each engine that it knows to have ended

    def wait(self, *steps: int | None) -> None:
        for step in (step for step in steps if step is not None):
            engine = self.pipeline.steps[step].engine
            if self.options.wait_dma if engine == "DMA" else self.options.wait_hmx:
                self.seen[engine] = max(step, self.seen.get(engine, step))

    def compute(self, kind: str, work: Work = NO_WORK, *, dram: float = 0, **step: Any) -> None:
        """Vector work. `work` is the busiest thread's, and `dram` the bytes that all of them move."""
        traffic = from_dram(dram) if dram else NO_WORK
        self.seen = {"HVX": self.pipeline.add(kind, "HVX", work, traffic=traffic, after=self.seen.values(), **step)}

    def fork(self, threads: int) -> None:
        """Start the other threads, which is quick only if they are polling."""
        if threads > 1:
            self.compute("wake", {"poll" if self.options.workers_poll else "wake": 1})

    def lock(self) -> None:
        if not self.options.hold_lock:
            self.compute("lock HMX", {"hmx_lock": 1})

    def fetch(
        self, kind: str, size: float, rows: int, writes: Iterable[Range], at: tuple[int, ...], queued: int = 1
    ) -> int:
        """Queue a request of `rows` descriptor rows. `size` is the bytes that all the queues move.

        Requests that are `queued` together wait for their first bytes together.
        """
        work = {"dma_request": 1 / queued, "dma_row": rows}
        return self.pipeline.add(
            kind, "DMA", work, traffic=from_dram(size), writes=writes, after=self.seen.values(), at=at
        )

    def multiply(self, kind: str, tiles: int, *, pipelined: bool, **step: Any) -> int:
        """Start `tiles` tile products. Only the old, unpipelined kernels drive HMX from this thread."""
        after: Iterable[int] = self.seen.values()
        if pipelined or self.options.hold_lock:
            handover = {"poll" if self.options.hmx_polls else "wake": 1}
            after = [self.pipeline.add("wake", "HMX thread", handover, after=after)]
        return self.pipeline.add(kind, "HMX", {"peak_rate": tiles * TILE_FLOPS}, after=after, **step)

    def in_turn(self, kinds: Sequence[Hashable]) -> Iterator[int]:
        """The rounds of a loop in which each waits for all that it starts, unless an override takes a wait away."""
        is_waited_for = self.options.wait_dma and self.options.wait_hmx
        return self.pipeline.rounds(kinds, looks_back=0 if is_waited_for else 1)

    def stream(
        self, kinds: Sequence[Hashable], depth: int, fetch: Callable[[int, int], int]
    ) -> Iterator[tuple[int, int]]:
        """Fill a ring now with `fetch(item, slot)`. Then give each (item, slot) as it arrives, and refill it after."""
        ring = deque((slot, fetch(slot, slot)) for slot in range(min(depth, len(kinds))))
        ahead = [None, *kinds[depth:], *[None] * depth]  # what each round fetches into the last round's slot

        def arrivals() -> Iterator[tuple[int, int]]:
            slot = 0
            for item in self.pipeline.rounds(list(zip(kinds, ahead, strict=False)), looks_back=depth):
                if 0 < item <= len(kinds) - depth:
                    ring.append((slot, fetch(item - 1 + depth, slot)))
                slot, step = ring.popleft()
                self.wait(step)
                yield item, slot

        return arrivals()
