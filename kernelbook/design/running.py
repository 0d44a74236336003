"""`kb.run`: a plan's steps, done one by one on simulated memories. What nothing has written reads as NaN."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from kernelbook.design import arguments
from kernelbook.design.generic import incoherent_line
from kernelbook.design.kernel import Kernel
from kernelbook.design.operands import Given
from kernelbook.design.origin import KernelError, failing_line, reworded
from kernelbook.design.plan import Cost, Plan, require_plan
from kernelbook.design.preparing import waves_of
from kernelbook.design.stepping import steps_to_run
from kernelbook.design.tracing import DTYPES
from kernelbook.errors import InputError
from kernelbook.shapes import F32, MulMat
from kernelbook.sim.buffers import BYTES, TYPES, Memory, Part, size_of
from kernelbook.sim.checker import unlucky_order
from kernelbook.sim.operands import Axis, Operand, spread
from kernelbook.sim.steps import Access, Pipeline, Step

_UNWRITTEN = 0xFF  # NaN in every float type
_NOBODY = -1


class LocalMemory:
    """Every buffer is a view of one array of bytes, so two that overlap really overwrite each other.

    A value has a first axis for the copies of the memory, unless all blocks share a single one.
    """

    def __init__(self, memory: Memory, blocks: int, used: int) -> None:
        self.is_shared = memory.count == 1
        self.bytes = np.full((memory.count or blocks, min(memory.size, used)), _UNWRITTEN, np.uint8)

    def _view(self, part: Part) -> np.ndarray:
        """A part that runs off the end reads as NaN, and keeps nothing."""
        shape, strides = part.shape, part.strides
        if TYPES[part.type][0] > 1:
            shape, strides = (*shape[:-1], size_of(shape[-1:], part.type)), (*strides[:-1], 1)
        dtype = DTYPES.get(part.type, np.uint8)
        copies, size = self.bytes.shape
        if part.start < 0 or part.stop > size:
            view = np.full((copies, part.size), _UNWRITTEN, np.uint8).view(dtype).reshape(copies, *shape)
        else:
            view = np.ndarray((copies, *shape), dtype, self.bytes, part.start, (size, *strides))
        return view[0, ...] if self.is_shared else view

    def read(self, part: Part) -> np.ndarray:
        """A copy, because JAX may still be reading it when a later step writes."""
        return self._view(part).copy()

    def write(self, part: Part, values: Any) -> None:
        """A part that is only bytes takes the bytes of any array that fits, at the start of each of its rows."""
        view = self._view(part)
        values = np.asarray(values)
        if part.type == BYTES:
            values = np.ascontiguousarray(values).reshape(*view.shape[:-1], -1).view(np.uint8)
            view = view[..., : values.shape[-1]]
        if self.is_shared and values.ndim > view.ndim and len(values) > 1:
            memory = part.buffer.memory
            raise InputError(
                f"all blocks share {memory}, so {part.buffer.name} cannot hold values that differ by block"
            )
        with np.errstate(over="ignore"):
            view[...] = values


class Dram:
    """The operands and the result. A value has a first axis for the blocks, if its window differs by block."""

    def __init__(self, arrays: Mapping[str, np.ndarray], result_size: int, line: int) -> None:
        """`line` is the bytes of a cache line if the caches are incoherent, and else 0."""
        self.arrays = arrays
        self.result = np.full(result_size, np.nan, np.float32)
        self.writer = np.full(result_size, _NOBODY, np.int32)
        self.line = line // F32

    def read(self, window: Operand) -> np.ndarray:
        array = self.arrays[window.name].reshape(*window.tensor.shape[:-1], -1)
        axes = list(window.axes())
        axes[-1] = _in_bytes(axes[-1], window)
        is_in_range = not any(np.any(axis.outside()) for axis in axes)
        places = [axis.places() for axis in axes]
        grid = [spread(own, number, len(axes)) for number, own in enumerate(places)]
        if is_in_range and axes[-1].listed is None:  # whole rows at a time, which is much quicker
            rows = sliding_window_view(array, axes[-1].length, axis=-1)
            values = rows[(*(own[..., 0] for own in grid[:-1]), grid[-1][..., 0])]
        else:
            values = array[tuple(own.clip(0, extent - 1) for own, extent in zip(grid, array.shape, strict=True))]
            beyond = np.zeros(1, array.dtype) if window.is_masked else _unwritten(array.dtype)
            values = np.where(_in_range(axes, places), values, beyond)
        if not np.all(window.active):
            values = np.where(np.reshape(window.active, (-1,) + (1,) * len(axes)), values, np.zeros(1, array.dtype))
        elif len(values) == 1 and not any(axis.by_worker for axis in axes):
            return values.reshape([axis.length for axis in axes if axis.is_kept])
        return values.reshape(len(values), *(axis.length for axis in axes if axis.is_kept))

    def write(self, window: Operand, values: Any) -> None:
        axes = window.axes()
        places = [axis.places() for axis in axes]
        column = (-1,) + (1,) * len(axes)
        address = sum(
            spread(own, number, len(axes)) * prod(window.tensor.shape[number + 1 :])
            for number, own in enumerate(places)
        )
        with np.errstate(over="ignore"):
            values = np.asarray(values).astype(DTYPES[window.type]).astype(np.float32)
        if values.shape[values.ndim - len(window.shape) :] != window.shape:
            raise InputError(f"a value of shape {values.shape} does not fit a window of shape {window.shape}")
        values = values.reshape(-1, *(axis.length for axis in axes))
        is_real = _in_range(axes, places) & np.reshape(window.active, column)
        everything = np.broadcast_arrays(address, values, np.reshape(window.workers, column), is_real)
        address, values, worker = (array[everything[-1]] for array in everything[:-1])
        if window.store == "added":
            self.result[address[self.writer[address] == _NOBODY]] = 0
            np.add.at(self.result, address, values)
        else:
            self.result[address] = values
        self.writer[address] = worker
        if self.line and window.store == "cached":
            self._write_back(address // self.line, worker)

    def _write_back(self, lines: np.ndarray, workers: np.ndarray) -> None:
        """The last worker to store into a line writes all of it back, without what others have stored there."""
        lines, last = np.unique(lines[::-1], return_index=True)
        address = np.minimum(lines[:, None] * self.line + np.arange(self.line), len(self.result) - 1)
        self.result[address[self.writer[address] != workers[::-1][last, None]]] = np.nan


def _unwritten(dtype: np.dtype) -> np.ndarray:
    return np.full(dtype.itemsize, _UNWRITTEN, np.uint8).view(dtype)


def _in_range(axes: Sequence[Axis], places: Sequence[np.ndarray]) -> Any:
    is_in_range: Any = True
    for number, (axis, own) in enumerate(zip(axes, places, strict=True)):
        is_in_range = is_in_range & spread(axis.in_range(own), number, len(axes))
    return is_in_range


def _in_bytes(axis: Axis, window: Operand) -> Axis:
    """The last axis of a block format, whose rows are held as bytes."""
    values, size = TYPES[window.type]
    if values == 1:
        return axis
    window.require_whole_blocks()
    first, length, low, high = (number // values * size for number in (axis.first, axis.length, axis.low, axis.high))
    return Axis(first, length, low, high)


Order = Callable[[Pipeline], Iterable[Step]]


def run(plan: Plan, *arrays: Any, **options: Any) -> jax.Array:
    """The op's result from the op's arguments, computed step by step as the device would.

    The steps run in an unlucky legal order, so that a plan with a missing wait gives a wrong answer.
    """
    require_plan(plan)
    return run_in_orders(plan, arguments.given(plan.op, arrays, options), [unlucky_order])[0]


def run_in_orders(plan: Plan, given: Given, orders: Sequence[Order]) -> list[jax.Array]:
    maker = plan.made_by
    if isinstance(maker, Kernel):
        pipeline = steps_to_run(maker, given)
        return [_result(maker, given, pipeline, order) for order in orders]
    if isinstance(plan.op, MulMat) and plan.op.parts and maker.parts:
        return _side_by_side(maker, given, orders)
    if not maker.runs_as:
        refusals = [f"{kernel} was refused: {reason}" for kernel, reason in plan.refused]
        raise InputError(f"there is no device kernel to run: {'; '.join([*refusals, plan.reason])}")
    return [given.call(implementation=maker.runs_as).reshape(given.result_shape)] * len(orders)


def _side_by_side(cost: Cost, given: Given, orders: Sequence[Order]) -> list[jax.Array]:
    """Each part multiplies the activation by the next rows of the weight."""
    results = []
    w = given.arrays["w"]
    for part in cost.parts:
        assert isinstance(part.op, MulMat)
        own, w = w[..., : part.op.rows, :], w[..., part.op.rows :, :]
        shape = (*given.result_shape[:-1], part.op.rows)
        results.append(
            run_in_orders(part, given._replace(arrays={**given.arrays, "w": own}, result_shape=shape), orders)
        )
    return [jnp.concatenate(pieces, axis=-1) for pieces in zip(*results, strict=True)]


def _result(kernel: Kernel, given: Given, pipeline: Pipeline, order: Order) -> jax.Array:
    machine = _Machine(kernel, pipeline.steps, given)
    for step in order(pipeline):
        try:
            machine.take(step)
        except Exception as error:
            raise KernelError(f"{failing_line(error) or step.origin}: {reworded(error)}") from error
    return jax.device_put(machine.dram.result.reshape(given.result_shape))


class _Machine:
    def __init__(self, kernel: Kernel, steps: Iterable[Step], given: Given) -> None:
        self.dram = Dram(given.arrays, prod(given.result_shape), incoherent_line(kernel.device, kernel._hardware))
        used = {memory.name: 0 for memory in kernel.places}
        for part in (access for step in steps for access in step.reads + step.writes if isinstance(access, Part)):
            used[part.buffer.memory] = max(used[part.buffer.memory], part.stop)
        blocks = waves_of(kernel)[0]
        self.local = {memory.name: LocalMemory(memory, blocks, used[memory.name]) for memory in kernel.places}

    def _holder(self, access: Access) -> Any:
        return self.local[access.buffer.memory] if isinstance(access, Part) else self.dram

    def take(self, step: Step) -> None:
        if not (step.writes or step.does):
            return
        values = [self._holder(access).read(access) for access in step.reads + step.writes[: step.updates]]
        results = step.does(*values) if step.does else tuple(values)
        if not isinstance(results, tuple):
            results = () if results is None else (results,)
        if len(results) != len(step.writes):
            raise ValueError(f"the step {step.kind!r} gives {len(results)} value(s) for {len(step.writes)} place(s)")
        for access, result in zip(step.writes, results, strict=True):
            self._holder(access).write(access, result)
