"""Every cost model against its published measurements."""

from kernelbook.studies.et import published as et

STUDIES = {"et": et.validate}


def scorecard() -> list[dict[str, object]]:
    return [score for validate in STUDIES.values() for score in validate().scores()]
