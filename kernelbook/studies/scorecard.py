"""Every cost model against its published measurements."""

from kernelbook.studies.aie import published as aie
from kernelbook.studies.et import published as et
from kernelbook.studies.hexagon import published as hexagon
from kernelbook.studies.rdna import published as rdna
from kernelbook.studies.rx2 import published as rx2

STUDIES = {
    "et": et.validate,
    "hexagon-vtcm": hexagon.validate,
    "hexagon-rx2": rx2.validate,
    "rdna": rdna.validate,
    "aie": aie.validate,
}


def scorecard() -> list[dict[str, object]]:
    return [score for validate in STUDIES.values() for score in validate().scores()]
