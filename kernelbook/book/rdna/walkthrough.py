"""The tables that walk through the RDNA design, the check of its kernel, and what it gains."""

from collections.abc import Iterable
from itertools import product
from typing import Any

import jax.numpy as jnp
import numpy as np
import pandas as pd

from kernelbook.book.case import figures as parameters
from kernelbook.book.rdna.case import TALL, Case
from kernelbook.catalogue import plan
from kernelbook.chips.rdna import design, gpu, mmvf, tall_skinny
from kernelbook.chips.rdna.hardware import LANES
from kernelbook.chips.rdna.tall_skinny import TallSkinny
from kernelbook.design.plan import VARIANTS, Plan, seconds_of, work_of
from kernelbook.design.running import run
from kernelbook.fit.studies import RDNA_KERNELS
from kernelbook.ops import reference
from kernelbook.ops.cpu import outer
from kernelbook.shapes import MulMat
from kernelbook.sim.workload import speedup

SOURCES: dict[str, list[Any]] = {
    "dispatch": [mmvf.Mmvf.declines, mmvf.MmvfSwapped.declines, TallSkinny.declines, design.mmf],
    "launch": [tall_skinny.stock_launch],
    "before": [design.hipblas],
    "after": [TallSkinny.layout, TallSkinny.body, TallSkinny.multiply_rows],
    "loop": [tall_skinny.multiply],
    "pipeline": [TallSkinny.multiply_rows],
    "tree": [gpu.reduce_lanes],
    "cpu": [outer.accumulate],
}


def figures(case: Case | Plan) -> pd.DataFrame:
    """The device's parameters, as for any case, with the other sizes and rates of its caches."""
    table = parameters(case)
    l1_cost = table.cost["load_bandwidth"] / case.device.size("processors")
    caches = {
        "l1_bandwidth": (1e-9 / l1_cost, "GB/s", "derived", "The L0 caches of all WGPs together.", l1_cost),
        "l2_size": (2, "MiB", "documented", "[specs]", np.nan),
        "infinity_bandwidth": (950, "GB/s", "documented", "940 to 965 reading [vulkan].", 1 / 950e9),
    }
    further = pd.DataFrame.from_dict(caches, "index", columns=["value", "unit", "status", "source", "cost"])
    return pd.concat([table, further.assign(low=further.value, high=further.value)])


def launches(case: Case, prompts: Iterable[int]) -> pd.DataFrame:
    """By tokens: the launch, and its lds_bytes, its blocks with work, its tiles, and the room in a WGP."""
    rows = {}
    for tokens in prompts:
        made = case.plan(TALL, tokens, kernel="tall-skinny")
        rows[tokens] = {name: getattr(made, name) for name in tall_skinny.Launch._fields} | {
            "lds_bytes": made.local_bytes,
            "blocks": made.blocks_with_work,
            "tiles": made.tiles,
            "room": made.room,
        }
    return pd.DataFrame.from_dict(rows, "index").rename_axis("tokens")


def lane_states(butterfly: bool = False) -> pd.DataFrame:
    """By (step, vector), with a column for each lane: how many lanes it has summed."""
    stages, ones = gpu.BUTTERFLY if butterfly else gpu.DPP_TREE, jnp.ones(LANES)
    names = [f"add lane xor {s[0]}" if butterfly or s[0] == gpu.DPP_ROW else f"add lane + {s[0]}" for s in stages]
    rows = {(name, "a"): gpu.reduce_lanes(ones, stages[:done]) for done, name in enumerate(["start", *names])}
    return pd.DataFrame(np.array(list(rows.values()), int), pd.MultiIndex.from_tuples(rows, names=["step", "vector"]))


def check(case: Case, prompts: Iterable[int]) -> pd.DataFrame:
    """By tokens: the new kernel's error against float64, and the checker's findings."""
    w, rows = case.weight(TALL), {}
    for tokens in prompts:
        made, x = case.plan(TALL, tokens, kernel="tall-skinny"), case.activation(TALL, tokens)
        rows[tokens] = reference.relative_error(run(made, w, x), reference.mul_mat(w.stored, x)), len(made.check())
    return pd.DataFrame.from_dict(rows, "index", columns=["error", "findings"]).rename_axis("tokens")


def op_times(case: Case, prompts: Iterable[int], **overrides: Any) -> pd.DataFrame:
    """By tokens, for the library and the new kernel: flops, bytes, seconds before and after, and the speedup.

    `speedup_low` and `speedup_high` bound its 80% interval. `reread` is the bytes of all the tiles' weight loads.
    """
    rows = {}
    for tokens in prompts:
        old, new = (case.plan(TALL, tokens, variant, kernel=RDNA_KERNELS[variant], **overrides) for variant in VARIANTS)
        gain = speedup(work_of(old), work_of(new), case.device, "op")
        rows[tokens] = (
            new.op.flops,
            new.op.bytes,
            new.tiles * new.op.weight_bytes,
            seconds_of(old),
            seconds_of(new),
            *gain,
        )
    columns = ["flops", "bytes", "reread", *VARIANTS, "speedup", "speedup_low", "speedup_high"]
    return pd.DataFrame.from_dict(rows, "index", columns=columns).rename_axis("tokens")


def savings(case: Case, prompts: Iterable[int], **overrides: Any) -> pd.DataFrame:
    """By prompt length: the calls that move to the new kernel, and the modelled seconds that they save in all."""
    rows = {}
    for tokens in prompts:
        moved = []
        for op, count in case.ops(tokens).items():
            old, new = (plan(op, case.device, None, variant, **overrides) for variant in VARIANTS)
            if old.kernel != new.kernel:
                moved.append((count, seconds_of(old) - seconds_of(new)))
        rows[tokens] = sum(count for count, _ in moved), sum(count * saved for count, saved in moved)
    return pd.DataFrame.from_dict(rows, "index", columns=["calls", "saved"]).rename_axis("tokens")


def widening(case: Case, heights: Iterable[int], depths: Iterable[int], prompts: Iterable[int]) -> pd.DataFrame:
    """By (tokens, k, rows): the kernel's speedup over the library as it was `measured`, and over a `generous` one."""
    rows = {}
    for tokens, k, height in product(prompts, depths, heights):
        op = MulMat(height, k, tokens)
        own = plan(op, case.device, any_shape=True)
        libraries = (
            seconds_of(plan(op, case.device, kernel="hipblas", generous=generous)) for generous in (False, True)
        )
        rows[tokens, k, height] = [
            seconds / seconds_of(own) if own.kernel == "tall-skinny" else np.nan for seconds in libraries
        ]
    return pd.DataFrame(
        rows.values(), pd.MultiIndex.from_tuples(rows, names=["tokens", "k", "rows"]), ["measured", "generous"]
    )
