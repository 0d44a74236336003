"""Timing the cases, and summing them up by row."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
import pandas as pd
from jax.extend.backend import clear_backends

from kernelbook.bench import whole_model
from kernelbook.bench.cases import GPU_TARGETS, OVERALL, OVERALL_TARGET, TARGETS, Case
from kernelbook.bench.contenders import OURS, race_for, reader
from kernelbook.bench.ggml_builds import Build
from kernelbook.bench.timing import alternate, blas, judged
from kernelbook.errors import InputError
from kernelbook.models.options import Options
from kernelbook.models.passes import generation_ops, prompt_ops
from kernelbook.models.sources import load_model
from kernelbook.ops import gpu as on_gpu
from kernelbook.ops import reference, xla
from kernelbook.ops.cpu import bridge, peaks
from kernelbook.ops.cpu.vector import INSTRUCTION_SET
from kernelbook.ops.weights import DTYPES
from kernelbook.shapes import BigOp, FlashAttn

NMSE_LIMIT = 5e-4  # ggml's
USUAL_PEERS = ("ggml", "BLAS", "XLA")
_READING = "reading"
_MODEL_ROUNDS = 3  # at most, since each loads the file again
_SQUARE = 4096


def machine(ggml: Sequence[Build]) -> dict[str, Any]:
    """The threads, the arithmetic peaks in operations per second, what disturbed those, and each contender's build."""
    if reason := bridge.refusal():
        raise InputError(f"the tuned kernels cannot run here: {reason}")
    kinds = {"f32": False, "int8": True}
    compiled = {name: jax.jit(partial(peaks.multiply, integers)) for name, integers in kinds.items()}
    seconds = alternate({name: partial(lambda f: f().block_until_ready(), f) for name, f in compiled.items()}, 9)
    builds = {
        OURS: INSTRUCTION_SET,
        "ggml": None,
        **{build.name: build.description() for build in ggml},
        "BLAS": blas(),
    }
    return {
        "threads": bridge.cores(),
        "peaks": {name: peaks.operations(integers) / seconds["low"][name] for name, integers in kinds.items()},
        "builds": builds | {"XLA": f"of JAX {jax.__version__}, which compiles for this CPU"},
        "disturbance": seconds["disturbance"].max() or None,
    }


def leave_gpu() -> None:
    """Make the CPU JAX's default for the rest of this process, as JAX_PLATFORMS=cpu would have."""
    jax.config.update("jax_platforms", "cpu")
    clear_backends()


def gpu() -> dict[str, Any]:
    """As `machine`. The peak is that of a large product in cuBLAS."""
    if reason := on_gpu.platform_refusal():
        raise InputError(f"the GPU kernels cannot run here: {reason}")
    square, product = jax.numpy.ones((1, _SQUARE, _SQUARE)), jax.jit(xla.dense)
    seconds = alternate({"f32": lambda: product(square, square).block_until_ready()}, 9).loc["f32"]
    builds = {
        OURS: f"Pallas on {on_gpu.backend().title()}, on {jax.devices()[0].device_kind}",
        "XLA": f"of JAX {jax.__version__}",
    }
    rates = {"f32": 2 * _SQUARE**3 / seconds["low"]}
    return {"threads": 1, "peaks": rates, "builds": builds, "disturbance": seconds["disturbance"] or None}


def _result(case: Case, times: pd.DataFrame, size: float, compute_seconds: float) -> dict[str, Any]:
    """`size` is the bytes that a call must read. A disturbed case keeps its times, and has None for its ratios."""
    peers = [name for name in times.index if name not in (OURS, _READING)]
    ours = times.loc[OURS]
    best = times.loc[times["seconds"][peers].idxmin()]
    floors = {"memory": times["seconds"][_READING], "compute": compute_seconds}
    ratios = {
        "ratio": best["seconds"] / ours["seconds"],
        "ratio_low": best["low"] / ours["high"],
        "ratio_high": best["high"] / ours["low"],
        "roofline_share": max(floors.values()) / ours["seconds"],
    }
    return {
        "case": case.name,
        "row": case.row,
        "from_dram": case.is_from_dram,
        "op": str(case.op),
        **ours.to_dict(),
        "peers": times["seconds"][peers].to_dict(),
        "spreads": {name: times.loc[name, ["low", "high"]].tolist() for name in peers},
        "missing": [] if case.on_gpu or case.is_model or "ggml" in peers else ["ggml"],
        "fastest": best.name,
        **(dict.fromkeys(ratios) if ours["disturbance"] else ratios),
        "read_bandwidth": size / floors["memory"],
        "bound": max(floors, key=floors.__getitem__),
        "disturbance": ours["disturbance"] or None,
    }


