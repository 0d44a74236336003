"""How far to trust a kernel's time on a GPU: as far as published timings of its architecture and its units go."""

from collections.abc import Collection

from kernelbook.design.gpu.sm import Sm
from kernelbook.device import gpu
from kernelbook.device.device import Device
from kernelbook.sim.steps import Doubt

# Assumed: so many times the error on what was measured.
_BY_ANALOGY = 1.2
_UNMEASURED = 2.0


def doubt_of(device: Device, sm: Sm, units: Collection[str], spills: bool) -> Doubt:
    fit = gpu.shipped_fit()
    own = fit.errors["own"]
    if device.calibrated and {*(device.extras or ())} & {*device.fit.figures}:  # to a log of such a kernel
        return Doubt(max(device.fit.errors["all"] ** 2 - own**2, 0) ** 0.5, own, "")
    measured = [pair.split() for pair in fit.measured]
    lacking = sorted(unit for unit in units or ["fma"] if [sm.architecture, unit] not in measured)
    never = [unit for unit in lacking if unit not in {own for _, own in measured}]
    like = gpu.like(sm.architecture)
    if not {sm.architecture, like} & {architecture for architecture, _ in measured}:
        factor, reason = _UNMEASURED, f"no timing in the fit covers {sm.architecture or 'an unknown architecture'}"
    elif never:
        factor, reason = _UNMEASURED, f"no timing in the fit covers {' or '.join(never)}"
    elif lacking:
        factor = _BY_ANALOGY
        reason = f"the fit has timings of {' and '.join(lacking)} only on other architectures than {sm.architecture}"
    else:
        factor, reason = 1, ""
    if spills:
        factor *= fit.errors["with_spills"]
        reason = ", and ".join(filter(None, [reason, "what a spill costs depends on the compiler"]))
    return Doubt(factor * fit.errors["shared"], factor * own, reason)
