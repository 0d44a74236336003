"""Timing the cases, and summing them up by row."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
import pandas as pd
from jax.extend.backend import clear_backends

from kernelbook.bench import ggml_peer
from kernelbook.bench.cases import GPU_TARGETS, TARGETS, Case
from kernelbook.bench.contenders import OURS, race_for, reader
from kernelbook.bench.timing import alternate, blas
from kernelbook.errors import InputError, require_count
from kernelbook.ops import reference, xla
from kernelbook.ops.cpu import bridge, peaks
from kernelbook.ops.cpu.vector import INSTRUCTION_SET
from kernelbook.ops.gpu.support import backend_refusal
from kernelbook.ops.weights import DTYPES
from kernelbook.shapes import FlashAttn

NMSE_LIMIT = 5e-4  # ggml's
_READING = "reading"
_SQUARE = 4096


def machine() -> dict[str, Any]:
    """The threads, the arithmetic peaks in operations per second, and what each contender is built for."""
    if reason := bridge.refusal():
        raise InputError(f"the tuned kernels cannot run here: {reason}")
    kinds = {"f32": False, "int8": True}
    compiled = {name: jax.jit(partial(peaks.multiply, integers)) for name, integers in kinds.items()}
    seconds = alternate({name: partial(lambda f: f().block_until_ready(), f) for name, f in compiled.items()}, 9)
    builds = {OURS: INSTRUCTION_SET, "ggml": ggml_peer.description(), "BLAS": blas()}
    return {
        "threads": bridge.cores(),
        "peaks": {name: peaks.operations(integers) / seconds["low"][name] for name, integers in kinds.items()},
        "builds": builds | {"XLA": f"of JAX {jax.__version__}, which compiles for this CPU"},
    }


def gpu_refusal() -> str | None:
    """Why the GPU kernels cannot run here, if they cannot."""
    reason = backend_refusal()
    if reason:
        return reason
    from kernelbook.ops.gpu.products import platform_refusal

    return platform_refusal()


def leave_gpu() -> None:
    """Make the CPU JAX's default for the rest of this process, as JAX_PLATFORMS=cpu would have."""
    jax.config.update("jax_platforms", "cpu")
    clear_backends()


def gpu() -> dict[str, Any]:
    """As `machine`. The peak is that of a large product in cuBLAS."""
    reason = gpu_refusal()
    if reason:
        raise InputError(f"the GPU kernels cannot run here: {reason}")
    square, product = jax.numpy.ones((1, _SQUARE, _SQUARE)), jax.jit(xla.mul_mat)
    seconds = alternate({"f32": lambda: product(square, square).block_until_ready()}, 9)["low"]["f32"]
    builds = {OURS: f"Pallas on Triton, on {jax.devices()[0].device_kind}", "XLA": f"of JAX {jax.__version__}"}
    return {"threads": 1, "peaks": {"f32": 2 * _SQUARE**3 / seconds}, "builds": builds}


def measure(case: Case, rounds: int, rates: dict[str, float]) -> dict[str, Any]:
    """One row of the JSON. Every contender's result is checked first."""
    race, op = race_for(case), case.op
    errors = {}
    for name, (call, _) in race.contenders.items():
        errors[name] = reference.nmse(np.reshape(call(), race.expected.shape), race.expected)
        if errors[name] > NMSE_LIMIT:
            raise ArithmeticError(f"{name} is wrong on {case.name}, with an NMSE of {errors[name]:.1e}")
    peers, contenders = (
        [name for name in errors if name != OURS],
        race.contenders | {_READING: reader(*race.streamed, on_gpu=case.on_gpu)},
    )
    calls = {name: contender.calls for name, contender in contenders.items()}
    times = alternate({name: contender.call for name, contender in contenders.items()}, rounds, calls, peers)
    ours, best = times.loc[OURS], times.loc[times["seconds"][peers].idxmin()]
    flops, integers = op.flops, not isinstance(op, FlashAttn) and op.weight_type not in DTYPES and not case.on_gpu
    if isinstance(op, FlashAttn):  # what the causal mask hides is no work
        flops = round(flops * (1 - (op.tokens - 1) / (2 * op.kv)))
    floors = {"memory": times["seconds"][_READING], "compute": flops / rates["int8" if integers else "f32"]}
    return {
        "case": case.name,
        "row": case.row,
        "op": str(op),
        **ours.to_dict(),
        "peers": times["seconds"][peers].to_dict(),
        "spreads": {name: times.loc[name, ["low", "high"]].tolist() for name in peers},
        "missing": [] if case.on_gpu or ggml_peer.library() else ["ggml"],
        "fastest": best.name,
        "ratio": best["seconds"] / ours["seconds"],
        "ratio_low": best["low"] / ours["high"],
        "ratio_high": best["high"] / ours["low"],
        "read_bandwidth": op.bytes / floors["memory"],
        "bound": max(floors, key=floors.__getitem__),
        "roofline_share": max(floors.values()) / ours["seconds"],
        "nmse": errors,
    }


def run(
    cases: Sequence[Case], rounds: int, rates: dict[str, float], progress: Callable[[str], None]
) -> list[dict[str, Any]]:
    require_count("rounds", rounds)
    results = []
    for number, case in enumerate(cases, 1):
        results.append(measure(case, rounds, rates))
        progress(f"[{number}/{len(cases)}] {case.name}: {results[-1]['ratio']:.2f}x")
        jax.clear_caches()  # they hold on to the operands
    return results


def summary(results: Sequence[dict[str, Any]]) -> pd.DataFrame:
    """By row, and for "all": cases, geometric means of ratio and roofline share, least ratio, and target."""
    table = pd.DataFrame(results)
    rows = {
        row: (
            len(own),
            *np.exp(np.log(own[["ratio", "roofline_share"]]).mean()),
            own["ratio"].min(),
            (TARGETS | GPU_TARGETS).get(str(row), 1.25),
        )
        for row, own in [*table.groupby("row", sort=False), ("all", table)]
    }
    return pd.DataFrame.from_dict(rows, "index", columns=["cases", "ratio", "roofline_share", "least", "target"])
