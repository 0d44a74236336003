"""Every cost model against its published measurements."""

from kernelbook.studies.et import published as et
from kernelbook.studies.hexagon import published as hexagon

STUDIES = {"et": et.validate, "hexagon-vtcm": hexagon.validate}


def scorecard() -> list[dict[str, object]]:
    return [score for validate in STUDIES.values() for score in validate().scores()]
