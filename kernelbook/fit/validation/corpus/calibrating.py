"""How well `kb.calibrate` predicts the rest of a published run from five of its rates."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from statistics import geometric_mean
from typing import NamedTuple

from kernelbook.device.device import Device
from kernelbook.fit.calibration.fit import calibrate
from kernelbook.fit.validation.corpus.work import setup_of
from kernelbook.models.published import Published
from kernelbook.models.rates import Rate, rate_of

GIVEN = 5


class Prediction(NamedTuple):
    rate: Published
    seconds: float
    inside: bool  # its 80% interval
    naive: float  # the roofline, times the factor of the given rates of its phase


def runs(rates: Iterable[Published]) -> list[list[Published]]:
    """The rates of one file, build and set of options that have more than `GIVEN` tests, in both phases."""
    by_run: dict[tuple[object, ...], dict[str, Published]] = {}
    for rate in rates:
        run = rate.device, rate.backend, rate.model, rate.quant, rate.size, rate.options, rate.build, rate.source
        by_run.setdefault(run, {})[rate.test] = rate
    found = [list(tests.values()) for tests in by_run.values()]
    return [run for run in found if len(run) > GIVEN and len({rate.kind for rate in run}) == 2]


def given_of(run: Sequence[Published]) -> list[Published]:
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


def _modelled(rate: Published, device: Device) -> Rate:
    setup = setup_of(rate, device)
    return rate_of(setup, *rate.counts, setup.ops(*rate.counts))


def predictions(rates: Iterable[Published], device_for: Callable[[Published], Device]) -> Iterator[Prediction]:
    """`device_for` gives the device to start from, whose fit has not seen the run's model."""
    for run in runs(rates):
        given = given_of(run)
        uncalibrated = device_for(run[0])
        setup = setup_of(run[0], uncalibrated)
        device = calibrate(_as_a_log(given), setup.model, uncalibrated, variant=setup.variant).device
        modelled = {rate: _modelled(rate, device) for rate in run}
        for rate in (rate for rate in run if rate not in given):
            alike = [one for one in given if one.kind == rate.kind]
            share = geometric_mean(one.tokens_per_s / modelled[one].roofline_tokens_per_s for one in alike)
            own = modelled[rate]
            inside = own.low <= rate.tokens_per_s <= own.high
            yield Prediction(
                rate, rate.tokens / own.tokens_per_s, inside, rate.tokens / own.roofline_tokens_per_s / share
            )
