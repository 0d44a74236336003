"""`kb.run`: a plan's steps, done one by one on simulated memories. What nothing has written reads as NaN."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from kernelbook.design.generic import incoherent_line
from kernelbook.design.kernel import Kernel
from kernelbook.design.ops.form import Given
from kernelbook.design.ops.forms import form_of
from kernelbook.design.origin import KernelError, failing_line, reworded
from kernelbook.design.plan import Cost, Plan, require_plan
from kernelbook.design.preparing import waves_of
from kernelbook.design.stepping import steps_to_run
from kernelbook.design.values import DTYPES, decoded, encoded
from kernelbook.errors import InputError
from kernelbook.shapes import MulMat, is_integer
from kernelbook.sim.buffers import BYTES, TYPES, Memory, Part, is_in_blocks, size_of, values_in
from kernelbook.sim.checker import unlucky_order
from kernelbook.sim.operands import Axis, Operand, Tensor, spread
from kernelbook.sim.steps import Access, Pipeline, Step

_UNWRITTEN = 0xFF  # NaN in every float type
_NOBODY = -1
_EARLIER = -2  # a pass before this one, or else the caller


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
        if is_in_blocks(part.type):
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
    """The operands, the results and the workspace. A block format is kept as bytes, and rounded floats as f32.

    A value has a first axis for the blocks, if its window differs by block.
    """

    def __init__(self, given: Mapping[str, np.ndarray], tensors: Sequence[Tensor], line: int) -> None:
        """`line` is the bytes of a cache line if the caches are incoherent, and else 0."""
        written = {one.name: _at_the_start(one, given) for one in tensors if one.is_result}
        self.arrays = {**given, **written}
        self.writers = {
            name: np.full(array.size, _EARLIER if name in given else _NOBODY, np.int32)
            for name, array in written.items()
        }
        self.line = line
        self.cleared: set[str] = set()  # by a launch of their own, for a reduction

    def end_pass(self) -> None:
        for writers in self.writers.values():
            writers[writers != _NOBODY] = _EARLIER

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
        array, writers = self.arrays[window.name].reshape(-1), self.writers[window.name]
        axes = list(window.axes())
        axes[-1] = _in_bytes(axes[-1], window)
        places = [axis.places() for axis in axes]
        column = (-1,) + (1,) * len(axes)
        stored_shape = array.reshape(*window.tensor.shape[:-1], -1).shape
        address = sum(
            spread(own, number, len(axes)) * prod(stored_shape[number + 1 :]) for number, own in enumerate(places)
        )
        values = np.asarray(values if is_in_blocks(window.type) else encoded(values, window.type), array.dtype)
        shape = tuple(axis.length for axis in axes if axis.is_kept)
        if values.shape[values.ndim - len(shape) :] != shape:
            raise InputError(f"a value of shape {values.shape} does not fit a window of shape {shape}")
        values = values.reshape(-1, *(axis.length for axis in axes))
        is_real = _in_range(axes, places) & np.reshape(window.active, column)
        everything = np.broadcast_arrays(address, values, np.reshape(window.workers, column), is_real)
        address, values, worker = (own[everything[-1]] for own in everything[:-1])
        if window.store == "added":
            self.cleared.update([window.name] * (not window.tensor.is_from_a_pass))
            if window.name in self.cleared:
                array[address[writers[address] == _NOBODY]] = 0
            np.add.at(array, address, values)
        else:
            array[address] = values
        writers[address] = worker
        if self.line and window.store == "cached":
            line = self.line if is_in_blocks(window.type) else values_in(self.line, window.type)
            _write_back(array, writers, address, worker, line)

    def result(self, tensor: Tensor) -> np.ndarray:
        return np.asarray(decoded(self.arrays[tensor.name], tensor.type))


def _at_the_start(tensor: Tensor, given: Mapping[str, np.ndarray]) -> np.ndarray:
    shape, dtype = tensor.shape, np.dtype(DTYPES.get(tensor.type, np.uint8) if is_integer(tensor.type) else np.float32)
    if is_in_blocks(tensor.type):
        shape, dtype = (*shape[:-1], size_of(shape[-1:], tensor.type)), np.dtype(np.uint8)
    return np.array(given[tensor.name], dtype) if tensor.is_in_place else np.full(shape, _unwritten(dtype))


def _write_back(array: np.ndarray, writers: np.ndarray, stored: np.ndarray, workers: np.ndarray, line: int) -> None:
    """The last worker to store into a line writes all of it back, without what others have stored there."""
    lines, last = np.unique(stored[::-1] // line, return_index=True)
    address = np.minimum(lines[:, None] * line + np.arange(line), len(array) - 1)
    is_lost = (writers[address] != workers[::-1][last, None]) & (writers[address] != _EARLIER)
    array[address[is_lost]] = _unwritten(array.dtype)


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
Results = tuple[jax.Array, ...]


def run(plan: Plan, *arrays: Any, **options: Any) -> Any:
    """The op's result from the op's arguments, computed step by step as the device would. Several come as a tuple.

    The steps run in an unlucky legal order, so that a plan with a missing wait gives a wrong answer.
    """
    require_plan(plan)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((arrays, options), _is_list)):
        raise InputError("kb.run takes concrete arrays; use kb.mul_mat and the other ops under jit, vmap or grad")
    (results,) = run_in_orders(plan, form_of(plan.op).given(arrays, options), [unlucky_order])
    return results if len(results) > 1 else results[0]


def _is_list(value: Any) -> bool:
    return isinstance(value, list)


def run_in_orders(plan: Plan, given: Given, orders: Sequence[Order]) -> list[Results]:
    maker = plan.made_by
    if isinstance(maker, Kernel):
        pipelines = [steps_to_run(one, given) for one in maker._its_passes]
        return [_results(maker, given, pipelines, order) for order in orders]
    if isinstance(plan.op, MulMat) and plan.op.parts and maker.parts:
        return _side_by_side(maker, given, orders)
    if not maker.runs_as:
        refusals = [f"{kernel} was refused: {reason}" for kernel, reason in plan.refused]
        raise InputError(f"there is no device kernel to run: {'; '.join([*refusals, plan.reason])}")
    return [(given.call(implementation=maker.runs_as).reshape(given.result_shapes["y"]),)] * len(orders)


def _side_by_side(cost: Cost, given: Given, orders: Sequence[Order]) -> list[Results]:
    """Each part multiplies the activation by the next rows of the weight."""
    results = []
    w = given.arrays["w"]
    for part in cost.parts:
        own, w = w[..., : part.op.rows, :], w[..., part.op.rows :, :]
        shapes = {"y": (*given.result_shapes["y"][:-1], part.op.rows)}
        results.append(
            run_in_orders(part, given._replace(arrays={**given.arrays, "w": own}, result_shapes=shapes), orders)
        )
    return [(jnp.concatenate([y for (y,) in pieces], axis=-1),) for pieces in zip(*results, strict=True)]


def _results(kernel: Kernel, given: Given, pipelines: Sequence[Pipeline], order: Order) -> Results:
    tensors = {tensor.name: tensor for tensor in (*kernel._its_tensors, *kernel._its_workspace)}
    dram = Dram(given.arrays, list(tensors.values()), incoherent_line(kernel.device, kernel._hardware))
    for one, pipeline in zip(kernel._its_passes, pipelines, strict=True):
        machine = _Machine(one, pipeline.steps, dram)
        for step in order(pipeline):
            try:
                machine.take(step)
            except Exception as error:
                raise KernelError(f"{failing_line(error) or step.origin}: {reworded(error)}") from error
        dram.end_pass()
    return tuple(
        jax.device_put(dram.result(tensors[name]).reshape(shape)) for name, shape in given.result_shapes.items()
    )


class _Machine:
    """For one pass, which finds nothing in the local memories."""

    def __init__(self, kernel: Kernel, steps: Iterable[Step], dram: Dram) -> None:
        self.dram = dram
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
            is_to_be_quantised = is_in_blocks(access.type) and np.asarray(result).dtype != np.uint8
            self._holder(access).write(access, encoded(result, access.type) if is_to_be_quantised else result)
