"""The same kernel and choices on a smaller op, which keeps the remainders after its tiles, or on a larger one."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count, islice
from math import lcm
from typing import Any, NamedTuple

from kernelbook.design.kernel import Kernel, choices_of
from kernelbook.design.origin import KernelError
from kernelbook.design.preparing import with_op
from kernelbook.design.stepping import short_trace
from kernelbook.errors import InputError
from kernelbook.shapes import BLOCKS, FlashAttn, MulMatId, Op, round_up
from kernelbook.sim.operands import Operand

_SMALL_CHOICE = 16  # up to this, a choice may count tiles, as the splits of k or the copies of a ring do
_TILES_OF_A_BLOCK = 3
_EXPERTS_LAG = 3  # doublings, in which the tokens of each expert grow
# Of a larger op, which is run several times.
_MOST_BYTES = 64 << 20
_MOST_FLOPS = 1e9
_MOST_STEPS = 3_000


class _Side(NamedTuple):
    size: int
    axes: dict[str, int]  # by operand
    grain: int  # of tiles that the windows do not show, such as those within a function
    least_tiles: int
    resized: Callable[[int], Op]


def smaller(kernel: Kernel, is_small: Callable[[Kernel], bool]) -> Iterator[Kernel]:
    """On smaller ops, the smallest first. The side that is summed over shrinks only if the others are not enough.

    Where a block takes one tile after another, it takes several in these too.
    """
    tiles = _tiles(kernel)
    *across, summed = _sides(kernel.op)
    least_turns = min(_turns(kernel), _TILES_OF_A_BLOCK)
    for doublings in count():
        small = kernel
        for name in across:
            lag = _EXPERTS_LAG if name == "experts" else 0
            small = _shrunk(small, name, tiles, max(doublings - lag, 0))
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
    for step, times in short_trace(kernel).pipeline.first_wave():
        has_read = has_read or any(isinstance(access, Operand) for access in step.reads)
        if has_read and any(isinstance(access, Operand) for access in step.writes):
            turns += times
            has_read = False
    return turns


def with_more_turns(kernel: Kernel) -> Kernel | None:
    """On a larger op, if each block then takes several tiles in turn."""
    side = _sides(kernel.op)["tokens" if isinstance(kernel.op, FlashAttn) else "rows"]
    least_turns = _TILES_OF_A_BLOCK * _turns(kernel)
    for op in (side.resized(factor * side.size) for factor in (8, 64, 256, 512)):
        with suppress(InputError):
            if op.bytes <= _MOST_BYTES and _turns(larger := with_op(kernel, op)) >= least_turns:
                return larger
    return None


def past_the_first_tile(kernels: Sequence[Kernel]) -> Kernel | None:
    """They are for one kind of op. If one tile covers a side in all of them, give one where it does not."""
    tiles = list(map(_tiles, kernels))
    *across, summed = _sides(kernels[0].op)
    larger = longest = max(kernels, key=lambda kernel: _sides(kernel.op)[summed].size)
    seen = {name: max(own[name] for own in tiles) for name in (*across, summed)}
    numbers = _numbers(longest, seen)
    for name in (name for name in seen if name in ("rows", "tokens", summed)):
        tile = seen[name] if seen[name] > 1 else max(numbers, default=1)  # a window may be cut to the op
        if name == summed:  # a block's share of it must be several tiles too
            tile *= max((number for number in numbers if number <= _SMALL_CHOICE), default=1)
        if max(_sides(kernel.op)[name].size for kernel in kernels) <= tile:
            side = _sides(larger.op)[name]
            with suppress(InputError):
                candidate = with_op(larger, side.resized(side.size + round_up(2 * tile, side.grain)))
                larger = candidate if _is_bearable(candidate) else larger
    return None if larger is longest else larger


def _is_bearable(kernel: Kernel) -> bool:
    is_small = kernel.op.bytes <= _MOST_BYTES and kernel.op.flops <= _MOST_FLOPS
    return is_small and short_trace(kernel).pipeline.whole_length() <= _MOST_STEPS


def _numbers(kernel: Kernel, tiles: dict[str, int]) -> list[int]:
    """The choices that may be a tile which the windows do not show, or may count tiles."""
    numbers = [value for value in choices_of(kernel).values() if type(value) is int and value > 1]
    return [one for one in numbers if one <= _SMALL_CHOICE or one not in tiles.values()]


def _sides(op: Any) -> dict[str, _Side]:
    def field(name: str, grain: int, least_tiles: int, **axes: int) -> _Side:
        return _Side(getattr(op, name), axes, grain, least_tiles, lambda size: replace(op, **{name: size}))

    if isinstance(op, FlashAttn):
        heads = field("kv_heads", 1, 2, k=1, v=1)
        return {
            "sequences": field("sequences", 1, 2, q=0),
            "heads": heads._replace(resized=lambda size: replace(op, kv_heads=size, heads=size * op.group)),
            "tokens": field("tokens", 32, 3, q=2, y=1),
            "kv": field("kv", 64, 16, k=2, v=2),
        }
    rows = field("rows", 64, 3, w=-2, y=-1)
    k = field("k", lcm(64, BLOCKS[op.weight_type][0]), 16, w=-1, x=-1)
    if isinstance(op, MulMatId):
        experts = field("experts", 1, 2 * op.used, w=0)
        return {"rows": rows, "tokens": field("tokens", 32, 3, x=0, y=0), "experts": experts, "k": k}
    return {
        "rows": rows._replace(resized=lambda size: replace(op, rows=size, parts=())),
        "tokens": field("tokens", 32, 3, x=-2, y=-2),
        "batch": _Side(op.batch[0], {}, 1, 2, lambda size: replace(op, batch=(size, op.batch[1]))),
        "k": k,
    }


def _tiles(kernel: Kernel) -> dict[str, int]:
    """By side, a multiple of the longest window that each operand is cut into along it."""
    pipeline, operands = short_trace(kernel)
    lengths: dict[str, set[tuple[int, ...]]] = {operand.name: set() for operand in operands}
    shapes = {operand.name: operand.shape for operand in operands}
    for step in pipeline.steps:
        for window in step.reads + step.writes:
            if isinstance(window, Operand):
                lengths[window.name].add(_lengths(window, shapes[window.name]))
    tiles = {}
    for name, side in _sides(kernel.op).items():
        along = ({own[axis] for own in lengths[operand]} - {side.size} for operand, axis in side.axes.items())
        tiles[name] = lcm(*(max(own, default=1) for own in along))
    return tiles


def _lengths(window: Operand, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Along each axis of its operand. Activations may be reshaped into a matrix, to gather an expert's tokens."""
    lengths = tuple(axis.length for axis in window.axes())
    if window.tensor.shape == shape:
        return lengths
    if window.name in ("x", "y") and window.tensor.shape[1:] == shape[-1:]:
        return lengths[0], *[1] * (len(shape) - 2), lengths[1]
    return (1,) * len(shape)


def _sizes(side: _Side, tile: int, numbers: list[int]) -> Iterator[int]:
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
    side = _sides(kernel.op)[name]
    for size in islice(_sizes(side, tiles[name], _numbers(kernel, tiles)), doublings, None):
        try:
            return with_op(kernel, side.resized(size))
        except InputError:  # the kernel does not take that size
            continue
    return kernel
