"""The forms of ggml's MUL_MAT and MUL_MAT_ID."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from math import lcm, prod
from typing import Any

import numpy as np

from kernelbook.design.ops.arrays import held, in_its_type, require_shapes
from kernelbook.design.ops.form import WRONG_VALUE, Example, Expected, Form, Given, Precision, Side, value_by_value
from kernelbook.design.ops.routing import typical_ids
from kernelbook.errors import InputError
from kernelbook.ops import mul_mat_id, reference
from kernelbook.ops.arguments import as_array, require_range
from kernelbook.ops.mul_mat import mul_mat
from kernelbook.ops.weights import DTYPES, Weight, as_weight, dequantize, quantize
from kernelbook.shapes import BLOCKS, MulMat, MulMatId, is_quantised
from kernelbook.sim.operands import Operand, Steering, Tensor

_MAGNITUDE = 32  # activations are so many times too large or too small for a fixed scale, and their sums still fit f16
_EXPERTS_LAG = 3  # doublings, in which the tokens of each expert grow


class _Multiplying(Form):
    op: Any
    activations = ("x", "y")

    def _side(self, size: str, grain: int, least_tiles: int) -> Side:
        def resized(extent: int) -> Any:
            return replace(self.op, **{size: extent})

        return Side(getattr(self.op, size), self._axes_of(size), resized, grain, least_tiles)

    def _along_k(self) -> Side:
        return self._side("k", lcm(64, BLOCKS[self.op.weight_type][0], BLOCKS[self.op.activation_type][0]), 16)

    def _activation(self, x: Any) -> tuple[np.ndarray, Any]:
        """As DRAM holds it, and its values."""
        type = self.op.activation_type
        if is_quantised(type):
            rounded = in_its_type(x, type, "the activation")
            return held(rounded), dequantize(rounded)
        x = as_array("the activation", x)
        if type in DTYPES:
            require_range("the activation", x, DTYPES[type])
        return np.asarray(x, np.float32), x

    def _examples(
        self,
        multiply: Callable[..., np.ndarray],
        normal: list[np.ndarray],
        routings: tuple[list[np.ndarray], ...],
        precision: Precision,
    ) -> Iterator[Example]:
        op = self.op

        def example(w: np.ndarray, x: np.ndarray, ids: list[np.ndarray]) -> tuple[Given, np.ndarray]:
            weight = quantize(w, op.weight_type)
            return self.given((weight, x, *ids), {}), multiply(dequantize(weight), self._activation(x)[1], *ids)

        given, expected = example(normal[0], normal[1] / _MAGNITUDE, routings[0])
        yield Example("random inputs, with small activations", given, [Expected(expected, precision.tolerance)])

        # Every type holds these, so a product that is lost or counted twice shows however long k is.
        about = f"weights of ±1 and activations of ±{_MAGNITUDE}"
        about += ", with every token on the same experts" * len(routings[1])
        given, expected = example(np.sign(normal[0]), _MAGNITUDE * np.sign(normal[1]), routings[1])
        rounded = np.abs(expected) + _MAGNITUDE * op.k**0.5 * is_quantised(op.weight_type)
        slack = _MAGNITUDE * WRONG_VALUE + 2 * precision.roundoff * rounded
        yield Example(about, given, [value_by_value(expected, slack, precision)])


def _require_arrays(arrays: tuple[Any, ...], options: dict[str, Any], count: int, rule: str) -> None:
    if options:
        raise InputError(f"a matrix product takes no options, and was given {', '.join(options)}")
    if len(arrays) != count:
        raise InputError(f"{rule}, not {len(arrays)} arrays")


class Product(_Multiplying):
    def __init__(self, op: MulMat, batched: bool) -> None:
        def tensor(name: str, slices: int, sizes: tuple[str, str], type: str) -> Tensor:
            shape = (slices,) * batched + tuple(getattr(op, size) for size in sizes)
            return Tensor(name, shape, type, is_transposed=name in op.transposed, sizes=("",) * batched + sizes)

        self.op = op
        self.tensors = [
            tensor("w", prod(op.batch), ("rows", "k"), op.weight_type),
            tensor("x", op.slices, ("tokens", "k"), op.activation_type),
            tensor("y", op.slices, ("tokens", "rows"), op.result_type)._replace(is_result=True),
        ]

    def sides(self) -> dict[Any, Side]:
        op = self.op
        return {
            "rows": self._side("rows", 64, 3)._replace(resized=lambda size: replace(op, rows=size, parts=())),
            "tokens": self._side("tokens", 32, 3),
            "batch": Side(op.batch[0], {}, lambda size: replace(op, batch=(size, op.batch[1])), 1, 2),
            "k": self._along_k(),
        }

    def _shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Of the weight and the activation, as ggml has them."""
        op = self.op
        slices = tuple(batch * repeat for batch, repeat in zip(op.batch, op.repeat, strict=True))
        return (*op.batch[::-1], op.rows, op.k), (*slices[::-1], op.tokens, op.k)

    def given(self, arrays: tuple[Any, ...], options: dict[str, Any]) -> Given:
        op = self.op
        _require_arrays(arrays, options, 2, "MUL_MAT takes a weight and an activation")
        w = as_weight(arrays[0])
        x = arrays[1] if isinstance(arrays[1], Weight) else as_array("the activation", arrays[1])
        wanted = [shape[-2:] if op.slices == 1 else shape for shape in self._shapes()]
        require_shapes({"weight": wanted[0], "activation": wanted[1]}, w.shape, x.shape)
        stored, x = self._activation(x)
        w = in_its_type(w, op.weight_type)
        leading = (1,) * (len(w.shape) - x.ndim) + x.shape[:-1]
        return Given({"w": held(w), "x": stored}, {"y": (*leading, op.rows)}, partial(mul_mat, w, x))

    def examples(self, precision: Precision) -> Iterator[Example]:
        random = np.random.default_rng(0)
        normal = [random.standard_normal(shape, np.float32) for shape in self._shapes()]
        return self._examples(reference.mul_mat, normal, ([], []), precision)


