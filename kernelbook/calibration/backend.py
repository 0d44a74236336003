"""The backend that a log was measured on."""

import re
from collections.abc import Sequence

from kernelbook.backends.joining import backend_of, backends_of
from kernelbook.cost.device import Device
from kernelbook.design.catalogue import DesignLike, DeviceLike, load_device
from kernelbook.logs.rows import Row

# By llama-bench's names. Its "CPU" and "BLAS" stand beside the others, and say nothing of them.
_BACKENDS = {"cuda": "cuda", "rocm": "rocm", "hip": "rocm", "vulkan": "vulkan", "metal": "metal", "mtl": "metal"}


def _named_in(rows: Sequence[Row]) -> list[str]:
    words = (word for row in rows for word in re.findall("[a-z]+", str(row.settings.get("backend", "")).lower()))
    return list(dict.fromkeys(_BACKENDS[word] for word in words if word in _BACKENDS))


def device_of_the_log(
    rows: Sequence[Row], given: DeviceLike, design: DesignLike, backend: str | None
) -> tuple[Device, list[str]]:
    """On the backend that is asked for, or else on the log's if the chip has that. With notes on the choice."""
    device = load_device(given, design, backend)
    named = _named_in(rows)
    if not named or backend_of(device) in (None, *named):
        return device, []
    may_switch = backend is None and device.chip and not isinstance(given, Device) and device.build is None
    if may_switch and named[0] in backends_of(device):
        return load_device(given, design, named[0]), [f"The backend is taken as {named[0]}, as the log says."]
    return device, [f"The log's backend is {named[0]}, and it is fitted as {backend_of(device)}."]
