"""Fitting the GPU constants to published timings with the simulator itself, leaving out one GPU at a time.

It is robust least squares on the logarithm of time, over the GEMMs and over plain loops that show bandwidth against
occupancy. The rows bound `l2_factor`, `port_bytes_per_cycle` and `loop_slots` on one side only.

Some things were chosen with the scored rows in view: three counts of registers and loads in flight; how idle warps and
spills count, after the other ladders; and after RDNA's rows, that an SM fetches once what all its blocks read, and how
many loads wait for DRAM.
"""

import multiprocessing
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import gpu_ladders
import gpu_timings
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from kernelbook import catalogue
from kernelbook.design.gpu.sm import OF_THE_CHIP, PIPES
from kernelbook.design.stepping import hasty_trace
from kernelbook.design.tracing import sharing_traces
from kernelbook.device import gpu
from kernelbook.device.device import UNITS, Figure
from kernelbook.device.gpu import Constants
from kernelbook.errors import InputError
from kernelbook.formulas.roofline import HARDWARE
from kernelbook.sim import simulator
from kernelbook.sim.packing import Packed, pack

# Where every fit starts, and what it is pulled toward if no row says otherwise.
GUESS = Constants(
    address_slots=8,
    convert_slots=4,
    loop_slots=10,
    spill_cycles=10,
    spill_factor=2,
    operand_cycles=10,
    barrier_cycles=50,
    start_cycles=200,
    l2_factor=1,
    port_bytes_per_cycle=64,
    older_mma_share=0.65,
    pipes_power=3,
    blocks_power=2,
    memory_power=3,
    library_share=0.7,
)
_POWERS = [Constants._fields.index(f"{name}_power") for name in ("pipes", "blocks", "memory")]
_DELAYS = (
    "launch",
    "block_start",
    "barrier",
    "operand_latency",
    "copy_latency",
    "cache_latency",
    "dram_bandwidth",
)
FIGURES = (*_DELAYS, *(name for pipes in (PIPES, OF_THE_CHIP) for own in pipes.values() for name in own))
_SPILLS = FIGURES.index("spilling_bandwidth")
STREAMS = "plain loops"
_PULL = 1e-4  # toward the guess, beside a weight of 1 for all rows together
_USUAL_MISS = 0.15  # in the logarithm. A larger one counts by its size, and not by its square
_BATCH = 250  # rows
_MOST_STEPS = 25
_SETTLED = 3e-3
_LARGEST_STEP = 0.5


class Traced(NamedTuple):
    """One row, as the simulator takes it."""

    packed: Packed
    log_costs: np.ndarray  # with the shipped constants
    slopes: np.ndarray  # (figures, constants): of those logarithms
    calls: float


@cache
def _slopes(name: str) -> np.ndarray:
    """Each figure is a product of constants, so doubling one at a time shows which."""
    device = catalogue.load_device(name)
    shipped = gpu.shipped_fit().constants

    def logarithms(constants: Constants) -> np.ndarray:
        figures = gpu.figures_of(device, HARDWARE, constants)
        own = [figures.get(figure) for figure in FIGURES]
        return np.array([UNITS[one.unit].power * np.log2(one.value) if isinstance(one, Figure) else 0 for one in own])

    doubled = (shipped._replace(**{field: 2 * value}) for field, value in shipped._asdict().items())
    return np.array([logarithms(one) - logarithms(shipped) for one in doubled]).T.round().astype(np.int8)


def traced(row: Mapping[str, str]) -> Traced | None:
    """None if the frame refuses the row."""
    calls = 1.0
    if row["series"] == STREAMS:
        (op, kernel, overrides), calls = gpu_ladders.of_a_stream(row, catalogue.load_device(row["gpu"]).size("workers"))
    else:
        op, kernel, overrides = gpu_timings.op_of(row), gpu_timings.Gemm, gpu_timings.overrides_of(row)
    try:
        plan = catalogue.plan_with(op, row["gpu"], kernel, "after", overrides)
        packed = pack(hasty_trace(plan.made_by).pipeline, FIGURES)
    except InputError:
        return None
    costs = [plan.device.cost(name) if name in plan.device.columns else 1 for name in FIGURES]
    return Traced(packed, np.log(costs), _slopes(row["gpu"]), calls)