def measure(case: Case, rounds: int, rates: dict[str, float], builds: Sequence[Build]) -> dict[str, Any]:
    """One row of the JSON. Every contender's result is checked first, but a user's build is timed however far off."""
    race, op = race_for(case, builds), case.op
    errors = {}
    for name, (call, _) in race.contenders.items():
        errors[name] = reference.nmse(np.reshape(call(), race.expected.shape), race.expected)
        if errors[name] > NMSE_LIMIT and name.split()[0] in (OURS, *USUAL_PEERS):
            raise ArithmeticError(f"{name} is wrong on {case.name}, with an NMSE of {errors[name]:.1e}")
    peers = [name for name in errors if name != OURS]
    reading = reader(op.bytes, race.copies, race.contenders[OURS].calls, case.on_gpu)
    contenders = race.contenders | {_READING: reading}
    calls = {name: contender.calls for name, contender in contenders.items()}
    times = alternate({name: contender.call for name, contender in contenders.items()}, rounds, calls, peers)
    flops = op.flops
    integers = not isinstance(op, FlashAttn) and op.weight_type not in DTYPES and not case.on_gpu
    if isinstance(op, FlashAttn):  # what the causal mask hides is no work
        flops = round(flops * (1 - (op.tokens - 1) / (2 * op.kv)))
    return _result(case, times, op.bytes, flops / rates["int8" if integers else "f32"]) | {"nmse": errors}


def _measure_model(case: Case, rounds: int, rates: dict[str, float], builds: Sequence[Build]) -> dict[str, Any]:
    """llama-bench shows no results, so none is checked here. The tests hold the example to llama.cpp's logits."""
    tokens = case.op.tokens
    model = load_model(whole_model.PRESET, whole_model.QUANT)
    ops = (generation_ops if tokens == 1 else prompt_ops)(model, tokens, Options())
    flops = sum(op.flops * calls for op, calls in ops.items() if isinstance(op, BigOp))
    ours, peers = whole_model.timers(tokens, builds)
    reading = reader(model.bytes, 1, 1).call
    timers = {OURS: ours, **peers, _READING: lambda: alternate({_READING: reading}, 1)["seconds"][_READING]}

    def time_rounds() -> dict[str, list[float]]:
        seconds = [{name: timer() for name, timer in timers.items()} for _ in range(min(rounds, _MODEL_ROUNDS))]
        return {name: [one[name] for one in seconds] for name in timers}

    return _result(case, judged(time_rounds), model.bytes, flops / rates["int8"]) | {"op": case.name, "nmse": {}}


def run(
    cases: Sequence[Case],
    rounds: int,
    machine: dict[str, Any],
    builds: Sequence[Build],
    progress: Callable[[str], None],
) -> list[dict[str, Any]]:
    results = []
    for number, case in enumerate(cases, 1):
        result = (_measure_model if case.is_model else measure)(case, rounds, machine["peaks"], builds)
        if machine["disturbance"]:  # its peaks are too low
            result["roofline_share"] = None
        results.append(result)
        busy = f"no ratio, since this machine was busy: {result['disturbance']}"
        outcome = busy if result["disturbance"] else f"{result['ratio']:.2f}x"
        progress(f"[{number}/{len(cases)}] {case.name}: {outcome}")
        for name, error in result["nmse"].items():
            if error > NMSE_LIMIT:
                progress(f"warning: {name} is off by an NMSE of {error:.1e} here, and ggml's limit is {NMSE_LIMIT:.0e}")
        jax.clear_caches()  # they hold on to the operands
    return results


def _by_row(results: Sequence[dict[str, Any]]) -> dict[str, list[dict[str, Any]]]:
    """And then `OVERALL`, if it has any."""
    rows: dict[str, list[dict[str, Any]]] = {}
    for result in results:
        rows.setdefault(result["row"], []).append(result)
    overall = [result for result in results if not result["from_dram"]]
    return rows | {OVERALL: overall} if overall else rows


def against(results: Sequence[dict[str, Any]], peers: Collection[str]) -> pd.Series:
    """By row: the geometric mean against the fastest of these peers, repacked or not.

    It leaves out the cases that they did not run, and is NaN if any case was disturbed.
    """

    def ratio(result: dict[str, Any]) -> float:
        own = [seconds for name, seconds in result["peers"].items() if name.split()[0] in peers]
        return min(own, default=np.nan) / result["seconds"]

    def mean(own: list[dict[str, Any]]) -> float:
        is_disturbed = any(result["disturbance"] for result in own)
        return np.nan if is_disturbed else np.exp(np.log(pd.Series(map(ratio, own))).mean())

    return pd.Series({row: mean(own) for row, own in _by_row(results).items()})


def summary(results: Sequence[dict[str, Any]]) -> pd.DataFrame:
    """By row: cases, geometric means of ratio and roofline share, least ratio, cases behind, and target.

    A case is behind if its `ratio_high` is under 1. A row with a disturbed case has NaN, since the mean of its other
    cases would be that of another row.
    """

    def line(row: str, own: list[dict[str, Any]]) -> dict[str, float]:
        table = pd.DataFrame(own)[["ratio", "ratio_high", "roofline_share"]].astype(float)
        return {
            "cases": len(own),
            **np.exp(np.log(table[["ratio", "roofline_share"]]).mean(skipna=False)),
            "least": table["ratio"].min(skipna=False),
            "behind": (table["ratio_high"] < 1).sum(),
            "target": (TARGETS | GPU_TARGETS).get(row, OVERALL_TARGET),
        }

    return pd.DataFrame.from_dict({row: line(row, own) for row, own in _by_row(results).items()}, "index")
