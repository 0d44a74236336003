"""What a schedule says of its engines: how busy each is, and what one waits for."""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from kernelbook.device.device import Device
from kernelbook.sim.simulator import schedule
from kernelbook.sim.steps import IN_FLIGHT, Pipeline


class Stall(NamedTuple):
    """`engine` spends this `share` of the op's time waiting for steps of one kind `on` another engine."""

    engine: str
    step: str
    on: str
    share: float


def engine_use(pipeline: Pipeline, device: Device, seconds: float) -> tuple[dict[str, float], list[Stall]]:
    """Each engine's busy share of `seconds`, and the stalls of the engine that finishes the op. Largest first."""
    main = pipeline.steps[-1].engine
    # Without the laps that are left out, every gap is one that a single step waits.
    starts, ends = schedule(replace(pipeline, repeats=[]), device.timed, device.costs())
    busy: dict[str, float] = defaultdict(float)
    gaps: dict[tuple[str, str], float] = defaultdict(float)
    free = 0.0
    for step, count, start, end in zip(pipeline.steps, pipeline.counts(), starts.tolist(), ends.tolist(), strict=True):
        if step.engine == IN_FLIGHT:
            continue
        busy[step.engine] += count * (end - start) / seconds
        if step.engine == main:
            if start > free:
                blocker = pipeline.steps[max(step.after, key=ends.__getitem__)]
                gaps[blocker.kind, blocker.engine] += count * (start - free)
            free = end

    # The gaps say what the engine waits for, and the schedule with all its laps says for how long.
    _, ends = schedule(pipeline, device.timed, device.costs())
    idle = max(float(ends[-1]) / seconds - busy[main], 0)
    stalls = [Stall(main, *cause, idle * gap / sum(gaps.values())) for cause, gap in gaps.items()]
    # Equal shares keep their order, whatever this machine makes of their last digits.
    busiest_first = dict(sorted(busy.items(), key=lambda item: -round(item[1], 9)))
    return busiest_first, sorted(stalls, key=lambda stall: -round(stall.share, 9))
