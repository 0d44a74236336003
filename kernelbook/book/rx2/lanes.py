"""What the kernels do to lanes: the states of a reduction, its counts of operations, and its errors."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from kernelbook.chips.hexagon_rx2 import attention, dots, row_pairs
from kernelbook.chips.hexagon_rx2.hvx import LANES, Hvx, Qf32, operand
from kernelbook.errors import require_count
from kernelbook.ops.cpu import attend_few

FORMATS = {"up to v75": 73, "from v79": 79}
VERSIONS: tuple[dots.Version, ...] = ("single", "first", "merged")
SOURCES: dict[str, list[Any]] = {
    "single": [dots.reduce_one],
    "paired": [dots.reduce_two],
    "submitted": [dots.reduce_two_as_submitted],
    "dots": [dots.dot, dots.dot_rx2],
    "scores": [attention.scores],
    "attention": [attention.Attention.body, attention.attend],
    "product": [row_pairs.RowPairs.body, row_pairs.two_rows, dots.tail],
    "cpu": [attend_few.scorer],
}
_B = 64  # what each lane of b holds, where a's hold 1: a lane's value then says how many of each it has summed


class _Traced(Hvx):
    def __init__(self) -> None:
        super().__init__(FORMATS["from v79"])
        self.states: list[tuple[str, np.ndarray]] = []
        self.move = ""

    def rotate(self, vector: Any, lanes: int) -> Any:
        self.move = f"rotate by {lanes}, "
        return super().rotate(vector, lanes)

    def shuffle(self, a: Any, b: Any) -> tuple[Any, Any]:
        even, odd = super().shuffle(a, b)
        self.states += [("shuffle: the even lanes", even), ("and the odd lanes", odd)]
        return even, odd

    def did(self, name: str, result: Any, times: int = 1) -> Any:
        if name == "add":
            self.states.append((f"{self.move}add", result.value if isinstance(result, Qf32) else result))
        return super().did(name, result, times)


def lane_states(paired: bool) -> pd.DataFrame:
    """By (step, vector), with a column for each lane: how many lanes of vector a, or of b, it has summed."""
    hvx, a = _Traced(), np.ones(LANES, np.float32)
    hvx.states = [("a", a), ("b", a * _B)][: 1 + paired]
    dots.reduce_two(hvx, a, a * _B) if paired else dots.reduce_one(hvx, operand(np, a, True))
    rows = {
        (step, name): part for step, lanes in hvx.states for name, part in zip("ba", np.divmod(lanes, _B), strict=True)
    }
    return pd.DataFrame(rows.values(), pd.MultiIndex.from_tuples(rows, names=["step", "vector"])).astype(int)


def _lane_sums(hvx: Hvx, lanes: Any, version: dots.Version) -> Any:
    """As a dot's loop leaves them: in IEEE after the merge, and in qf32 before it."""
    sums = hvx.add(lanes[0], lanes[1])
    return hvx.to_ieee(sums) if version == "merged" else sums


def counts(head_size: int = 64) -> pd.DataFrame:
    """For two results, by what is counted: before, and after on each of `FORMATS`."""
    k, zeros, one = np.zeros(head_size, np.float16), np.zeros(LANES, np.float32), np.float32(1)
    qf32 = Hvx(73).add(zeros, zeros)

    def column(arch: int, paired: bool) -> dict[str, int]:
        def counted(kernel: Callable[[Hvx], Any]) -> Hvx:
            kernel(hvx := Hvx(arch))
            return hvx

        def two_dots(q: np.ndarray) -> Hvx:
            return counted(
                lambda h: dots.dot_rx2(h, q, k, k, one) if paired else [dots.dot(h, q, k, one) for _ in "ab"]
            )

        wide, narrow = two_dots(k.astype(np.float32)), two_dots(k)
        alone = counted(
            lambda h: dots.reduce_two(h, zeros, zeros) if paired else [dots.reduce_one(h, qf32) for _ in "ab"]
        )
        tail = counted(lambda h: dots.tail(h, zeros, zeros, "merged") if paired else dots.tail(h, qf32, qf32, "single"))
        return {
            "the reductions alone": alone.counts.total(),
            "dots with an f32 query": wide.counts.total(),
            "dots with an f16 query": narrow.counts.total(),
            "the tail of a quantised dot": tail.counts.total(),
            "loads, with an f32 query": wide.accesses["load"],
            "loads, with an f16 query": narrow.accesses["load"],
            "stores": wide.accesses["store"],
        }

    return pd.DataFrame({"before": column(73, False)} | {name: column(arch, True) for name, arch in FORMATS.items()})


def _sums(lanes: np.ndarray) -> dict[tuple[str, str], np.ndarray]:
    """Of (vector, 2, ..., 32), whose second axis is added first: (..., vector), for each format and version."""

    def run(hvx: Hvx, version: dots.Version) -> np.ndarray:
        return dots.tail(hvx, _lane_sums(hvx, lanes[0], version), _lane_sums(hvx, lanes[1], version), version)

    with np.errstate(all="ignore"):
        return {(name, version): run(Hvx(arch), version) for name, arch in FORMATS.items() for version in VERSIONS}


def errors(seed: int = 0, samples: int = 10_000) -> pd.DataFrame:
    """A column for each (format, version): errors of sums of numbers from 0.5 to 1, in f32 units in the last place."""
    require_count("seed", seed, 0)
    lanes = np.random.default_rng(seed).uniform(0.5, 1, (2, 2, samples // 2, LANES)).astype(np.float32)
    exact = lanes.sum(axis=(1, 3), dtype=np.float64).T
    return pd.DataFrame(
        {key: ((sums - exact) / np.spacing(exact.astype(np.float32))).ravel() for key, sums in _sums(lanes).items()}
    )


def special_sums() -> pd.DataFrame:
    """By what one lane holds among lanes of 1, or what all do: the `exact` sum, and that of each (format, version)."""
    cases = {"all lanes 0": 0, "all lanes 1": 1, "one lane infinite": np.inf, "one lane NaN": np.nan}
    lanes = np.zeros((2, 2, len(cases), LANES), np.float32)
    lanes[:, 0, 1:], lanes[:, 0, :, 5] = 1, list(cases.values())
    sums = {("exact", ""): lanes[0].sum(axis=(0, 2))} | {key: own[:, 0] for key, own in _sums(lanes).items()}
    return pd.DataFrame(sums, list(cases))
