"""A user's log as observations: one run on one backend, with the repeats of each test as their mean."""

from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from kernelbook.catalogue import DesignLike, DeviceLike, load_device
from kernelbook.device.backends import backend_of, backends_of
from kernelbook.device.device import Device
from kernelbook.errors import InputError, choose
from kernelbook.fit.observations import Observation, of_ops, of_rate
from kernelbook.logs import repeats
from kernelbook.logs.costing import counts_of, op_of, prompts_in
from kernelbook.logs.machines import backends_of_row, require_of_the_device
from kernelbook.logs.pairing import choose_setting
from kernelbook.logs.rows import Call, Log, Row, Test, names_in, one_of_each
from kernelbook.logs.settings import USED, setup_for, used
from kernelbook.models.pricing import price
from kernelbook.models.rates import PHASES
from kernelbook.models.setup import Setup
from kernelbook.shapes import ceil_div

_MOST_TESTS = 300
_MOST_FOLDS = 16
_USUAL_SCATTER = 0.05  # on a quiet machine, runs stay within this
_MOST_SCATTER = 0.5  # that of two runs of which one is twice as fast: their mean then describes neither


class _Case(NamedTuple):
    """What repeats have in common."""

    test: Test | Call
    unit: str
    counts: tuple[int, int, int] | None  # n_prompt, n_gen and depth
    settings: tuple[Any, ...]  # those of `USED`


def _one_title_for_each_test(rows: list[Row]) -> bool:
    """Such titles head the parts of one run, and do not tell runs apart."""
    return len({row.test for row in rows}) == len({(row.test, row.title) for row in rows})


def one_run(log: Log, where: Mapping[str, Any]) -> list[Row]:
    """The rows that `where` picks. They must be of one build under one set of settings, as a device is."""
    rows = list(log)
    names = ["side", "build", "title", *names_in(log)]
    for name, value in where.items():
        name = choose_setting(name, log)
        wanted = choose(name, value, dict.fromkeys(str(row.attribute(name)) for row in rows))
        rows = [row for row in rows if str(row.attribute(name)) == wanted]
    for name in names:
        values = list(dict.fromkeys(value for row in rows if (value := row.attribute(name)) is not None))
        titled_apart = name == "title" and _one_title_for_each_test(rows)
        if len(values) > 1 and name not in USED and not titled_apart:
            listed = ", ".join(f"{value!r:.60}" for value in values[:6])
            raise InputError(
                f"the rows of {log.name} differ in {name} ({listed}): pick one, as with --where '{name}={values[0]}'"
            )
    return rows


def device_of_the_log(
    rows: Sequence[Row], given: DeviceLike, design: DesignLike, backend: str | None
) -> tuple[Device, list[str]]:
    """On the log's backend, with notes on that. Rows of another device or of another backend are refused."""
    device = load_device(given, design, backend)
    require_of_the_device(rows, device)
    named = list(filter(None, map(backends_of_row, one_of_each(rows))))
    if not named or backend_of(device) is None:
        return device, []
    possible = [name for name in named[0] if name in backends_of(device) and all(name in own for own in named)]
    if backend_of(device) in possible:
        return device, []
    if not possible:
        raise InputError("the log's rows ran on several backends, and a device file describes one: cut the others out")
    if backend is not None or isinstance(given, Device) or device.calibrated:
        raise InputError(
            f"the log's backend is {possible[0]}, and {device.name} is taken on {backend_of(device)}: "
            f"name the chip itself, with --backend {possible[0]}"
        )
    return load_device(given, design, possible[0]), [f"The backend is taken as {possible[0]}, as the log says."]


def _names(cases: list[_Case]) -> list[str]:
    """Name each case by its test, and by whatever else tells the cases apart."""
    rates = [case for case in cases if isinstance(case.test, Test)]
    varying = [place for place in range(len(USED)) if len({case.settings[place] for case in rates}) > 1]
    depths = Counter((case.test, case.settings) for case in rates)
    names = []
    for case in cases:
        test = case.test
        if isinstance(test, Call):
            names.append(str(test))
            continue
        if case.counts and depths[test, case.settings] > 1:  # llama-cli's decode, after prompts of several lengths
            test = test._replace(depth=case.counts[2])
        names.append(", ".join([str(test), *(f"{USED[place]}={case.settings[place]}" for place in varying)]))
    return names


def observations_of(
    rows: list[Row], setup: Setup | None, device: Device, design: DesignLike, variant: str
) -> list[Observation]:
    """Of the rows that can be modelled. Without a setup, only the ops can be."""
    prompts = prompts_in(rows)
    groups: dict[_Case, list[Row]] = {}
    for row in rows:
        settings = tuple(map(used(row).get, USED))
        groups.setdefault(_Case(row.test, row.unit, counts_of(row, prompts), settings), []).append(row)
    sample = list(groups)[:: ceil_div(len(groups), _MOST_TESTS)]
    seen: list[Observation] = []
    for name, case in zip(_names(sample), sample, strict=True):
        same = groups[case]
        mean = fmean(row.value for row in same)
        fields = {"configuration": len(seen) % _MOST_FOLDS, "about": {"test": name}, "repeats": same}
        if isinstance(case.test, Call):
            op = op_of(case.test)
            if op and case.unit == "us":
                seen.append(of_ops(price({op: 1}, device, design, variant), device, mean / 1e6, **fields))
        elif setup and case.counts:
            phase = PHASES.get(str(case.test.kind), "mixed")
            seen.append(of_rate(setup_for(same[0], setup), phase, case.counts, mean, **fields))
    return seen


class Agreement(NamedTuple):
    scatter: dict[str, float]  # by kind of observation: that of its least steady test
    notes: list[str]


def agreement(seen: list[Observation], log_name: str) -> Agreement:
    """Refuses a log in which a test's measurements are too far apart to have a mean."""
    scatter: dict[str, float] = {}
    notes = []
    for kind in dict.fromkeys(one.kind for one in seen):
        own = [one for one in seen if one.kind == kind]
        worst = max(own, key=lambda one: repeats.scatter(one.repeats))
        scatter[kind] = repeats.scatter(worst.repeats)
        if scatter[kind] <= _USUAL_SCATTER:
            continue
        finding = f"{log_name}, {repeats.disagreement(worst.about['test'], worst.repeats)}."
        others = sum(repeats.scatter(one.repeats) > _USUAL_SCATTER for one in own) - 1
        if others:
            finding += f" So do those of {others:,} other test(s), by no more."
        advice = repeats.how_to_pick(worst.repeats)
        if scatter[kind] > _MOST_SCATTER:
            raise InputError(f"in {finding} That is too far apart to fit. {advice}")
        widened = f"The mean is fitted, and the {kind} intervals allow for a spread of {scatter[kind]:.0%}."
        notes.append(f"In {finding} {widened} {advice}")
    return Agreement(scatter, notes)
