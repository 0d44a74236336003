"""How the generic engines see a device, and what their loads and stores cost on it."""

from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np

from kernelbook.device.device import Device
from kernelbook.device.hardware import Hardware
from kernelbook.shapes import ceil_div, round_up
from kernelbook.sim.buffers import TYPES, size_of
from kernelbook.sim.operands import Operand, Tensor
from kernelbook.sim.steps import Pipeline
from kernelbook.sim.windows import first_of_each


class Resources(NamedTuple):
    """Its sizes, and then the names that the device has for its rates and times. `hardware.GENERIC` describes each."""

    workers: int
    blocks_per_worker: int
    local_size: int
    cache_size: int
    line_size: int
    load_size: int
    unpack_ops: int
    copy_bandwidth: str
    cache_bandwidth: str
    compute_rate: str
    worker_bandwidth: str
    local_bandwidth: str
    copy_latency: str
    step_time: str
    barrier: str


@lru_cache(maxsize=64)
def resources_of(device: Device, hardware: Hardware) -> Resources:
    """A parameter that the device has under its generic name comes before any equivalent."""
    equivalents = hardware.generic_equivalents(device)
    values: list[Any] = []
    for name in Resources._fields:
        if name not in device.figures:
            values.append(equivalents[name])
        else:
            values.append(name if name in device.timed else device.size(name))
    return Resources(*values)


def incoherent_line(device: Device, hardware: Hardware) -> int:
    """The bytes of a cache line if the caches are incoherent, and else 0."""
    if "incoherent_line" in device.figures:
        return device.size("incoherent_line")
    return int(hardware.equivalents(device).get("incoherent_line", 0))  # type: ignore[arg-type]


def traffic(chip: Resources, window: Operand, blocks: int, active: Any, sharing: float) -> dict[str, int]:
    """Of `blocks` blocks, of which those that are `active` each move what is in range of a window.

    At most `sharing` of them are on one worker. The bytes that might come from DRAM stand under the operand's name,
    until `settle` knows what the cache keeps.
    """
    axes = window.stored_axes()
    *rows, width = (axis.count_in_range() if window.is_masked else axis.length for axis in axes)
    is_contiguous = axes[-1].length == window.tensor.shape[-1]
    if not axes[-1].is_kept:  # a column, whose values are taken to lie together
        rows, width = [], width * prod(rows)
    values, size = TYPES[window.type]
    row = width // values * size
    sizes = prod(rows) * row * active * np.ones(blocks, int)
    if is_contiguous:
        in_lines = round_up(sizes, chip.line_size)
    else:
        in_lines = prod(rows) * round_up(row, chip.line_size) * (sizes > 0)
    if window.store == "added":  # an atomic sum reads the line as well
        in_lines *= 2
    moving = np.flatnonzero(sizes)
    moved = {chip.worker_bandwidth: min(ceil_div(len(moving), chip.workers), sharing) * in_lines.max()}
    if chip.cache_size:
        moved[chip.cache_bandwidth] = in_lines.sum()
        starts = [axis.first if axis.listed is None else axis.places()[:, 0] for axis in axes if axis.by_worker]
        moving = moving[first_of_each([start[moving] for start in starts])] if len(moving) else moving
    moved[_pending(window.tensor)] = sizes[moving].sum()
    return {name: int(size) for name, size in moved.items()}


def _pending(tensor: Tensor) -> str:
    return f"<{tensor.name}>"


def settle(pipeline: Pipeline, chip: Resources, tensors: list[Tensor]) -> None:
    """Turn the traffic that stands under an operand's name into DRAM's.

    An operand starts cold. What is read again is found in the cache, in so far as the operand fits there. The misses
    are spread evenly over the steps that touch it.
    """
    counts = pipeline.counts()
    missed: dict[str, float] = {}
    for tensor in tensors:
        name = _pending(tensor)
        moved = sum(count * step.traffic.get(name, 0) for step, count in zip(pipeline.steps, counts, strict=True))
        missed[name] = 0.0
        if moved:
            size = size_of(tensor.shape, tensor.type) * tensor.in_use
            cold = min(size, moved)
            missed[name] = (cold + (moved - cold) * max(1 - chip.cache_size / size, 0)) / moved
    for number, step in enumerate(pipeline.steps):
        if missed.keys() & step.traffic.keys():
            settled = {name: size for name, size in step.traffic.items() if name not in missed}
            from_dram = sum(size * missed[name] for name, size in step.traffic.items() if name in missed)
            settled |= {chip.copy_bandwidth: from_dram, "dram_bandwidth": from_dram}
            pipeline.steps[number] = step._replace(traffic=settled)
