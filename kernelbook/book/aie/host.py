"""The pull request's effect on this machine: JAX's time to compile an unrolled program, and a coalesced one."""

import time
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from kernelbook.book.aie.published import BUILT
from kernelbook.errors import require_count
from kernelbook.ops import reference

_Program = Callable[[jax.Array, jax.Array], jax.Array]


def _programs() -> dict[str, _Program]:
    """New functions each time, so that JAX has nothing cached for them."""
    return {
        "before": lambda a, b: jnp.stack([a[batch] @ b[batch] for batch in range(len(a))]),
        "after": lambda a, b: jnp.einsum("brk,bk->br", a, b),
    }


def compile_times(batches: Iterable[int], rounds: int = 3) -> pd.DataFrame:
    """By batches: the median seconds, measured here, to trace and compile each program, with _low and _high."""
    require_count("rounds", rounds)
    random = np.random.default_rng(0)
    rows = {}
    for count in batches:
        a = random.standard_normal((count, *BUILT), np.float32)
        b = random.standard_normal((count, BUILT[1]), np.float32)
        seconds: dict[str, list[float]] = {}
        for _ in range(rounds):
            for name, program in _programs().items():
                start = time.perf_counter()
                compiled = jax.jit(program).lower(a, b).compile()
                seconds.setdefault(name, []).append(time.perf_counter() - start)
                if reference.relative_error(compiled(a, b), reference.mul_mat(a, b[:, None])[:, 0]) > 1e-5:
                    raise ArithmeticError(f"the program {name} is wrong")
        ends = {"": 0.5, "_low": 0.25, "_high": 0.75}
        rows[count] = {name + end: np.quantile(own, q) for name, own in seconds.items() for end, q in ends.items()}
    return pd.DataFrame.from_dict(rows, "index").rename_axis("batches")
