"""The parameters that a device file must give."""

from kernelbook.device.device import Device
from kernelbook.device.hardware import Equivalents, Hardware

_NEEDS = {
    "column_count": "count",
    **dict.fromkeys(["l1_size", "stack_size"], "size"),
    **dict.fromkeys(["npu_bandwidth", "channel_bandwidth"], "bandwidth"),
    "core_rate": "rate",
    **dict.fromkeys(["row", "descriptor", "task_wait"], "time"),
}


def _for_generic_engines(device: Device) -> Equivalents:
    """A worker is the one core of a column that the GEMV uses. There is no cache."""
    return {
        "workers": device.size("column_count"),
        "blocks_per_worker": 1,
        "local_size": device.size("l1_size") - device.size("stack_size"),
        "cache_size": 0,
        "copy_bandwidth": "npu_bandwidth",
        "cache_bandwidth": "npu_bandwidth",
        "worker_bandwidth": "channel_bandwidth",
        "step_time": "row",
    }


HARDWARE = Hardware(_NEEDS, equivalents=_for_generic_engines)
