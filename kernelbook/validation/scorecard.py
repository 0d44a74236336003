"""Every cost model against its published measurements."""

from kernelbook.cost.device import Device
from kernelbook.validation import aie, et, hexagon, rdna, rx2, whole_models

STUDIES = {
    "et": et.validate,
    "hexagon-vtcm": hexagon.validate,
    "hexagon-rx2": rx2.validate,
    "rdna": rdna.validate,
    "aie": aie.validate,
    "gfx1151-models": whole_models.on_gfx1151,
    "hexagon-models": whole_models.on_hexagon,
    "hexagon-lfm2": whole_models.lfm2,
    "et-fallback": whole_models.on_et,
}


def scorecard() -> list[dict[str, object]]:
    return [score for validate in STUDIES.values() for score in validate().scores()]


def fitted_devices() -> list[Device]:
    """A later study builds on an earlier one's fit of the same device."""
    return list({device.name: device for validate in STUDIES.values() for device in validate().devices}.values())


def markdown() -> str:
    """The table of docs/accuracy.md."""
    header = "| Study | Cells | Fitted figures | Mean error | Worst error | Plain roofline | Best naive rule |"
    lines = [f"{header} Inside the 80% interval |", "|---" * 8 + "|"]
    row = "| {study} | {cells} | {fitted} | {mean_error:.1%} | {worst_error:.1%} | "
    row += "{roofline_error:.0%} | {naive_error:.1%} |"
    lines += [row.format_map(s) + (" |" if s["coverage"] is None else f" {s['coverage']:.0%} |") for s in scorecard()]
    return "\n".join(lines) + "\n"
