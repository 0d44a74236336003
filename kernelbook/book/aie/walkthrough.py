"""The tables that walk through the AIE design, and the check of its kernel."""

from collections.abc import Iterable
from itertools import product
from typing import Any

import jax.numpy as jnp
import numpy as np
import pandas as pd

from kernelbook.book.aie.published import gemv
from kernelbook.catalogue import DeviceLike, load_device
from kernelbook.chips.aie import gemv as kernel
from kernelbook.chips.aie import transfers
from kernelbook.chips.aie.transfers import RULES
from kernelbook.descriptors.legality import TILES
from kernelbook.descriptors.pattern import equivalent
from kernelbook.design.plan import VARIANTS
from kernelbook.design.running import run
from kernelbook.errors import require_count
from kernelbook.ops import reference

SOURCES: dict[str, list[Any]] = {
    "descriptors": [transfers.unrolled, transfers.coalesced, transfers.split_run],
    "steps": [kernel.Gemv.body],
    "before": [kernel.Unrolled.start, kernel.Unrolled.start_batch],
    "after": [kernel.Coalesced.start],
    "dot": [kernel.dot],
}
# Rows, k, batches, columns, tile_in and tile_out: the pull request's tests, and Llama-3.2-1B's attention at 256 tokens.
SHAPES = {
    "small": (256, 128, 4, 1, 1, 256),
    "long k": (64, 1536, 8, 1, 1, 64),
    "like attention": (512, 64, 32, 8, 4, 64),
    "over 64 batches": (256, 128, 100, 8, 1, 32),
    "a split, and many batches": (448, 64, 192, 8, 1, 56),
    "an even split": (1026, 64, 2, 1, 1, 2),
    "the fallback": (1024, 1024, 2, 1, 1, 64),
    "Llama's scores": (256, 64, 32, 8, 4, 32),
    "Llama's context": (64, 256, 32, 8, 4, 8),
}


def splits(run: int) -> pd.DataFrame:
    """Each divisor of a run as `inner`, with its `outer`, its `verdict`, and whether the search `chose` it."""
    inner = np.array([size for size in range(1, min(run, 1 << 16) + 1) if run % size == 0])
    outer, chosen = run // inner, transfers.split_run(run, RULES["pr"])
    verdicts = {
        "D0 is not whole words": inner % 2 > 0,
        "over a wrap limit": (outer > TILES["shim"].wrap) | (inner > RULES["hardware"].inner),
        "legal, but over the pull request's limit": inner > RULES["pr"].inner,
    }
    verdict = np.select(list(verdicts.values()), list(verdicts), "allowed")
    return pd.DataFrame({"inner": inner, "outer": outer, "verdict": verdict, "chose": inner == (chosen or [0, 0])[1]})


def coverage(heights: Iterable[int], depths: Iterable[int], columns: int) -> pd.DataFrame:
    """By (k, rows): whether several batches coalesce under the `pr` rule, and under the `hardware` one."""
    shapes = list(product(depths, heights))
    found = [[not transfers.transfers(rows, k, 2, columns, rule)[1] for rule in RULES.values()] for k, rows in shapes]
    return pd.DataFrame(found, pd.MultiIndex.from_tuples(shapes, names=["k", "rows"]), list(RULES))


def check(device: DeviceLike, shapes: dict[str, tuple[int, ...]], seed: int = 0) -> pd.DataFrame:
    """By name: the kernel, descriptors before and after, and whether they are `equivalent` and give the `same_bits`.

    `error` is the largest against float64, as a fraction of the largest result. Columns are cut to the device's.
    """
    require_count("seed", seed, 0)
    found, device = {}, load_device(device)
    for name, (rows, k, batches, columns, tile_in, tile_out) in shapes.items():
        tiles = {"columns": min(columns, device.size("column_count")), "tile_in": tile_in, "tile_out": tile_out}
        old, new = (gemv(device, rows, k, batches, variant, **tiles) for variant in VARIANTS)
        random = np.random.default_rng(seed)
        w, x = ((4 * random.standard_normal((batches, n, k), np.float32)).astype(jnp.bfloat16) for n in (rows, 1))
        results = [np.asarray(run(made, w, x)) for made in (old, new)]
        same = all(equivalent(a.patterns(), b.patterns()) for a, b in zip(old.transfers, new.transfers, strict=True))
        error = reference.relative_error(results[1], reference.mul_mat(w, x))
        counts = old.descriptor_count, new.descriptor_count
        found[name] = (
            new.kernel,
            *counts,
            same,
            np.array_equal(results[0], results[1]),
            error,
            len(old.check() + new.check()),
        )
    return pd.DataFrame.from_dict(
        found, "index", columns=["kernel", *VARIANTS, "equivalent", "same_bits", "error", "findings"]
    )
