"""Each rate of the corpus, as fits that never saw it predict it. That takes minutes, so `make refit` stores it.

Prefill is the noisier: old ROCm runs mix two libraries, and one sweep jumps from 65 to 268 tokens/s at 2,048 tokens.
A rate of Unsloth's comes with its file's size but not its types, so the nearest mix is adjusted to that size.
"""

from collections.abc import Collection, Iterator, Sequence
from functools import cache
from statistics import geometric_mean
from typing import Any

import numpy as np
import pandas as pd

from kernelbook.catalogue import HARDWARE, load_device
from kernelbook.device.backends import (
    FITTED_BACKENDS,
    FOLDER,
    GPU_BACKENDS,
    Architecture,
    BackendFit,
    architecture_of,
    in_build,
)
from kernelbook.device.builds import REWORKED
from kernelbook.device.cpu import with_threads
from kernelbook.device.device import Chip, Device
from kernelbook.device.device_files import device_file, read_device
from kernelbook.device.resolving import resolve
from kernelbook.fit import intervals, studies
from kernelbook.fit.backends import Cpus, Gpus, HexagonBuilds, Stock
from kernelbook.fit.calibration import calibrate
from kernelbook.fit.observations import Observation, left_out, of_rate
from kernelbook.models.published import Published, corpus
from kernelbook.models.rates import PHASES, rate_of, regime
from kernelbook.models.setup import Setup
from kernelbook.models.sources import load_model

STORED = FOLDER / "left-out.csv"
GIVEN = 5  # of a run's rates, to `kb.calibrate`
_PREDICTED = ["roofline", "fitted", *(level.column for level in intervals.LEVELS.values()), "parameters"]
# A fit without these would know next to nothing of ROCm, Vulkan or Metal.
_NEVER_LEFT_OUT = ("rdna3", "apple")


def rates_on(backends: Collection[str]) -> dict[int, Published]:
    """By their places in the corpus."""
    return {place: rate for place, rate in enumerate(corpus()) if rate.backend in backends}


def setup_of(rate: Published, device: Device) -> Setup:
    """No published build has the RDNA pull request, which is in a fork."""
    is_after = rate.backend == "hexagon" and rate.build >= REWORKED
    model = load_model(rate.model, rate.quant, rate.size)
    variant = "after" if is_after else "before"
    return Setup(model, in_build(with_threads(device, rate.threads), rate.build), variant=variant, options=rate.options)


@cache
def _architecture(device: str) -> Architecture:
    return architecture_of(read_device(device_file(device)).chip or Chip())


def _about(rate: Published) -> dict[str, Any]:
    names = "device", "backend", "model", "quant", "tokens", "depth", "build", "has_a_build", "group"
    shape = rate.model.replace("qwen3.6", "qwen3.5")  # they have the same shapes, so they are left out together
    own: dict[str, Any] = {"test": rate.kind, "phase": PHASES[rate.kind], "shape": shape, "published": rate.seconds}
    facts = _architecture(rate.device)
    own |= {"architecture": facts.fitted_as, "maker": facts.maker}
    own["regime"] = regime(PHASES[rate.kind], rate.options.parallel)
    return {name: getattr(rate, name) for name in names} | own


def _observation(rate: Published, device: Device) -> Observation:
    return of_rate(setup_of(rate, device), PHASES[rate.kind], rate.counts, rate.tokens_per_s, about=_about(rate))


def with_the_fit(name: str, backend: str, fit: BackendFit) -> Device:
    return resolve(read_device(device_file(name)), HARDWARE, backend, fit)


@cache
def _guessed(name: str, backend: str) -> Device:
    return with_the_fit(name, backend, BackendFit())


@cache
def gpus() -> Gpus:
    return Gpus(_observation(rate, _guessed(rate.device, rate.backend)) for rate in rates_on(GPU_BACKENDS).values())


