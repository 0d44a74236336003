"""Where values lie, and what a warp pays to reach them: coalescing in DRAM's operands, and banks in shared memory."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import lru_cache
from math import ceil, gcd, prod
from typing import NamedTuple

from kernelbook.design.generic import CODES_AT_ONCE, PACKING
from kernelbook.design.gpu.sm import Sm
from kernelbook.shapes import F32
from kernelbook.sim.buffers import BANK_ROW, REGISTERS, TYPES, Buffer, Part, is_in_blocks
from kernelbook.sim.steps import Access

GLOBAL, SHARED = "global", "shared"
WIDEST = 16  # bytes that one instruction moves for one thread


class Place(NamedTuple):
    """A block's window of an operand, or a part of a buffer, wherever it starts."""

    memory: str
    shape: tuple[int, ...]
    type: str
    along: int | None  # the axis along which values are neighbours
    pitch: int  # bytes from one run along that axis to the next
    is_spread: bool = False  # the runs are padded or swizzled, so that they start in different banks

    @property
    def value(self) -> float:
        """The bytes of one."""
        values, size = TYPES[self.type]
        return size / values

    @property
    def size(self) -> float:
        return prod(self.shape) * self.value

    @property
    def run(self) -> float:
        """The bytes that lie together."""
        row = self.value * (1 if self.along is None else self.shape[self.along])
        return self.size if row == self.pitch else row

    @property
    def alignment(self) -> int:
        """Of the start of each run, up to a line."""
        return gcd(ceil(self.run), BANK_ROW, 0 if self.run == self.size else self.pitch)

    def width(self, wanted: float) -> float:
        """The bytes of one thread's load or store: as many as it wants, if they are aligned, and at least a value."""
        width = min(wanted, WIDEST, self.alignment)
        return max(1 << max(int(width).bit_length() - 1, 0), self.value)


def place_of(access: Access) -> Place:
    if isinstance(access, Part):
        return _in_a_buffer(access.buffer, access.shape, access.type, access.gaps)
    axes = access.axes()
    tensor = access.tensor
    axis = tensor.contiguous_axis
    values, size = TYPES[tensor.type]
    is_a_slice = axes[axis].is_kept and axes[axis].listed is None
    along = sum([one.is_kept for one in axes[:axis]]) if is_a_slice else None
    return Place(GLOBAL, access.shape, tensor.type, along, tensor.shape[axis] * size // values)


@lru_cache(maxsize=4096)
def _in_a_buffer(buffer: Buffer, shape: tuple[int, ...], type: str, gaps: tuple[int, ...] | None) -> Place:
    """A part keeps the strides of the order in which it is indexed, which show the axes of the buffer that it has."""
    strides = Part(buffer, 0, shape, type, gaps).strides
    contiguous = buffer.whole().strides[-2] if buffer.transposed else TYPES[type][1]
    along = max((axis for axis, stride in enumerate(strides) if stride == contiguous), default=None)
    memory = REGISTERS if buffer.memory == REGISTERS else SHARED
    return Place(memory, shape, type, along, buffer.row_bytes, buffer.banks != "plain")


class Loop(NamedTuple):
    """A product's inner loop, in one warp."""

    steps: float  # along k, each after the last
    live: float  # registers of a thread that every step uses


@dataclass(eq=False)
class Demand:
    """What one block's step asks of an SM."""

    warps: float  # that take part
    amounts: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))  # by parameter
    loads: float = 0  # instructions of all its warps that wait for an operand of the op
    loops: tuple[Loop, ...] = ()  # one for each product
    registers: float = 0  # that a thread needs, beside its buffers
    first: "Demand | None" = None  # which must end before the rest starts

    def access(self, sm: Sm, place: Place, instructions: float, passes: float) -> None:
        """Each instruction of a warp makes `passes` over the banks, or touches as many lines of L1."""
        pipe = "load_bandwidth" if place.memory == GLOBAL else "local_bandwidth"
        self.amounts[pipe] += instructions * max(passes * BANK_ROW, sm.access_size)
        self.amounts["instruction"] += instructions

    def widen(self, sm: Sm, place: Place, values: float) -> None:
        """Make floats of so many of its values, if they are not."""
        if is_in_blocks(place.type):
            self.amounts["instruction"] += values * sm.unpack_ops / sm.warp_size
        elif place.type.startswith("i"):
            self.amounts["convert_issue"] += values / sm.warp_size

    def spread(self, sm: Sm, place: Place, values: float) -> None:
        """Make bytes of so many of its codes, if they are not."""
        if place.value < 1:
            self.widen(sm, place, values / CODES_AT_ONCE)

    def quantise(self, sm: Sm, place: Place) -> None:
        """All its values, if it is in a block format."""
        if is_in_blocks(place.type):
            self.widen(sm, place, PACKING * prod(place.shape))


def apart(place: Place, stride: float) -> float:
    """How far round the banks, or along a line, two addresses are that differ by `stride` bytes."""
    if place.memory == GLOBAL:
        return min(stride, BANK_ROW)
    return gcd(ceil(stride), BANK_ROW)


def passes(sm: Sm, addresses: float, stride: float, width: float, neighbours_differ: bool) -> float:
    """For one instruction in which a warp's lanes read `width` bytes at each of so many addresses, `stride` apart.

    Wide reads are served a part of the warp at a time, and twice as many lanes if neighbours read the same.
    """
    stride = max(stride, width)
    if not neighbours_differ or addresses <= 1:
        return max(ceil(addresses * stride / BANK_ROW), sm.warp_size * width / (2 * BANK_ROW))
    at_once = BANK_ROW / max(width, F32)
    return sm.warp_size / at_once * max(min(addresses, at_once) * stride / BANK_ROW, 1)


class Sweep(NamedTuple):
    """A block's threads go once through a place, with neighbouring lanes on neighbouring vectors."""

    width: float
    instructions: float  # of all its warps
    across: float  # lanes on one run
    runs: float  # that one instruction touches


def sweep(sm: Sm, threads: int, place: Place, vector: int | None) -> Sweep:
    width = place.width(vector or place.size / threads)
    lanes = min(sm.warp_size, threads)
    across = max(min(lanes, place.run / width), 1)
    return Sweep(width, max(place.size / (width * lanes), 1), across, lanes / across)


def touch(demand: Demand, sm: Sm, place: Place, way: Sweep) -> None:
    """Load or store all of a place."""
    if place.memory == REGISTERS:
        return
    piece = way.across * way.width
    stride = 0 if place.is_spread else apart(place, place.pitch)
    demand.access(sm, place, way.instructions, ceil(way.runs * max(piece, stride) / BANK_ROW))


def scatter(demand: Demand, sm: Sm, place: Place, way: Sweep) -> None:
    """Store vectors that lie across the place's runs, a value at a time."""
    values = way.width / place.value
    stride = 0 if place.is_spread else apart(place, values * place.pitch)
    demand.access(sm, place, way.instructions * values, max(way.across * stride / BANK_ROW, 1))


def in_sectors(sm: Sm, place: Place) -> float:
    """How many times its bytes L2 sends for a window."""
    return (
        max(place.run, sm.line_size) + max(sm.line_size - place.alignment, 0) * (place.run > place.value)
    ) / place.run
