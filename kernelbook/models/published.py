"""The published rates of `data/measurements/corpus.csv`, and the one that is nearest to an estimate.

A row is the median of one test's `runs` within one period of builds, and `corpus-sources.csv` says who measured it.
With `parallel` sequences, it is their total. A date that is known only to the month is given as the 15th.
Rows marked `transcribed` were copied from a scoreboard by a language model.
"""

import csv
from collections.abc import Iterator
from datetime import date
from functools import cache, lru_cache
from math import log
from statistics import median_low
from typing import NamedTuple, TypedDict

from kernelbook import files
from kernelbook.device import builds
from kernelbook.device.backends import backend_of
from kernelbook.device.datasheets import CPUS, datasheets
from kernelbook.device.device import Device
from kernelbook.models.options import BATCH, CacheTypes, Options
from kernelbook.models.setup import Setup

_FOLDER = files.ROOT / "data" / "measurements"
_BUILDS_A_DAY = 14.5
_NEAR_RUNS = 8


class Published(NamedTuple):
    """One rate. A setting that its source does not state has llama-bench's default of today."""

    device: str
    backend: str
    model: str
    quant: str
    size: int | None  # of the file
    billions: float  # of parameters
    kind: str
    tokens: int
    depth: int
    options: Options
    build: int
    has_a_build: bool  # or a date, from which its build is reckoned
    tokens_per_s: float
    measured_by: str
    source: str
    threads: int | None  # of a CPU
    group: str  # that it is scored in, if not with the usual tests

    @property
    def seconds(self) -> float:
        return self.tokens * self.options.parallel / self.tokens_per_s

    @property
    def test(self) -> str:
        return f"{self.kind}{self.tokens}" + f" @ d{self.depth}" * bool(self.depth)

    @property
    def counts(self) -> tuple[int, int, int]:
        """n_prompt, n_gen and depth."""
        return (self.tokens, 0, self.depth) if self.kind == "pp" else (0, self.tokens, self.depth)


def _rows(name: str) -> list[dict[str, str]]:
    return list(csv.DictReader(files.read_text(_FOLDER / name).splitlines()))


def _build_on(day: date, dated: set[tuple[date, int]]) -> int:
    """The newest of that day, reckoned from the runs nearest in time. Some of those used an old build."""
    near = sorted(dated, key=lambda run: (abs(run[0] - day), run))[:_NEAR_RUNS]
    return round(max(build + _BUILDS_A_DAY * (day - run_on).days for run_on, build in near))


def _usual_builds(rows: list[dict[str, str]], sources: dict[str, dict[str, str]]) -> dict[str, int]:
    """By who measured them, for their rates that have neither a build nor a date."""
    stated: dict[str, list[int]] = {}
    for row in rows:
        source = sources[row["source"]]
        if row["build"] and "discussion" not in source["measured_by"]:  # a scoreboard has many people's rates
            stated.setdefault(source["measured_by"], []).append(int(row["build"]))
    return {name: median_low(own) for name, own in stated.items()}


def _published(rows: list[dict[str, str]]) -> Iterator[Published]:
    sources = {row["number"]: row for row in _rows("corpus-sources.csv")}
    current = [row for row in rows if row["backend"] != "cpu"]  # the CPUs' harness has kept one build for years
    dated = {(date.fromisoformat(row["date"]), int(row["build"])) for row in current if row["date"] and row["build"]}
    days = {row["date"] for row in rows if row["date"] and not row["build"]}
    reckoned = {day: _build_on(date.fromisoformat(day), dated) for day in days}
    usual = _usual_builds(rows, sources)
    for row in rows:
        measured_by = sources[row["source"]]["measured_by"]
        build = int(row["build"] or 0) or reckoned.get(row["date"]) or usual.get(measured_by, builds.UNDATED)
        key_type, _, value_type = (row["kv_type"] or "f16").partition("/")
        parallel = int(row["parallel"] or 1)
        options = Options(
            ubatch=int(row["ubatch"] or 512),
            batch=int(row["batch"] or BATCH),
            cache=CacheTypes(key_type, value_type or key_type),
            flash_attn=row["flash_attn"] != "0",
            parallel=parallel,
            restores_depth=parallel == 1,
        )
        yield Published(
            device=row["device"],
            backend=row["backend"],
            model=row["model"],
            quant=row["quant"],
            size=int(row["model_bytes"]) if row["model_bytes"] else None,
            billions=float(row["billions"]),
            kind=row["kind"],
            tokens=int(row["tokens"]),
            depth=int(row["depth"]),
            options=options,
            build=build,
            has_a_build=bool(row["build"] or row["date"]),
            tokens_per_s=float(row["tokens_per_s"]),
            measured_by=measured_by,
            source=sources[row["source"]]["source"],
            threads=int(row["threads"]) if row["threads"] else None,
            group=row["group"],
        )


@cache
def corpus() -> list[Published]:
    return list(_published(_rows("corpus.csv")))


class Nearest(TypedDict):
    device: str
    model: str
    quant: str
    test: str
    build: int | None
    tokens_per_s: float
    measured_by: str
    source: str


@lru_cache(maxsize=128)
def _of_the_nearest_chip(device: Device) -> list[Published]:
    """On its backend: its own rates, or else those of the chip of its architecture with the nearest bandwidth."""
    rates = [rate for rate in corpus() if rate.backend == backend_of(device)]
    name = device.chip.id if device.chip else device.name
    measured = {rate.device for rate in rates}
    if name not in measured and device.chip:
        rows = datasheets() | datasheets(CPUS)
        kin = [row for row in rows.values() if row["architecture"] == device.chip.architecture]
        bandwidths = {row["id"]: float(row["dram_gb_s"]) * 1e9 for row in kin if row["id"] in measured}
        name = min(bandwidths, key=lambda one: abs(log(bandwidths[one] * device.cost("dram_bandwidth"))), default="")
    return [rate for rate in rates if rate.device == name]


def _unusual(rate: Published) -> str:
    """The settings without which its rate would mislead, as flags."""
    is_cut_small = rate.kind == "pp" and rate.options.ubatch < min(rate.tokens, 256)
    return f" -ub {rate.options.ubatch}" * is_cut_small + f" -np {rate.options.parallel}" * (rate.options.parallel > 1)


def nearest(setup: Setup, kind: str, tokens: int, depth: int) -> Nearest | None:
    """The model counts first, then its quant, and then the test and the build together."""
    model = setup.model
    options = setup.options

    def distance(rate: Published) -> tuple[float, bool, float]:
        of_size = round(abs(log(rate.billions * 1e9 / model.parameters)), 1)
        of_test = abs(log(rate.tokens / tokens)) + abs(log((rate.depth + 512) / (depth + 512)))
        of_test += abs(log(min(rate.tokens, rate.options.ubatch) / min(tokens, options.ubatch)))
        of_settings: float = (rate.options.flash_attn != options.flash_attn) + (rate.options.cache != options.cache)
        of_settings += abs(log(rate.options.parallel / options.parallel))
        of_build = abs(log(rate.build / setup.build))
        return of_size + (rate.model != model.name) / 100, rate.quant != model.quant, of_test + of_settings + of_build

    rate = min((one for one in _of_the_nearest_chip(setup.device) if one.kind == kind), key=distance, default=None)
    if rate is None:
        return None
    return Nearest(
        device=rate.device,
        model=rate.model,
        quant=rate.quant,
        test=rate.test + _unusual(rate),
        build=rate.build if rate.has_a_build else None,
        tokens_per_s=rate.tokens_per_s,
        measured_by=rate.measured_by,
        source=rate.source,
    )
