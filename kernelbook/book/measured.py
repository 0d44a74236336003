"""Times measured on this machine."""

from collections.abc import Iterable

import pandas as pd

from kernelbook.bench import ggml_builds, run
from kernelbook.bench.cases import Case
from kernelbook.bench.contenders import OURS
from kernelbook.errors import require_count
from kernelbook.shapes import FlashAttn, MulMat, MulMatId


def benchmark(ops: Iterable[MulMat | MulMatId | FlashAttn], rounds: int) -> pd.DataFrame:
    """One op at several numbers of tokens, on random operands, timed as `kernelbook bench` times it.

    By (tokens, contender): the median `seconds` with the quartiles `low` and `high`, whether it is a `peer`, and
    `ratio`, the fastest peer's time over its own. After a `disturbance` that is NaN.
    """
    require_count("rounds", rounds)
    builds = ggml_builds.with_the_users(())
    peaks = run.machine(builds)["peaks"]
    tables = {}
    for op in dict.fromkeys(ops):
        result = run.measure(Case("notebook", op), rounds, peaks, builds)
        rows = {OURS: (result["seconds"], result["low"], result["high"])}
        rows |= {name: (seconds, *result["spreads"][name]) for name, seconds in result["peers"].items()}
        table = pd.DataFrame.from_dict(rows, "index", columns=["seconds", "low", "high"])
        table["peer"] = table.index != OURS
        table["ratio"] = float("nan") if result["disturbance"] else min(result["peers"].values()) / table["seconds"]
        tables[op.tokens] = table.assign(disturbance=result["disturbance"] or "", flops=op.flops, bytes=op.bytes)
    return pd.concat(tables, names=["tokens", "contender"])