@cache
def _cpus(*without: str) -> Cpus:
    """With devices that lack these figures."""
    return Cpus(
        _observation(rate, _guessed(rate.device, "cpu").without(without)) for rate in rates_on(["cpu"]).values()
    )


def _predicted(fitted: Stock, by_datasheets: Stock) -> pd.DataFrame:
    """`by_datasheets` has the same rates, on devices of which nothing was measured."""
    table = fitted.table

    def unseen(groups: pd.Series, by: Stock = by_datasheets, never: Collection[str] = ()) -> np.ndarray:
        return left_out(groups, lambda _, out: by.seconds(fitted.without(out))[out], never)

    return table.assign(
        fitted=fitted.seconds(fitted.whole),
        unseen_model=unseen(table["shape"], by=fitted),
        unseen_chip=unseen(table["device"]),
        unseen_architecture=unseen(table["architecture"], never=_NEVER_LEFT_OUT),
        unseen_driver=unseen(table["maker"].where(table["backend"] == "vulkan", ""), never=[""]),
        parameters=round(fitted.effective_count()),
    )


@cache
def of_gpus() -> pd.DataFrame:
    return _predicted(gpus(), gpus()).set_axis(list(rates_on(GPU_BACKENDS)))


@cache
def of_cpus() -> pd.DataFrame:
    return _predicted(_cpus(), _cpus("copy_bandwidth")).set_axis(list(rates_on(["cpu"])))


@cache
def _errors(backend: str) -> dict[str, dict[str, float]]:
    return intervals.of_a_backend(of_cpus() if backend == "cpu" else of_gpus(), backend)


@cache
def _fit(backend: str, unseen_shape: str | None = None) -> BackendFit:
    fitted = _cpus() if backend == "cpu" else gpus()
    out = (fitted.table["shape"] == unseen_shape).to_numpy()
    return fitted.fit_of(backend, fitted.without(out), fitted.table[~out])._replace(errors=_errors(backend))


def runs() -> list[dict[Published, int]]:
    """The GPUs' usual rates of one file, build and set of options that have more than `GIVEN` tests, in both phases.

    Each rate has its place in the corpus.
    """
    by_run: dict[tuple[object, ...], dict[str, tuple[Published, int]]] = {}
    for place, rate in rates_on(GPU_BACKENDS).items():
        run = rate.device, rate.backend, rate.model, rate.quant, rate.size, rate.options, rate.build, rate.source
        if not rate.group:
            by_run.setdefault(run, {})[rate.test] = rate, place
    found = [dict(tests.values()) for tests in by_run.values()]
    return [run for run in found if len(run) > GIVEN and len({rate.kind for rate in run}) == 2]


