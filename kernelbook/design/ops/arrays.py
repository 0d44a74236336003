"""The arguments of `kb.run`, checked against an op's shapes and types."""

from typing import Any

import numpy as np

from kernelbook.errors import InputError
from kernelbook.ops.weights import DTYPES, TYPES, Weight, as_weight, converted, stored_rows


def in_its_type(value: Any, type: str, name: str = "the weight") -> Weight:
    """A plain array is converted. One that is already quantised is never quantised again to another format."""
    if type not in TYPES:
        raise InputError(f"a plan for {type} can be costed but not run: kb.run takes {', '.join(TYPES)}")
    if isinstance(value, Weight) and value.type != type and not {value.type, type} & set(DTYPES):
        raise InputError(f"the plan is for {type}, and {name} is {value.type}")
    return converted(as_weight(value, name), type, name)


def held(w: Weight) -> np.ndarray:
    """As DRAM holds it."""
    return np.asarray(w.stored) if w.type in DTYPES else stored_rows(w)


def require_shapes(wanted: dict[str, tuple[int, ...]], *given: tuple[int, ...]) -> None:
    """Leading axes of one may be left out."""
    for shape, own in zip(wanted.values(), given, strict=True):
        if len(own) < 2 or (1,) * (4 - len(own)) + own != (1,) * (4 - len(shape)) + shape:
            shapes = " and ".join(f"a {shape} {name}" for name, shape in wanted.items())
            raise InputError(f"the plan is for {shapes}, not {' and '.join(map(str, given))}")
