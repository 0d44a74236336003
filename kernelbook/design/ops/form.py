"""A form is all that the frame knows of an op. ggml's three and a user's own differ only in theirs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from math import inf
from typing import Any, NamedTuple

import numpy as np

from kernelbook.shapes import BigOp
from kernelbook.sim.operands import Operand, Tensor


class Softmax(NamedTuple):
    """The numbers that attention takes beside its arrays."""

    scale: float
    max_bias: float
    logit_softcap: float
    mask_per_head: bool = False


class Given(NamedTuple):
    """What a kernel is run on. Each array is as DRAM holds it, so a quantised one is rows of bytes."""

    arrays: Mapping[str, Any]
    result_shapes: Mapping[str, tuple[int, ...]]  # as the caller expects them
    call: Callable[..., Any]  # the op on arrays, with these as its arguments
    softmax: Softmax | None = None


class Side(NamedTuple):
    """A size along which the op can shrink or grow."""

    size: int
    axes: dict[str, int]  # by operand
    resized: Callable[[int], BigOp]
    grain: int  # of tiles that the windows do not show, such as those within a function. 1 if it is not cut into any
    least_tiles: int
    lag: int = 0  # doublings of the other sides, before it grows too


class Precision(NamedTuple):
    roundoff: float  # of one value, as a fraction of it
    tolerance: float  # the NMSE that a right kernel stays under


ROUGHEST = 5e-4  # ggml's limit on the NMSE. With a tolerance above it, no value is tested by itself
WRONG_VALUE = 0.4  # where a mistake moves a value by about 1


class Expected(NamedTuple):
    """Of one result."""

    values: np.ndarray
    tolerance: float
    slack: Any = inf  # how far each value may be off


def value_by_value(values: np.ndarray, slack: Any, precision: Precision) -> Expected:
    """For inputs that rounding hardly touches."""
    return Expected(values, precision.tolerance) if precision.tolerance > ROUGHEST else Expected(values, inf, slack)


class Example(NamedTuple):
    about: str
    given: Given
    expected: Sequence[Expected]


class Form(ABC):
    tensors: list[Tensor]  # in the order of a body's arguments
    activations: Sequence[str]  # the operands and results that pass between a model's ops
    softmax: Softmax | None = None

    @abstractmethod
    def sides(self) -> dict[Any, Side]:
        """By size. The last is the one that is summed over."""

    @abstractmethod
    def given(self, arrays: tuple[Any, ...], options: dict[str, Any]) -> Given:
        """From the arguments of `kb.run`."""

    @abstractmethod
    def examples(self, precision: Precision) -> Iterator[Example]:
        """Ordinary inputs, and then some that are chosen to show the usual mistakes. The reference is in float64."""

    def needed(self, consulted: set[str]) -> list[Operand]:
        """Windows of all that a kernel must read, if it has `consulted` the known values of these operands."""
        inputs = [one for one in self.tensors if one.in_use and not one.is_result]
        return [Operand(tensor) for tensor in inputs if tensor.name not in consulted]

    def _axes_of(self, size: Any) -> dict[str, int]:
        cut = [tensor for tensor in self.tensors if size in tensor.sizes and not tensor.steering]
        return {tensor.name: tensor.sizes.index(size) for tensor in cut}