class Experts(_Multiplying):
    def __init__(self, op: MulMatId) -> None:
        self.op = op
        inputs, touched = op.inputs // op.tokens, op.touched / op.experts
        self.tensors = [
            Tensor("w", (op.experts, op.rows, op.k), op.weight_type, in_use=touched, sizes=("experts", "rows", "k")),
            Tensor("x", (op.tokens, inputs, op.k), op.activation_type, sizes=("tokens", "", "k")),
            Tensor("ids", (op.tokens, op.used), "i32", steering=Steering(partial(typical_ids, op))),
            Tensor("y", (op.tokens, op.used, op.rows), "f32", is_result=True, sizes=("tokens", "", "rows")),
        ]

    def sides(self) -> dict[Any, Side]:
        return {
            "rows": self._side("rows", 64, 3),
            "tokens": self._side("tokens", 32, 3),
            "experts": self._side("experts", 1, 2 * self.op.used)._replace(lag=_EXPERTS_LAG),
            "k": self._along_k(),
        }

    def needed(self, consulted: set[str]) -> list[Operand]:
        w, x, *_ = map(Operand, self.tensors)
        experts = np.unique(typical_ids(self.op))
        return [w.seen_by(experts, True)[experts], x]

    def given(self, arrays: tuple[Any, ...], options: dict[str, Any]) -> Given:
        _require_arrays(arrays, options, 3, "MUL_MAT_ID takes the experts, an activation and ids")
        activation = arrays[1]
        w, x, ids = mul_mat_id.checked(
            arrays[0], dequantize(activation) if isinstance(activation, Weight) else activation, arrays[2]
        )
        *wanted, result = (tensor.shape for tensor in self.tensors)
        require_shapes(
            dict(zip(["weight", "activation", "array of ids"], wanted, strict=True)), w.shape, x.shape, ids.shape
        )
        stored, x = self._activation(activation if isinstance(activation, Weight) else x)
        w = in_its_type(w, self.op.weight_type)
        arrays_held = {"w": held(w), "x": stored, "ids": np.asarray(ids, np.int32)}
        return Given(arrays_held, {"y": result}, partial(mul_mat_id.mul_mat_id, w, x, ids))

    def examples(self, precision: Precision) -> Iterator[Example]:
        op, random = self.op, np.random.default_rng(0)
        spread = random.random((op.tokens, op.experts)).argsort()[:, : op.used]
        crowded = op.experts - 1 - random.random((op.tokens, op.used)).argsort()
        normal = [random.standard_normal(tensor.shape, np.float32) for tensor in self.tensors[:2]]
        return self._examples(reference.mul_mat_id, normal, ([spread], [crowded]), precision)
