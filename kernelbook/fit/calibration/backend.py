"""The backend that a log was measured on."""

from collections.abc import Sequence

from kernelbook.catalogue import DesignLike, DeviceLike, load_device
from kernelbook.device.backends import backend_of, backends_of
from kernelbook.device.device import Device
from kernelbook.errors import InputError
from kernelbook.logs.machines import backends_of_row, require_of_the_device
from kernelbook.logs.rows import Row, one_of_each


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
