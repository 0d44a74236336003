"""The parameters that a device file must give."""

from kernelbook.device.device import Device
from kernelbook.device.hardware import Equivalents, Hardware, needs

_NEEDS = {
    **needs("count", "column_count"),
    **needs("size", "l1_size", "stack_size"),
    **needs("bandwidth", npu_bandwidth="the NPU's share of DRAM", channel_bandwidth="a column's DMA channel"),
    **needs("rate", core_rate="a core's arithmetic"),
    **needs("time", row="each result's fixed cost", descriptor="issuing descriptors", task_wait="the host's waits"),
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
