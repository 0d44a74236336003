"""An engine takes steps one after another. Each call adds a step with its arithmetic, its ranges and its cost.

Unpacking codes is assumed to cost a quarter as much as decoding values, and quantising twice as much.
On a device with no warps, each worker holds as many blocks as fit in its local memory, and they run in lockstep. One
engine's loads overlap their latencies.
"""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from math import inf
from types import CodeType
from typing import Any

import numpy as np

from kernelbook.design.block import Block
from kernelbook.design.generic import Price, Team
from kernelbook.design.origin import Line
from kernelbook.design.tiling import require_vector, tiling_of
from kernelbook.device.device import UNITS
from kernelbook.errors import InputError
from kernelbook.sim.buffers import REGISTERS, AsCodes, Part, is_in_blocks
from kernelbook.sim.operands import Operand
from kernelbook.sim.steps import AMOUNTS, IN_FLIGHT, NO_WORK, Access, Work, bad_amount, require_work

# The code of every engine's methods, by its id, which is quicker to hash. A step's line is the one that calls them.
_OF_ENGINES: dict[int, CodeType] = {}
_PLACES = (Part, Operand)


class Engine:
    """One of a block's units that work side by side, such as a DMA queue or a core.

    Its steps run in order. Those of two engines run in any order, unless one waits for the other.
    `copy`, `compute` and `reduce` work on any device. A chip's own engine is a subclass whose methods call `step`.
    """

    def __init__(self, block: Block, name: str) -> None:
        if not isinstance(block, Block):
            raise InputError(
                f"an engine is made from the block and a name, as in Engine(block, 'DMA'), not {block!r:.40}"
            )
        self.block = block
        self.name = name
        self.last: int | None = None  # its latest step
        self._parameters = block.device.columns
        self._waits: list[int | None] = []
        block.waiting.append((name, self._waits))
        self._asked: tuple[Any, int] | None = None  # the latest latency, after what it depends on
        self._asks_after: list[int | None] = []  # what a load cannot be asked for before

    def __init_subclass__(cls) -> None:
        _register(cls)

    def wait(self, *steps: int | None) -> None:
        """The engine's next step starts only once these have ended. None is no step."""
        for step in steps:
            if not (step is None or (type(step) is int and 0 <= step < len(self.block.pipeline.steps))):
                raise InputError(f"an engine waits for what copy, compute or step returns, not for {step!r:.60}")
        self._waits += steps

    def step(
        self,
        kind: str,
        work: Work = NO_WORK,
        *,
        traffic: Work = NO_WORK,
        does: Callable[..., Any] | None = None,
        reads: Sequence[Access] = (),
        writes: Sequence[Access] = (),
        updates: Sequence[Part] = (),
    ) -> int:
        """Add a step, and give its number for other engines to wait on.

        It lasts the longer of this worker's `work` and the slowest of all workers' `traffic`, each an amount by
        parameter of the device. `does` gets the values of `reads` and then of `updates`, and gives the values of
        `updates` and then of `writes`. It sees nothing else, so it cannot touch what the checker does not know of.
        """
        for cost in (work, traffic):
            if cost is not NO_WORK:
                require_work(cost, self._parameters)
        return self._add(kind, Price(work, traffic), does, reads, writes, updates)

    def _add(
        self,
        kind: str,
        price: Price,
        does: Callable[..., Any] | None,
        reads: Sequence[Access],
        writes: Sequence[Access],
        updates: Sequence[Part] = (),
        is_queued: bool = False,
    ) -> int:
        """A step that `is_queued` leaves the engine free, and ends before the next that is."""
        if reads or updates or writes:
            _require_sound(reads, updates, writes)
        block, engine, waits = self.block, self.name, self._waits
        pipeline = block.pipeline
        follows: list[int | None] = [self._latency(price.latency)] if price.latency else []
        if block.arriving:
            follows += [self._arrival(one) for one in (*reads, *updates, *writes) if type(one) is Part]
        if is_queued:
            follows.append(pipeline.last_on.get(engine, pipeline.fenced))
            engine = f"{engine}, in flight"
            pipeline.queues.add(engine)
        self.last = pipeline.add(
            kind,
            engine,
            price.work,
            traffic=price.traffic,
            reads=reads,
            writes=(*updates, *writes),
            after=waits + follows,
            does=does,
            updates=len(updates),
            origin=_calling_line(),
            use=price.use,
            synced=tuple(step for step in waits if step is not None) if block.has_threads else None,
            private=price.private,
        )
        if is_queued:  # the engine's next step has the same waits
            waits[:] = _latest_on_each_engine(block, waits)
        else:
            waits.clear()
        return self.last

    def _arrival(self, part: Part) -> int | None:
        """A thread stalls where it first uses a register. Another engine's load also needs a wait, or a barrier."""
        step, engine = self.block.arriving.get(part.buffer.name, (None, ""))
        return step if step is not None and (engine == self.name or step < (self.block.pipeline.fenced or 0)) else None

    def _latency(self, work: Work) -> int:
        """Loads in a row are asked for at once, so they share one."""
        pipeline = self.block.pipeline
        asking = work, pipeline.fenced, self._asks_after
        if not (self._asked and self._asked[0] == asking):
            synced = () if self.block.has_threads else None
            self._asked = asking, pipeline.add("latency", IN_FLIGHT, work, after=self._asks_after, synced=synced)
        return self._asked[1]

    def copy(
        self,
        source: Access,
        *,
        into: Access,
        kind: str | None = None,
        vector: int | None = None,
        asynchronous: bool | None = None,
    ) -> int:
        """Move values between an operand and a buffer, or between buffers. Loads in a row overlap their latencies.

        `vector` is the most bytes that a thread moves at once. After an `asynchronous` copy the engine goes on, so
        wait for it before you use what it wrote. On a GPU, False says that the values pass through registers.
        """
        _require_places(source, into)
        if source.shape != into.shape:
            raise InputError(f"a copy needs equal shapes, and is from {source.shape} into {into.shape}")
        require_vector(vector)
        if asynchronous not in (None, True, False):
            raise InputError(f"asynchronous is True or False, not {asynchronous!r:.40}")
        does = None
        if source.type != into.type:
            does = partial(_decoded, source.type)
        if isinstance(into, Operand):
            kind = kind or "store"
        kind = kind or (f"load {source.name}" if isinstance(source, Operand) else "copy")
        price = self.block.costs.copy(source, into, self._team([source], [into]), vector, asynchronous)
        if isinstance(source, Part):
            price = price._replace(private=(source,))
        if asynchronous and price.stalls:  # the chip cannot: it costs as a plain copy, and is checked as meant
            self._add(kind, price, None, (), ())
            price = Price(stalls=False, private=price.private)
        step = self._add(kind, price, does, [source], [into], is_queued=not price.stalls)
        if not price.stalls and isinstance(into, Part) and into.buffer.memory == REGISTERS:
            self.block.arriving[into.buffer.name] = step, self.name
        return step

    def reduce(self, source: Access, *, into: Operand) -> int:
        """Add each block's values to the result, atomically. Unless a pass has set it, clearing it costs a launch."""
        if not isinstance(into, Operand):
            raise InputError("reduce adds across blocks, so it goes into the result, and not into a buffer")
        if is_in_blocks(into.type):
            raise InputError(f"{into.name} is {into.type}, which nothing can be added to")
        if not (into.tensor.is_from_a_pass or into.tensor.is_in_place):
            self.block.launched_with({"launch": 2})
        return self.copy(source, into=into.stored("added"), kind="reduce")

    def compute(
        self,
        function: Callable[..., Any],
        *arguments: Any,
        into: Access | tuple[Access, ...],
        kind: str | None = None,
        flops: float | None = None,
        rate: str | None = None,
        unit: str | None = None,
        warp_tile: int | tuple[int, ...] | None = None,
        thread_tile: int | tuple[int, ...] | None = None,
        lanes: int | str | None = None,
        vector: int | tuple[int | None, int | None] | None = None,
    ) -> int:
        """Write `function(*arguments)` into a buffer or the result, or into a tuple of them.

        `function` is any JAX function of one block's values, which it gets as f32 if they are quantised, and
        which are rounded to the type of `into`. An argument is a buffer, an operand, the `coded()` form of either, a
        number, or an array that was worked out from `block.index`. The operations are counted from the function,
        unless `flops` is given. `rate` names another parameter than `compute_rate`.
        The rest say how a GPU's threads share out each product in the function, as `docs/designs.md` describes.
        """
        from kernelbook.design.tracing import Bound, traced  # it needs JAX, which checking a device does not

        results = into if isinstance(into, tuple) else (into,)
        _require_places(*results)
        coded = frozenset(number for number, one in enumerate(arguments) if type(one) is AsCodes)
        arguments = tuple(one.of if type(one) is AsCodes else one for one in arguments) if coded else arguments
        reads = [argument for argument in arguments if isinstance(argument, _PLACES)]
        self._require_numbers(arguments, flops, rate)
        tiling = tiling_of(unit, warp_tile, thread_tile, lanes, vector, rate)
        arithmetic = traced(self.block, function, arguments, results, coded)
        has_waited = any(step is not None for step in self._waits)
        team = self._team(reads, results)
        price = self.block.costs.compute(arithmetic, arguments, results, team, flops, tiling, has_waited)
        name = getattr(function, "__name__", "")
        kind = kind or (name if name.isidentifier() else "compute")
        step = self._add(kind, price, Bound(arithmetic, arguments), reads, results)
        self._asks_after = [step]
        return step

    def _require_numbers(self, arguments: Sequence[Any], flops: float | None, rate: str | None) -> None:
        blocks = self.block.width
        for argument in arguments:
            if getattr(argument, "ndim", 0) == 1 and len(argument) != blocks:
                rule = f"an array among the arguments has a number for each of the {blocks} block(s)"
                raise InputError(f"{rule}, and this one has {len(argument)}: make a table within the function")
        if not (flops is None or (isinstance(flops, AMOUNTS) and 0 <= flops < inf)):
            raise bad_amount("flops", flops)
        if rate is not None:
            require_work({rate: 1}, self._parameters)
        figure = self.block.device.figures.get(rate or "")
        if figure and UNITS[figure.unit].measures != "rate":
            raise InputError(f"rate names a parameter in FLOP/s, and {rate} is in {figure.unit}")

    def fill(self, into: Access, value: float = 0) -> int:
        """Set all of a buffer, or of a window of the result, to one number."""
        return self.compute(_identity, value, into=into, kind="clear")

    def _team(self, reads: Sequence[Access], writes: Sequence[Access]) -> Team:
        """For the step that is about to be added, whose loads cannot be asked for before its waits have ended."""
        if self._waits:
            self._asks_after = _latest_on_each_engine(self.block, [*self._asks_after, *self._waits])
        return self.block.activity.team(reads, writes, self.block.chip.workers)


