"""The form of a user's `Op`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from math import lcm
from typing import Any

import numpy as np

from kernelbook.design.ops.arrays import held, in_its_type
from kernelbook.design.ops.form import Example, Form, Given, Precision, Side
from kernelbook.design.ops.op import Size
from kernelbook.design.ops.references import examples_of
from kernelbook.design.values import DTYPES
from kernelbook.errors import InputError, unknown
from kernelbook.ops.arguments import as_numbers, holds_integers
from kernelbook.ops.weights import Weight
from kernelbook.shapes import BLOCKS, is_integer
from kernelbook.sim.operands import Operand, Tensor

_HEAD = 128  # up to this, a size is a count or a head's, and is not cut into tiles
# Each has a value that is in step with no tile, and then rounder ones for kernels that refuse that.
_LONG = ((1100, 1120, 1280, 1024), (203, 300, 288, 256), (2336, 2304, 2048))
_SHORT = ((3, 2), (37, 38, 40, 96, 64))


class Stated(Form):
    def __init__(self, op: Any) -> None:
        self.op = op
        self.tensors = list(op.tensors.values())
        self._inputs: list[Tensor] = op.traced.inputs
        self.activations = [tensor.name for tensor in op.traced.activations]

    def needed(self, consulted: set[str]) -> list[Operand]:
        """What known values steer a kernel past cannot be told from what it forgets. `verify` shows that."""
        windows = [] if consulted & self._of_masks() else super().needed(consulted)
        return [window for window in windows if window.name not in self.op.traced.picked]

    def _of_masks(self) -> set[str]:
        """The operands with sample values that are no ids."""
        return {one.name for one in self._inputs if one.steering} - self.op.traced.ids

    def _block_of(self, size: Size) -> int:
        return lcm(*(BLOCKS[one.type][0] for one in self.tensors if one.sizes[-1] == size))

    def sides(self) -> dict[Any, Side]:
        sides = {}
        last_axes = [one.sizes[-1] for one in self._inputs]
        for size, extent in self.op.sizes.items():
            is_tiled = extent > _HEAD or size == "tokens"
            if is_tiled or (isinstance(size, str) and size not in last_axes):
                grain = lcm(self._block_of(size), 32 if size == "tokens" else 64) if is_tiled else 1
                resized = partial(self.op.with_size, size)
                sides[size] = Side(extent, self._axes_of(size), resized, grain, 3 if is_tiled else 2)
        summed = next((size for size in last_axes if size in sides), None)
        if summed is not None:
            sides[summed] = sides.pop(summed)._replace(least_tiles=16)
        return sides

    def awkward(self, is_taken: Callable[[Any], bool]) -> Iterator[Any]:
        """The op with other values for the sizes that it names, where its function and a kernel take those."""
        named = [(size, extent) for size, extent in self.op.sizes.items() if isinstance(size, str)]
        for turn in range(len(_SHORT) + 1 if named else 0):
            op = self.op
            for number, (size, extent) in enumerate(named):
                if extent > _HEAD and size != "tokens":
                    extents: Sequence[int] = _LONG[(turn + number) % len(_LONG)]
                else:
                    extents = _SHORT[turn] if turn < len(_SHORT) else [1] * (size == "tokens")
                op = next(filter(is_taken, _resized(op, size, extents)), op)
            yield op

    def given(self, arrays: tuple[Any, ...], options: dict[str, Any]) -> Given:
        """Operands that have sample values may be left out."""
        names = [one.name for one in self._inputs]
        for name in options.keys() - names[len(arrays) :]:
            raise unknown("operand", name, names[len(arrays) :])
        values = {one.name: one.steering.values() for one in self._inputs if one.steering}
        values |= dict(zip(names, arrays, strict=False)) | options
        if len(arrays) > len(names) or len(values) < len(names):
            raise InputError(f"{self.op.name} takes {', '.join(names)}, and was given {len(arrays) + len(options)}")
        return self._given({one.name: _held(one, values[one.name]) for one in self._inputs})

    def _given(self, stored: Mapping[str, np.ndarray]) -> Given:
        return Given(stored, {name: self.op.tensors[name].shape for name in self.op.traced.results}, self.op.call)

    def examples(self, precision: Precision) -> Iterator[Example]:
        for trial, expected in examples_of(self.op, precision):
            yield Example(trial.about, self._given(trial.stored), expected)


def _resized(op: Any, size: Size, extents: Sequence[int]) -> Iterator[Any]:
    for extent in extents:
        try:
            yield op.with_size(size, extent)
        except InputError:  # its function or its types need another
            continue


def _held(tensor: Tensor, value: Any) -> np.ndarray:
    value = value if isinstance(value, Weight) else as_numbers(tensor.name, value)
    if [extent for extent in value.shape if extent > 1] != [extent for extent in tensor.shape if extent > 1]:
        raise InputError(f"the plan is for a {tensor.shape} {tensor.name}, not {value.shape}")
    if is_integer(tensor.type):
        if isinstance(value, Weight) or not holds_integers(value):
            raise InputError(f"{tensor.name} is {tensor.type}, so it takes whole numbers")
        return np.asarray(value, DTYPES[tensor.type]).reshape(tensor.shape)
    rows = value if isinstance(value, Weight) else value.reshape(-1, tensor.shape[-1])
    return held(in_its_type(rows, tensor.type, tensor.name)).reshape(*tensor.shape[:-1], -1)
