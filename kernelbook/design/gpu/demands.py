"""What one block's `copy` or `compute` asks of an SM. It depends on shapes alone, so it is worked out once."""

from functools import lru_cache
from math import prod
from typing import NamedTuple

from kernelbook.design.gpu import products
from kernelbook.design.gpu.places import GLOBAL, SHARED, Demand, Place, in_sectors, scatter, sweep, touch
from kernelbook.design.gpu.products import Side
from kernelbook.design.gpu.sm import Sm
from kernelbook.design.tiling import Product, Tiling
from kernelbook.errors import InputError
from kernelbook.shapes import F32, ceil_div
from kernelbook.sim.buffers import REGISTERS

_MOST_STAGED = 16  # registers that a thread gives to values on their way to shared memory


def bypasses_registers(sm: Sm, source: Place, into: Place, vector: int | None) -> bool:
    """Whether a copy can be cp.async or TMA, which neither convert nor transpose, and move whole words."""
    is_plain = (source.memory, into.memory) == (GLOBAL, SHARED) and (source.type, source.along) == (
        into.type,
        into.along,
    )
    return "async" in sm.features and is_plain and source.width(vector or F32) >= F32


def _swept(demand: Demand, sm: Sm, threads: int, place: Place, vector: int | None = None) -> float:
    """Load or store all of a place, and give the instructions."""
    way = sweep(sm, threads, place, vector)
    touch(demand, sm, place, way)
    if place.memory == GLOBAL:
        demand.amounts["address_issue"] += way.instructions
        demand.amounts["worker_bandwidth"] += place.size * in_sectors(sm, place)
    return way.instructions


@lru_cache(maxsize=4096)
def of_a_copy(sm: Sm, threads: int, source: Place, into: Place, vector: int | None, is_direct: bool) -> Demand:
    """If it `is_direct`, it bypasses the registers."""
    demand = Demand(ceil_div(threads, sm.warp_size))
    instructions = _swept(demand, sm, threads, source, vector)
    if source.memory == GLOBAL:  # a warp that has nothing to load must still work that out
        demand.amounts["address_issue"] = max(instructions, demand.warps)
    if source.type != into.type:
        demand.widen(sm, source, prod(source.shape))
        demand.quantise(sm, into)
        demand.amounts["instruction"] += prod(source.shape) / sm.warp_size
    if is_direct:
        demand.loads = demand.warps  # all of it is in flight at once
        return demand
    if source.memory == GLOBAL:
        demand.loads = demand.warps if into.memory == REGISTERS else instructions
        demand.registers = min(source.size / threads / F32, _MOST_STAGED) * (into.memory != REGISTERS)
    if into.memory == SHARED and None not in (source.along, into.along) and source.along != into.along:
        scatter(demand, sm, into, sweep(sm, threads, source, vector))
    elif source.memory == GLOBAL:
        touch(demand, sm, into, sweep(sm, threads, source, vector))
    else:
        _swept(demand, sm, threads, into, vector)
    return demand


class Computing(NamedTuple):
    arguments: tuple[Place | None, ...]  # None for a number
    results: tuple[Place, ...]
    products: tuple[Product, ...]
    other_operations: float
    tiling: Tiling


class Computed(NamedTuple):
    demand: Demand
    units: frozenset[str]


@lru_cache(maxsize=4096)
def of_a_compute(sm: Sm, threads: int, step: Computing) -> Computed:
    warps = ceil_div(threads, sm.warp_size)
    demand = Demand(warps)
    units, factors = set(), set()
    if step.tiling.unit not in (None, "fma", *sm.units):
        raise InputError(f"{sm.name} has no {step.tiling.unit}: its units are {', '.join(['fma', *sm.units])}")
    for product in step.products:
        first, second = (
            Side(factor, None if factor.argument is None else step.arguments[factor.argument], vector)
            for factor, vector in zip((product.first, product.second), step.tiling.vectors, strict=True)
        )
        unit = products.unit_for(sm, warps, product, (first, second), step.tiling)
        deal = products.on_threads if unit == "fma" else products.on_matrix_units
        own = deal(sm, warps, product, (first, second), step.tiling._replace(unit=unit))
        held = product.feeds_another * product.height * product.width / threads
        _add(demand, own, held)
        units.add(unit)
        factors |= {product.first.argument, product.second.argument}

    for number, place in enumerate(step.arguments):
        if place is None:
            continue
        if number not in factors:
            instructions = _swept(demand, sm, threads, place, step.tiling.vectors[0] if not factors else None)
            demand.loads += instructions * (place.memory == GLOBAL)
            demand.widen(sm, place, prod(place.shape))
        elif place.memory == GLOBAL:
            demand.amounts["worker_bandwidth"] += place.size * in_sectors(sm, place)
    for place in step.results:
        _swept(demand, sm, threads, place)
        demand.quantise(sm, place)
    demand.amounts["instruction"] += step.other_operations / sm.warp_size
    # An operation takes a lane's turn, which the peak counts as two. A rate of the author's counts it as it is.
    demand.amounts[step.tiling.rate or "compute_rate"] += step.other_operations * (1 if step.tiling.rate else 2)
    demand.amounts["step_time"] += warps
    return Computed(demand, frozenset(units))


def _add(total: Demand, one: Demand, held: float) -> None:
    """Of a product, whose result stays in `held` registers."""
    for name, amount in one.amounts.items():
        total.amounts[name] += amount
    total.warps = one.warps if not total.loops else max(total.warps, one.warps)
    total.first = total.first or one.first
    total.loads += one.loads
    total.loops += one.loops
    total.registers = max(total.registers, one.registers + held)
