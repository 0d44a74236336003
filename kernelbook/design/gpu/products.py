"""A product within a `compute`, dealt to warps and threads: what its arithmetic and its reads ask of an SM."""

from math import ceil, log2
from typing import NamedTuple

from kernelbook.design.gpu.places import GLOBAL, SHARED, WIDEST, Demand, Loop, Place, apart, passes
from kernelbook.design.gpu.sm import Sm
from kernelbook.design.tiling import LANES, Factor, Product, Tile, Tiling
from kernelbook.errors import InputError
from kernelbook.shapes import F16, F32, ceil_div, round_up
from kernelbook.sim.buffers import BANK_ROW, REGISTERS, TYPES

_FRAGMENT: Tile = (16, 8)  # the least that a warp's matrix instruction gives
_FRAGMENT_DEPTH = 16
_FRAGMENT_ROWS = 8  # of 16 bytes, that are read from shared memory at once
_WARP_GROUP = 4  # warps that issue wgmma or tcgen05 together, and share its second operand
_THREAD_DEPTH = 4  # values of k that a thread reads at once
_MOST_OUTPUTS = 64  # that a compiler gives a thread
_LOADS_OF_A_SHUFFLE = 2  # instructions: it and its add


class Side(NamedTuple):
    factor: Factor
    place: Place | None  # None if it is made in registers
    vector: int | None

    @property
    def is_in_memory(self) -> bool:
        return self.place is not None and self.place.memory != REGISTERS

    @property
    def value(self) -> float:
        """The bytes that a matrix unit takes for a value. Casting it up does not make it any wider."""
        return min(self.factor.value, max(self.place.value, F16)) if self.place else self.factor.value


def unit_for(sm: Sm, warps: int, product: Product, sides: tuple[Side, Side], tiling: Tiling) -> str:
    """Refuse what a compiler would. Unasked, it uses the matrix units wherever they lose no precision."""
    is_narrow = max(side.value for side in sides) < F32
    fills_a_group = warps % _WARP_GROUP == 0
    if tiling.unit is None:
        is_for_threads = tiling.thread_tile or tiling.lanes is not None
        if is_for_threads or min(product.height, product.width) < _FRAGMENT[1]:
            return "fma"
        if tiling.has_its_own_unit:
            return "mma"
        if not (sm.units and is_narrow):
            return "fma"
        return sm.units[-1 if fills_a_group and product.height >= warps * _FRAGMENT[0] else 0]
    if tiling.unit != "fma":
        if not (is_narrow or "f32 matrices" in sm.features):
            raise InputError(f"the matrix units of {sm.name} take no f32: cast both sides to f16")
        if tiling.unit != "mma" and not fills_a_group:
            raise InputError(f"{tiling.unit} takes warps in groups of {_WARP_GROUP}, and the block has {warps}")
    return tiling.unit


def _power_of_two(number: float) -> int:
    """The largest that is no more, and at least 1."""
    return 1 << max(int(number).bit_length() - 1, 0)