def given_of(run: Collection[Published]) -> list[Published]:
    """As the manual advises: the shortest and the longest test of each phase. The fifth is a middle one."""
    phases = [
        sorted((rate for rate in run if rate.kind == kind), key=lambda rate: rate.depth + rate.tokens)
        for kind in ("pp", "tg")
    ]
    given = list(dict.fromkeys(phase[end] for phase in phases for end in (0, -1)))
    while len(given) < GIVEN:
        rest = max(([rate for rate in phase if rate not in given] for phase in phases), key=len)
        given.append(rest[len(rest) // 2])
    return given


def _as_a_log(rates: Sequence[Published]) -> str:
    options = rates[0].options
    settings = {"n_batch": options.batch, "n_ubatch": options.ubatch, "fa": int(options.flash_attn)}
    columns = settings | {"type_k": options.cache.key, "type_v": options.cache.value}
    lines: list[list[object]] = [[*columns, "test", "t/s"]]
    for rate in rates:
        lines.append([*columns.values(), rate.test, rate.tokens_per_s])
    table = "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)
    return f"{table}\nbuild: 0000000 ({rates[0].build})\n"


def after_calibrating(run: dict[Published, int], uncalibrated: Device) -> Iterator[dict[str, float]]:
    """The rest of a run, as `kb.calibrate` predicts it from the given rates.

    The naive rule is the roofline, times the factor of the given rates of the same phase.
    """
    given = given_of(run)
    setup = setup_of(given[0], uncalibrated)
    device = calibrate(_as_a_log(given), setup.model, uncalibrated, variant=setup.variant).device
    setup = setup_of(given[0], device)
    modelled = {rate: rate_of(setup, *rate.counts, setup.ops(*rate.counts)) for rate in run}
    for rate in (rate for rate in run if rate not in given):
        alike = [one for one in given if one.kind == rate.kind]
        share = geometric_mean(one.tokens_per_s / modelled[one].roofline_tokens_per_s for one in alike)
        own = modelled[rate]
        yield {
            "place": run[rate],
            "calibrated": rate.tokens / own.tokens_per_s,
            "calibrated_inside": float(own.low <= rate.tokens_per_s <= own.high),
            "calibrated_naive": rate.tokens / own.roofline_tokens_per_s / share,
        }


def _of_calibrations() -> pd.DataFrame:
    """Each starts from a fit that has not seen the run's model."""
    rows: list[dict[str, float]] = []
    for run in runs():
        rate = next(iter(run))
        blind = _fit(rate.backend, _about(rate)["shape"])
        rows += after_calibrating(run, with_the_fit(rate.device, rate.backend, blind))
    return pd.DataFrame(rows).set_index("place")


def _with_the_fit_of(others: list[Device], device: Device) -> Device:
    """With the fitted figures of the device that has its chip, or else those that all the devices share."""
    same = next((other for other in others if other.chip == device.chip), None)
    names = same.fit.figures if same else device.fit.figures
    return device.with_figures({name: (same or others[0]).figures[name] for name in names})


@cache
def _hexagons(unseen_model: str | None) -> HexagonBuilds:
    """A model of the pull request's own table can be left out of the fit of the devices' figures."""

    @cache
    def device(name: str) -> Device:
        own = load_device(name)
        if unseen_model:
            own = _with_the_fit_of(studies.hexagons_by_model().blind[unseen_model], own)
        return own.model_copy(update={"generations": ()})

    return HexagonBuilds(_observation(rate, device(rate.device)) for rate in rates_on(["hexagon"]).values())


@cache
def _of_hexagon() -> pd.DataFrame:
    def unseen(shape: str, out: np.ndarray) -> np.ndarray:
        blind = _hexagons(shape if shape in studies.hexagons_by_model().blind else None)
        return blind.seconds(blind.without(out))[out]

    fitted = _hexagons(None)
    table = fitted.table.assign(
        fitted=fitted.seconds(fitted.whole),
        unseen_model=left_out(fitted.table["shape"], unseen),
        parameters=studies.hexagons_by_model().unknowns + round(fitted.effective_count()),
    )
    # Nothing else speaks of their build.
    table.loc[table["group"] == "fitted", "unseen_model"] = np.nan
    return table.set_axis(list(rates_on(["hexagon"])))


def fits() -> dict[str, BackendFit]:
    """By backend, fitted to every rate."""
    of_hexagon = _hexagons(None).fit_of()._replace(errors=intervals.of_hexagon(_of_hexagon()))
    by_backend = {backend: _fit(backend) for backend in FITTED_BACKENDS} | {"hexagon": of_hexagon}
    drift = {name: round(intervals.drift(phase), 4) for name, phase in intervals.REGIMES.items()}
    return {backend: fit._replace(drift=drift) for backend, fit in by_backend.items()}


def predictions() -> pd.DataFrame:
    """What is stored: a row for each rate of the corpus, in its order. The times are seconds."""
    return pd.concat([of_gpus(), of_cpus(), _of_hexagon()]).sort_index()[_PREDICTED].join(_of_calibrations())


@cache
def stored() -> pd.DataFrame:
    """A row for each rate of the corpus, with its stored predictions."""
    return pd.DataFrame(map(_about, corpus())).join(pd.read_csv(STORED), validate="one_to_one")
