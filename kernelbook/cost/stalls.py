"""What a schedule says of its engines: how busy each is, and what one waits for."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from kernelbook.cost.steps import Pipeline


class Stall(NamedTuple):
    """`engine` spends this `share` of the op's time waiting for steps of one kind `on` another engine."""

    engine: str
    step: str
    on: str
    share: float


def engine_use(
    pipeline: Pipeline, starts: np.ndarray, ends: np.ndarray, seconds: float
) -> tuple[dict[str, float], list[Stall]]:
    """Each engine's busy share of `seconds`, and the stalls of the engine that finishes the op. Largest first."""
    steps, main, free = pipeline.steps, pipeline.steps[-1].engine, 0.0
    busy: dict[str, float] = defaultdict(float)
    waits: dict[tuple[str, str], float] = defaultdict(float)
    for step, count, start, end in zip(steps, pipeline.counts(), starts.tolist(), ends.tolist(), strict=True):
        busy[step.engine] += count * (end - start) / seconds
        if step.engine == main:
            if start > free:
                blocker = steps[max(step.after, key=ends.__getitem__)]
                waits[blocker.kind, blocker.engine] += count * (start - free) / seconds
            free = end
    stalls = [Stall(main, *cause, share) for cause, share in waits.items()]
    return dict(sorted(busy.items(), key=lambda item: -item[1])), sorted(stalls, key=lambda stall: -stall.share)
