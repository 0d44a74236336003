"""The same kernel and choices on a smaller op, which keeps the remainders after its tiles, or on a larger one."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import count, islice
from math import lcm
from typing import Any

from kernelbook.design.kernel import Kernel, choices_of
from kernelbook.design.ops.form import Side
from kernelbook.design.ops.forms import form_of
from kernelbook.design.origin import KernelError
from kernelbook.design.preparing import with_op
from kernelbook.design.stepping import short_trace, steps_of
from kernelbook.errors import InputError
from kernelbook.shapes import round_up
from kernelbook.sim.operands import Operand

_SMALL_CHOICE = 16  # up to this, a choice may count tiles, as the splits of k or the copies of a ring do
_TILES_OF_A_BLOCK = 3
# Of a larger op, which is run several times.
_MOST_BYTES = 64 << 20
_MOST_FLOPS = 1e9
_MOST_STEPS = 3_000


def smaller(kernel: Kernel, is_small: Callable[[Kernel], bool]) -> Iterator[Kernel]:
    """On smaller ops, the smallest first. The side that is summed over shrinks only if the others are not enough.

    Where a block takes one tile after another, it takes several in these too.
    """
    tiles = _tiles(kernel)
    sides = _sides(kernel)
    if not sides:
        return
    *across, summed = sides
    least_turns = min(_turns(kernel), _TILES_OF_A_BLOCK)
    for doublings in count():
        small = kernel
        for name in across:
            small = _shrunk(small, name, tiles, max(doublings - sides[name].lag, 0))
        is_last = small is kernel
        with suppress(KernelError):  # its body is not written for that size
            if not is_small(small):
                small = _shrunk(small, summed, tiles, 0)
            if small is not kernel and _turns(small) >= least_turns:
                yield small
        if is_last:
            return


def _turns(kernel: Kernel) -> int:
    """The tiles that a block takes in turn: how often it goes from reading operands to writing the result."""
    turns, has_read = 0, False
    for step, times in (pair for one in kernel._its_passes for pair in short_trace(one).pipeline.first_wave()):
        has_read = has_read or any(isinstance(access, Operand) for access in step.reads)
        if has_read and any(isinstance(access, Operand) for access in step.writes):
            turns += times
            has_read = False
    return turns


def with_more_turns(kernel: Kernel) -> Kernel | None:
    """On a larger op, if each block then takes several tiles in turn."""
    side = next((one for one in _sides(kernel).values() if one.grain > 1), None)
    least_turns = _TILES_OF_A_BLOCK * _turns(kernel)
    for factor in (8, 64, 256, 512):
        with suppress(InputError):
            op = side and side.resized(factor * side.size)
            if op and op.bytes <= _MOST_BYTES and _turns(larger := with_op(kernel, op)) >= least_turns:
                return larger
    return None


def past_the_first_tile(kernels: Sequence[Kernel]) -> Kernel | None:
    """They are for one kind of op. If one tile covers a side in all of them, give one where it does not."""
    tiles = list(map(_tiles, kernels))
    sides = {name: side for name, side in _sides(kernels[0]).items() if side.grain > 1}
    if not sides or any(sides.keys() - own.keys() for own in tiles):
        return None
    *across, summed = sides
    larger = longest = max(kernels, key=lambda kernel: _sides(kernel)[summed].size)
    seen = {name: max(own.get(name, 1) for own in tiles) for name in _sides(kernels[0])}
    numbers = _numbers(longest, seen)
    for name in (*across, summed):
        tile = seen[name] if seen[name] > 1 else max(numbers, default=1)  # a window may be cut to the op
        if name == summed:  # a block's share of it must be several tiles too
            tile *= max((number for number in numbers if number <= _SMALL_CHOICE), default=1)
        if max(_sides(kernel)[name].size for kernel in kernels) <= tile:
            side = _sides(larger)[name]
            with suppress(InputError):
                candidate = with_op(larger, side.resized(side.size + round_up(2 * tile, side.grain)))
                larger = candidate if _is_bearable(candidate) else larger
    return None if larger is longest else larger


def _is_bearable(kernel: Kernel) -> bool:
    is_small = kernel.op.bytes <= _MOST_BYTES and kernel.op.flops <= _MOST_FLOPS
    return is_small and steps_of(kernel) <= _MOST_STEPS


def _numbers(kernel: Kernel, tiles: dict[str, int]) -> list[int]:
    """The choices that may be a tile which the windows do not show, or may count tiles."""
    numbers = [value for value in choices_of(kernel).values() if type(value) is int and value > 1]
    return [one for one in numbers if one <= _SMALL_CHOICE or one not in tiles.values()]


def _sides(kernel: Kernel) -> dict[Any, Side]:
    return form_of(kernel.op, kernel.batched).sides()


def _tiles(kernel: Kernel) -> dict[Any, int]:
    """By side, a multiple of the longest window that each operand is cut into along it."""
    form = form_of(kernel.op, kernel.batched)
    shapes = {tensor.name: tensor.shape for tensor in form.tensors}
    lengths: dict[str, set[tuple[int, ...]]] = {name: set() for name in shapes}
    for step in (step for one in kernel._its_passes for step in short_trace(one).pipeline.steps):
        for window in step.reads + step.writes:
            if isinstance(window, Operand) and window.name in shapes:
                lengths[window.name].add(_lengths(window, shapes[window.name], window.name in form.activations))
    tiles = {}
    for name, side in _sides(kernel).items():
        along = ({own[axis] for own in lengths[operand]} - {side.size} for operand, axis in side.axes.items())
        tiles[name] = lcm(*(max(own, default=1) for own in along))
    return tiles


def _lengths(window: Operand, shape: tuple[int, ...], is_an_activation: bool) -> tuple[int, ...]:
    """Along each axis of its operand. Activations may be reshaped into a matrix, to gather an expert's tokens."""
    lengths = tuple(axis.length for axis in window.axes())
    if window.tensor.shape == shape:
        return lengths
    if is_an_activation and len(shape) > 1 and window.tensor.shape[1:] == shape[-1:]:
        return lengths[0], *[1] * (len(shape) - 2), lengths[1]
    return (1,) * len(shape)


def _sizes(side: Side, tile: int, numbers: list[int]) -> Iterator[int]:
    """Smaller ones, the smallest first. They keep the remainder after a tile, and after as many others as they can."""
    period = tile if tile > 1 else side.grain
    for other in (*(number * tile for number in (*numbers, 2) if number <= _SMALL_CHOICE), side.grain, *numbers):
        if lcm(period, other) <= max(side.size // 4, 4 * side.least_tiles * tile):
            period = lcm(period, other)
    whole = round_up(side.least_tiles * tile, period)
    while whole + side.size % period < side.size:
        yield whole + side.size % period
        whole *= 2


def _shrunk(kernel: Kernel, name: str, tiles: dict[str, int], doublings: int) -> Kernel:
    side = _sides(kernel)[name]
    for size in islice(_sizes(side, tiles[name], _numbers(kernel, tiles)), doublings, None):
        try:
            return with_op(kernel, side.resized(size))
        except InputError:  # the kernel does not take that size
            continue
    return kernel
