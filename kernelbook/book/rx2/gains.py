"""What the dual-row dot gains, and the check of the kernels that use it."""

from collections.abc import Iterable
from dataclasses import replace

import pandas as pd

from kernelbook.book.hexagon.walkthrough import example
from kernelbook.book.rx2.case import Case
from kernelbook.book.rx2.lanes import FORMATS
from kernelbook.catalogue import plan
from kernelbook.chips.hexagon_rx2.backend import TYPES
from kernelbook.design.plan import VARIANTS, seconds_of
from kernelbook.design.running import run
from kernelbook.errors import InputError
from kernelbook.ops import reference
from kernelbook.shapes import FlashAttn
from kernelbook.sim.workload import interval


def lengths(case: Case, prompts: Iterable[int]) -> pd.DataFrame:
    """By (phase, prompt): tokens/s before and after, the speedup, and that from `attention` and `products` alone.

    Decode is a step that follows the prompt. `low` and `high` hold 80% of what the uncertain parameters allow.
    """
    device = case.device
    rows = {}
    for prompt in prompts:
        for phase, (tokens, depth) in {"prefill": (prompt, 0), "decode": (1, prompt)}.items():
            old, new = (case.workload(tokens, variant, depth) for variant in VARIANTS)
            before, after = old.seconds(device), new.seconds(device)
            gain = interval(before / after, old.samples(device) / new.samples(device))
            attention_alone = before / case.workload(tokens, "before", depth, attention="merged").seconds(device)
            products_alone = before / case.workload(tokens, "before", depth, products="merged").seconds(device)
            rows[phase, prompt] = tokens / before, tokens / after, *gain, attention_alone, products_alone
    columns = ["before", "after", "speedup", "low", "high", "attention", "products"]
    return pd.DataFrame(rows.values(), pd.MultiIndex.from_tuples(rows, names=["phase", "prompt"]), columns).sort_index()


def attention_gains(case: Case, sizes: Iterable[int], contexts: Iterable[int], tokens: int = 1) -> pd.DataFrame:
    """By context, with a column for each head size: the speedup of the model's attention op, had it that size."""
    contexts = list(contexts)
    own = case.op(case.heaviest("attention")[0], tokens)
    assert isinstance(own, FlashAttn)

    def gain(op: FlashAttn) -> float:
        before, after = (seconds_of(plan(op, case.device, case.DESIGN, variant)) for variant in VARIANTS)
        return before / after

    return pd.DataFrame(
        {size: [gain(replace(own, dk=size, dv=size, kv=kv)) for kv in contexts] for size in sizes}, contexts
    )


def check(case: Case) -> pd.DataFrame:
    """The NMSE against float64, and the checker's findings, of attention and of each type's product, cut down."""
    (attention,) = case.heaviest("attention")
    examples = {"attention, 173 keys": example(case, attention, 1, kv=173)}
    for type in TYPES:
        retyped = Case(case.stored.path or case.name, case.device, quant=type, seed=case.seed)
        examples[f"{type.upper()} product"] = example(retyped, retyped.heaviest("product")[0], 2, rows=31)
    rows = []
    for name, (op, arrays, options, expected) in examples.items():
        runs = [("before", 73), *(("after", arch) for arch in FORMATS.values())]
        for variant, arch in runs if isinstance(op, FlashAttn) else runs[1:2]:
            made = plan(op, case.device, case.DESIGN, variant, arch=arch)
            if made.kernel == "cpu":
                raise InputError(f"no kernel of {case.device.name} takes {op}: {made.refused[-1][1]}")
            nmse = reference.nmse(run(made, *arrays, **options), expected)
            rows.append((name, variant, arch, nmse, len(made.check())))
    return pd.DataFrame(rows, columns=["op", "variant", "arch", "nmse", "findings"])
