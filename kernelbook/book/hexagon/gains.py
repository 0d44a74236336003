"""What the pull request gains for single ops, and why: modelled, since it published no op timings."""

from collections.abc import Iterable
from itertools import product

import pandas as pd

from kernelbook.book.hexagon.case import Case
from kernelbook.catalogue import DeviceLike, plan
from kernelbook.chips.hexagon import npu
from kernelbook.design.plan import VARIANTS, seconds_of, work_of
from kernelbook.sim.workload import interval

_MODELS = ("gemma-4-e2b", "qwen3.5-2b", "gpt-oss-20b", "gemma-4-26b")


def op_times(case: Case, names: Iterable[str], prompts: Iterable[int], depth: int = 0) -> pd.DataFrame:
    """By (op, tokens): flops, bytes, seconds before and after, and speedup.

    `low` and `high` hold 80% of the speedups that the device's uncertain parameters allow.
    """
    prompts = list(prompts)
    rows = {}
    for name in names:
        for tokens in prompts:
            op = case.op(name, tokens, depth)
            old, new = (plan(op, case.device, case.DESIGN, variant) for variant in VARIANTS)
            ratios = work_of(old).samples(case.device) / work_of(new).samples(case.device)
            before, after = seconds_of(old), seconds_of(new)
            rows[name, tokens] = op.flops, op.bytes, before, after, *interval(before / after, ratios)
    index = pd.MultiIndex.from_tuples(rows, names=["op", "tokens"])
    return pd.DataFrame(rows.values(), index, ["flops", "bytes", "before", "after", "speedup", "low", "high"])


def ablation(case: Case, name: str, tokens: int, depth: int = 0) -> pd.Series:
    """The speedup of the old kernel from each of the pull request's changes alone, and from "all" of them."""
    op = case.op(name, tokens, depth)
    merged = npu.changes("after", case.device)

    def seconds(*changes: str) -> float:
        overrides = {change: merged[change] for change in changes}
        return seconds_of(plan(op, case.device, variant="before", **overrides))

    times = {change: seconds(change) for change in merged}
    times["all"] = seconds(*merged)
    return seconds() / pd.Series(times)


def survey(device: DeviceLike) -> pd.DataFrame:
    """The big ops of the pull request's four models: model, op, kind, tokens, depth, seconds before, and speedup."""
    rows = []
    for model in _MODELS:
        case = Case(model, device)
        for kind, depths in {"product": [0], "experts": [0], "attention": [4096, 16384, 32768]}.items():
            prompts = [1, 256, 1024] if kind == "attention" else [48, 256, 1024]
            for name, tokens, depth in product(case.heaviest(kind, 3), prompts, depths):
                op = case.op(name, tokens, depth)
                before, after = (seconds_of(plan(op, case.device, variant=variant)) for variant in VARIANTS)
                rows.append((model, name, kind, tokens, depth, before, before / after))
    return pd.DataFrame(rows, columns=["model", "op", "kind", "tokens", "depth", "before", "speedup"])