def _register(engine: type[Engine]) -> None:
    codes = [method.__code__ for method in vars(engine).values() if hasattr(method, "__code__")]
    for code in codes:  # it grows by the functions within them
        _OF_ENGINES[id(code)] = code
        codes += [inner for inner in code.co_consts if isinstance(inner, CodeType)]


_register(Engine)


def _calling_line() -> Line:
    frame = sys._getframe(2)
    while id(frame.f_code) in _OF_ENGINES and frame.f_back:
        frame = frame.f_back
    return Line(frame.f_code, frame.f_lineno)


def _latest_on_each_engine(block: Block, steps: Sequence[int | None]) -> list[int | None]:
    in_order = sorted(step for step in steps if step is not None)
    return list({block.pipeline.steps[step].engine: step for step in in_order}.values())


def _identity(value: Any) -> Any:
    return value


def _decoded(type: str, stored: np.ndarray) -> Any:
    from kernelbook.design.values import decoded

    return decoded(stored, type)


def _require_places(*accesses: Any) -> None:
    for access in accesses:
        if type(access) is not Part:
            _operand(access)


def _require_sound(reads: Sequence[Access], updates: Sequence[Access], writes: Sequence[Access]) -> None:
    if type(reads) in _PLACES or type(updates) in _PLACES or type(writes) in _PLACES:
        raise InputError("reads, writes and updates are lists, as in reads=[tile]")
    for access in reads:
        if type(access) is not Part and not _operand(access).tensor.can_be_read:
            raise InputError(f"{_operand(access).name} cannot be read: keep sums in a buffer, or add to it with reduce")
    for access in writes:
        if type(access) is not Part and not _operand(access).tensor.is_result:
            raise InputError(f"{_operand(access).name} is an input, so it cannot be written")
    for access in updates:
        if type(access) is not Part:
            name = _operand(access).name
            raise InputError(f"only a buffer can be updated, and not {name}: add to the result with reduce")


def _operand(access: Any) -> Operand:
    if type(access) is not Operand:
        raise InputError(f"expected an operand, block.buffer(name) or ring.next(), not {type(access).__name__}")
    return access
