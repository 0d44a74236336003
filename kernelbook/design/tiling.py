"""The products in a `compute`, and what its author may say of how threads share them. That is checked anywhere."""

from typing import Any, NamedTuple

import numpy as np

from kernelbook.device.hardware import UNITS_OF_MATRICES
from kernelbook.errors import InputError, unknown

Tile = tuple[int, int]
LANES = (1, 0, "k")  # the axis along which a warp's neighbouring threads lie
_UNITS = ("fma", *UNITS_OF_MATRICES)


class Factor(NamedTuple):
    """One side of a product."""

    argument: int | None  # of the function, from which its values come. None if an earlier product made them
    own_axes: tuple[int, ...]  # of that argument: those that stay in the result
    value: int  # the bytes of one, as it is multiplied


class Product(NamedTuple):
    """So many `times` a product of (height, depth) by (depth, width)."""

    first: Factor
    second: Factor
    height: int
    width: int
    depth: int
    times: float
    in_f16: bool  # its sums
    is_kept: bool  # it is added to running sums, so no step has to sum across lanes
    feeds_another: bool
    groups: int = 1  # of those times, the ones that lie along k, as a block format's groups do


class Tiling(NamedTuple):
    """What the author said of a `compute`. None is as a good compiler would choose."""

    unit: str | None = None
    warp_tile: Tile | None = None
    thread_tile: Tile | None = None
    lanes: int | str | None = None
    vectors: tuple[int | None, int | None] = (None, None)
    rate: str | None = None

    @property
    def has_its_own_unit(self) -> bool:
        """Whether its `rate` stands for one that takes whole tiles, such as a matrix unit."""
        return self.rate not in (None, "compute_rate")


class Products(NamedTuple):
    """Of a function."""

    products: tuple[Product, ...]  # with `is_kept` for those that are added to something
    folded: float  # the operations that belong to them: multiplies, adds and casts
    mixed: frozenset[int]  # the arguments of which a thread reads values that are not its own


def _is_count(number: Any) -> bool:
    return isinstance(number, int | np.integer) and not isinstance(number, bool) and int(number) > 0


def require_vector(vector: Any) -> None:
    if not (vector is None or (_is_count(vector) and int(vector).bit_count() == 1)):
        raise InputError(f"vector is the bytes that a thread moves at once, such as 4 or 16, not {vector!r:.40}")


def _tile(name: str, given: Any) -> Tile | None:
    if given is None:
        return None
    sides = tuple(given) if isinstance(given, tuple | list) else (given,)
    if not (1 <= len(sides) <= 2 and all(map(_is_count, sides))):
        raise InputError(f"{name} has a whole number for each axis of the product, as in (64, 32), not {given!r:.40}")
    return int(sides[0]), int(sides[1]) if sides[1:] else 1


def tiling_of(unit: Any, warp_tile: Any, thread_tile: Any, lanes: Any, vector: Any, rate: str | None) -> Tiling:
    if unit is not None and unit not in _UNITS:
        raise unknown("unit", unit, _UNITS)
    if lanes is not None and lanes not in LANES:
        raise InputError(f"lanes is an axis of the product's result, 0 or 1, or else 'k', not {lanes!r:.40}")
    if unit in UNITS_OF_MATRICES and not (thread_tile is None and lanes is None):
        raise InputError(f"{unit} deals a warp's tile to its threads by itself, so it takes no thread_tile or lanes")
    vectors = tuple(vector) if isinstance(vector, tuple | list) and len(vector) == 2 else (vector, vector)
    for one in vectors:
        require_vector(one)
    of_a_warp, of_a_thread = _tile("warp_tile", warp_tile), _tile("thread_tile", thread_tile)
    if of_a_warp and of_a_thread and (of_a_thread[0] > of_a_warp[0] or of_a_thread[1] > of_a_warp[1]):
        raise InputError(f"the thread_tile {of_a_thread} does not fit in the warp_tile {of_a_warp}")
    return Tiling(unit, of_a_warp, of_a_thread, lanes, (vectors[0], vectors[1]), rate)
