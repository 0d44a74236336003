"""Every cost model against its published measurements."""

from kernelbook.device.device import Device
from kernelbook.fit.validation import aie, et, hexagon, rdna, rx2, whole_models
from kernelbook.fit.validation.corpus import studies
from kernelbook.fit.validation.scoring import Score
from kernelbook.text import Table

_OF_PULL_REQUESTS = {
    "et": et.validate,
    "hexagon-vtcm": hexagon.validate,
    "hexagon-rx2": rx2.validate,
    "rdna": rdna.validate,
    "aie": aie.validate,
    "hexagon-models": whole_models.on_hexagon,
    "hexagon-lfm2": whole_models.lfm2,
    "et-fallback": whole_models.on_et,
}
STUDIES = _OF_PULL_REQUESTS | {"gpus": studies.on_gpus, "hexagon-builds": studies.on_hexagon}
# By heading: the field of a score, and its format.
_COLUMNS = {
    "Study": ("study", ""),
    "Cells": ("cells", ""),
    "Fitted figures": ("fitted", ""),
    "Mean error": ("mean_error", ".1%"),
    "Worst error": ("worst_error", ".1%"),
    "Plain roofline": ("roofline_error", ".0%"),
    "Best naive rule": ("naive_error", ".1%"),
    "Inside the 80% interval": ("coverage", ".0%"),
}


def scorecard() -> list[Score]:
    return [score for validate in STUDIES.values() for score in validate().scores()]


def fitted_devices() -> list[Device]:
    """A later study builds on an earlier one's fit of the same device."""
    latest = {device.name: device for validate in _OF_PULL_REQUESTS.values() for device in validate().devices}
    return list(latest.values())


def markdown() -> str:
    """The table of docs/accuracy.md."""
    rows = []
    for score in scorecard():
        fields = dict(score)
        rows.append(["" if fields[name] is None else format(fields[name], spec) for name, spec in _COLUMNS.values()])
    return Table(list(_COLUMNS), rows).compact_markdown() + "\n"
