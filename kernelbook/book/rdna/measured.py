"""Measurements of the pull request's shape: its own table beside the model's, and timings on this machine's CPU."""

import pandas as pd

from kernelbook.bench import ggml_builds, run
from kernelbook.bench.cases import Case as Benchmark
from kernelbook.bench.contenders import OURS
from kernelbook.book.rdna.case import TALL, Case
from kernelbook.design.plan import VARIANTS
from kernelbook.fit import studies
from kernelbook.shapes import MulMat


def comparison() -> pd.DataFrame:
    """By tokens: flops and bytes; the published seconds before and after, with _percent and _left_out; the speedups."""
    wide = studies.rdna().cells.pivot(index="tokens", columns="variant")
    ops = wide["op", "after"]
    table = pd.DataFrame({"flops": [op.flops for op in ops], "bytes": [op.bytes for op in ops]}, wide.index)
    for column, suffix in {"published": "", "left_out": "_left_out", "percent": "_percent"}.items():
        for variant in VARIANTS:
            table[variant + suffix] = wide[column, variant].astype(float)
    table["speedup"] = table["before"] / table["after"]
    table["speedup_left_out"] = table["before_left_out"] / table["after_left_out"]
    return table


def scores() -> pd.DataFrame:
    """The row of `kernelbook validate` for this study."""
    return pd.DataFrame(studies.rdna().scores()).set_index("study")


def timings(case: Case) -> tuple[pd.DataFrame, dict[str, float]]:
    """By (tokens, contender): seconds measured here with their quartiles, flops and bytes. And the machine's roofline.

    That has its f32 `peak` in FLOP per second, and the `bandwidth` of a plain read of the largest case's bytes.
    """
    builds = ggml_builds.with_the_users(())
    machine = run.machine(builds)
    rates = machine["peaks"]
    rows: dict[tuple[int, str], tuple[float | str, ...]] = {}
    for tokens in sorted({max(case.tokens, 16), 4096}):
        op: MulMat = case.op(TALL, tokens)
        result = run.measure(Benchmark("tall-skinny", op), case.rounds, rates, builds)
        times = {OURS: (result["seconds"], result["low"], result["high"])}
        times |= {name: (seconds, *result["spreads"][name]) for name, seconds in result["peers"].items()}
        disturbance = result["disturbance"] or machine["disturbance"] or ""
        rows |= {(tokens, name): (*own, disturbance, name != OURS, op.flops, op.bytes) for name, own in times.items()}
    index = pd.MultiIndex.from_tuples(rows, names=["tokens", "contender"])
    table = pd.DataFrame(rows.values(), index, ["seconds", "low", "high", "disturbance", "peer", "flops", "bytes"])
    return table, {"peak": rates["f32"], "bandwidth": result["read_bandwidth"]}