def _warp_tile(warps: int, product: Product, unit: str) -> Tile:
    """The squarest, which reads least. But a group's warps lie one above another, as do those that keep a result."""
    keeps_its_rows = unit != "mma" or product.feeds_another or product.first.argument is None
    down = warps if keeps_its_rows else _power_of_two((2 * warps * product.height / product.width) ** 0.5)
    down = max(min(down, warps, product.height // _FRAGMENT[0]), 1)
    return ceil_div(product.height, down), ceil_div(product.width * down, warps)


def on_matrix_units(sm: Sm, warps: int, product: Product, sides: tuple[Side, Side], tiling: Tiling) -> Demand:
    """Each warp reads the edges of its own tile. Of those that have none, a compiler's repeat another's work."""
    assert tiling.unit
    wanted = tiling.warp_tile or _warp_tile(warps, product, tiling.unit)
    whole = product.height, product.width
    tile = [round_up(min(*sizes), least) for *sizes, least in zip(wanted, whole, _FRAGMENT, strict=True)]
    tiles = ceil_div(product.height, tile[0]) * ceil_div(product.width, tile[1]) * product.times
    working = min(tiles, warps) if tiling.warp_tile else warps
    tiles = max(tiles, working)
    widest = max(side.value for side in sides)
    depth = round_up(product.depth, int(_FRAGMENT_DEPTH * F16 / max(widest, F16)))
    multiplies = tiles * tile[0] * tile[1] * depth * (1 if tiling.rate else widest / F16)
    is_at_full_rate = product.in_f16 or widest == 1  # only sums in f32 are ever held to half
    rate = tiling.rate or f"{tiling.unit}{'_f16' * is_at_full_rate}_rate"
    demand = Demand(working)
    demand.amounts[rate] += 2 * multiplies
    is_of_one_warp = tiling.unit == "mma"  # the others read shared memory themselves
    if is_of_one_warp:
        demand.amounts["instruction"] += multiplies / (_FRAGMENT[0] * _FRAGMENT[1] * _FRAGMENT_DEPTH)
    for side, edge, readers in zip(sides, tile, (1, 1 if is_of_one_warp else _WARP_GROUP), strict=True):
        if side.place is None:
            continue
        values = tiles * edge * depth / readers
        if side.factor.value == 1:
            demand.spread(sm, side.place, values)
        elif readers == 1:
            demand.widen(sm, side.place, values)
        elif side.place.value < F16:
            demand.first = _restaged(sm, warps, side.place, product.width * depth * product.times)
            side = side._replace(place=side.place._replace(type="f16", memory=SHARED, is_spread=True))
        if side.is_in_memory:
            _read_fragments(demand, sm, side, values, is_of_one_warp)
            demand.registers += is_of_one_warp * edge * _FRAGMENT_DEPTH * F16 / (F32 * sm.warp_size)
    tile_sums = 0 if product.is_kept or product.feeds_another else tile[0] * tile[1] / sm.warp_size
    live = demand.registers + tile_sums + _in_registers(product, sides, warps * sm.warp_size)
    demand.loops = (Loop(tiles / working * depth / _FRAGMENT_DEPTH, live),)
    return demand


def _in_registers(product: Product, sides: tuple[Side, Side], threads: int) -> float:
    """Of a thread: for the sides that are not read from memory, and for the result if it has to stay."""
    edges = product.height, product.width
    held = sum(
        edge * product.depth * side.value for edge, side in zip(edges, sides, strict=True) if not side.is_in_memory
    )
    if product.is_kept or product.feeds_another:
        held += product.height * product.width * (F16 if product.in_f16 else F32)
    return held / (F32 * threads)


def _restaged(sm: Sm, warps: int, place: Place, values: float) -> Demand:
    """A group's second operand must be in shared memory, so threads first widen it and store it there."""
    demand = Demand(warps)
    demand.widen(sm, place, values)
    demand.amounts["local_bandwidth"] += values * (place.value + F16)
    demand.amounts["barrier"] += 2
    return demand


def _read_fragments(demand: Demand, sm: Sm, side: Side, values: float, takes_instructions: bool) -> None:
    place = side.place
    assert place
    width = min(side.vector or WIDEST, WIDEST)
    instructions = values * place.value / (width * sm.warp_size)
    ways = 1 if place.is_spread else min(max(apart(place, place.pitch) / WIDEST, 1), _FRAGMENT_ROWS)
    demand.access(sm, place, instructions, ways * width * sm.warp_size / BANK_ROW)
    if place.memory == GLOBAL:
        demand.loads += instructions
    elif not takes_instructions:
        demand.amounts["instruction"] -= instructions


def on_threads(sm: Sm, warps: int, product: Product, sides: tuple[Side, Side], tiling: Tiling) -> Demand:
    """Of the ways to lay out the lanes that the author left open, the one that asks least."""

    def cycles(demand: Demand) -> float:
        amounts = demand.amounts
        slots = amounts["instruction"] / min(demand.warps, sm.schedulers)
        return slots + (amounts["local_bandwidth"] + amounts["load_bandwidth"]) / BANK_ROW

    # A thread scales each group's sum by itself, so to the lanes all the groups are one long sum.
    product = product._replace(depth=product.depth * product.groups, times=product.times / product.groups)
    ways = LANES if tiling.lanes is None else [tiling.lanes]
    return min((_laid_out(sm, warps, product, sides, tiling._replace(lanes=lanes)) for lanes in ways), key=cycles)


def _thread_tile(outputs: float, height: int, width: int) -> Tile:
    """The squarest with so many."""
    across = min(_power_of_two((2 * outputs) ** 0.5), width)
    down = min(_power_of_two(outputs / across), height)
    return down, min(_power_of_two(outputs / down), width)


def _laid_out(sm: Sm, warps: int, product: Product, sides: tuple[Side, Side], tiling: Tiling) -> Demand:
    whole = product.height, product.width
    along_k = min(sm.warp_size, _power_of_two(product.depth)) if tiling.lanes == "k" else 1
    free = sm.warp_size // along_k  # lanes that have outputs of their own
    region = tuple(map(min, tiling.warp_tile or whole, whole))
    if tiling.thread_tile:
        tile = tuple(map(min, tiling.thread_tile, whole))
    elif tiling.warp_tile:
        tile = _thread_tile(region[0] * region[1] / free, *region)
    else:
        outputs = product.height * product.width * product.times / (warps * free)
        tile = _thread_tile(min(outputs, _MOST_OUTPUTS), *region)
    leading = 0 if tiling.lanes == 0 or region[1] == tile[1] else 1  # the axis on which neighbours differ
    line = min(free, _power_of_two(2 * ceil_div(region[leading], tile[leading]) - 1))
    lanes = (line, free // line) if leading == 0 else (free // line, line)
    tiles = product.times * ceil_div(whole[0], tile[0] * lanes[0]) * ceil_div(whole[1], tile[1] * lanes[1])
    depth = ceil_div(product.depth, along_k)  # of one thread

    demand = Demand(warps if along_k > 1 else min(tiles, warps))  # spare warps take a share of k, or idle
    multiplies = tiles * tile[0] * tile[1] * depth
    in_bytes = max(side.factor.value for side in sides) == 1
    at_once = F32 if in_bytes else 2 if product.in_f16 and max(tile) > 1 else 1
    demand.amounts["instruction"] += multiplies / at_once * (not tiling.has_its_own_unit)
    demand.amounts[tiling.rate or "compute_rate"] += 2 * multiplies * sm.warp_size / (F32 if in_bytes else 1)
    if not product.is_kept:
        demand.amounts["instruction"] += tiles * tile[0] * tile[1] * log2(along_k) * _LOADS_OF_A_SHUFFLE
        demand.registers += tile[0] * tile[1]
    depth_of_a_warp = max(depth * min(tiles / demand.warps, 1), 1)
    for axis, side in enumerate(sides):
        if side.place is None:
            continue
        values = tiles * tile[axis] * depth  # for each lane, over all warps
        unpack = demand.spread if in_bytes else demand.widen
        unpack(sm, side.place, values * sm.warp_size)
        if TYPES[side.place.type] == (1, F16) and not product.in_f16:
            demand.amounts["instruction"] += values
        if side.is_in_memory:
            is_dealt = tiling.warp_tile is not None or tiling.thread_tile is None
            reader = _Reader(tile[axis], lanes[axis], depth_of_a_warp, along_k, axis == leading, is_dealt)
            _read_by_threads(demand, sm, side, values, reader)
            demand.registers += tile[axis]
    live = demand.registers + _in_registers(product, sides, warps * sm.warp_size)
    demand.loops = (Loop(tiles / demand.warps * depth / _THREAD_DEPTH, live),)
    return demand


class _Reader(NamedTuple):
    """How a warp's threads lie on one side of a product."""

    extent: int  # of a thread's tile
    lanes: int  # that have different tiles
    depth: float  # of a thread
    lanes_along_k: int
    neighbours_differ: bool
    is_dealt: bool  # the outputs go round the lanes a vector at a time, and are no thread's in one piece


def _read_by_threads(demand: Demand, sm: Sm, side: Side, values: float, reader: _Reader) -> None:
    place = side.place
    assert place
    runs_along_k = place.along not in side.factor.own_axes
    together = (reader.depth if runs_along_k else reader.extent) * place.value
    width = place.width(min(together, side.vector or WIDEST))
    if reader.lanes_along_k > 1:
        addresses, differ = reader.lanes_along_k * reader.lanes, True
        step: float = 0 if runs_along_k else place.pitch
    else:
        addresses, differ = reader.lanes, reader.neighbours_differ
        step = place.pitch if runs_along_k else 0 if reader.is_dealt else together
    is_mended = place.is_spread and step >= place.pitch
    instructions = values * place.value / width
    stride = apart(place, step) if step and not is_mended else 0
    count = passes(sm, addresses, stride, width, differ)
    if place.memory == GLOBAL:  # L1 hands each lane its bytes, even if another has the same
        count = max(count, sm.warp_size * width / BANK_ROW)
    demand.access(sm, place, instructions, ceil(count))
    if place.memory == GLOBAL:
        demand.amounts["instruction"] += instructions  # its address
        demand.loads += instructions