def _log_seconds(unknowns: jax.Array, shipped: jax.Array, row: Traced) -> jax.Array:
    costs = jnp.exp(row.log_costs + row.slopes @ (unknowns - shipped))
    assert row.packed.pipes
    pipes = row.packed.pipes._replace(overlap=jnp.exp(unknowns[jnp.array(_POWERS)]))
    return jnp.log(row.calls * simulator.seconds(replace(row.packed, pipes=pipes), costs[:, None])[0])


@jax.jit
def _with_slopes(unknowns: jax.Array, shipped: jax.Array, rows: Traced) -> Any:
    return jax.lax.map(lambda row: jax.value_and_grad(_log_seconds)(unknowns, shipped, row), rows)


class Problem:
    """The unknowns are the logarithms of the constants."""

    def __init__(self, table: pd.DataFrame, rows: Sequence[Traced | None]) -> None:
        self.measured = np.log(table["time_us"].astype(float).to_numpy() * 1e-6)
        self.is_taken = np.array([row is not None for row in rows])
        self.spills = np.array([row is not None and row.packed.pipes.together[_SPILLS] > 0 for row in rows])
        # The five sweeps, the ladders together twice over, and the plain loops each have as much say.
        kinds = table["series"].where(table["rung"] == "", "ladders")
        self.weights = (1 + (kinds == "ladders")) / kinds.map(kinds.value_counts())
        self.weights = (self.weights / self.weights.sum()).to_numpy() * self.is_taken
        alike = defaultdict(list)
        for number in np.flatnonzero(self.is_taken):
            alike[rows[number].packed.after.shape, rows[number].packed.work.shape].append(number)
        self._batches = [
            (numbers, jax.tree.map(lambda *leaves: jnp.array(np.stack(leaves)), *(rows[n] for n in numbers)))
            for numbers in alike.values()
        ]

    def predicted(self, unknowns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The logarithm of each row's seconds, and its slopes."""
        values, slopes = np.zeros(len(self.measured)), np.zeros((len(self.measured), len(unknowns)))
        for numbers, rows in self._batches:
            values[numbers], slopes[numbers] = _with_slopes(unknowns, np.log(gpu.shipped_fit().constants), rows)
        return values, slopes

    def solved(self, used: np.ndarray, start: np.ndarray) -> np.ndarray:
        """By Gauss-Newton steps, with each row weighted anew by its miss."""
        unknowns, guess = start.copy(), np.log(GUESS)
        for _ in range(_MOST_STEPS):
            values, slopes = self.predicted(unknowns)
            misses = values - self.measured
            weights = used * self.weights / np.hypot(1, misses / _USUAL_MISS)
            downhill = -slopes.T @ (weights * misses) - _PULL * (unknowns - guess)
            curvature = slopes.T * weights @ slopes + _PULL * np.eye(len(guess))
            step = np.linalg.solve(curvature, downhill).clip(-_LARGEST_STEP, _LARGEST_STEP)
            unknowns += step
            if np.sqrt(self.weights @ (slopes @ step) ** 2) < _SETTLED:
                break
        return unknowns


def _traced_in_a_row(rows: Sequence[Mapping[str, str]]) -> list[Traced | None]:
    with sharing_traces():
        return list(map(traced, rows))


def all_traced(table: pd.DataFrame) -> list[Traced | None]:
    rows = table.drop(columns="time_us").to_dict("records")
    batches = [rows[first : first + _BATCH] for first in range(0, len(rows), _BATCH)]
    with multiprocessing.get_context("spawn").Pool() as pool:
        return [one for batch in pool.map(_traced_in_a_row, batches, chunksize=1) for one in batch]
