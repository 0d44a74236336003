"""What the instruction set fixes, and the parameters that a device file must give.

The chip has shires of minions. A minion is a small core with two harts (hardware threads) and a matrix engine.
"""

from kernelbook.device.device import Device, Figure
from kernelbook.device.hardware import Equivalents, Hardware

HARTS_PER_MINION = 2
LANES = 8  # f32 values in a vector register
LINE = 16  # f32 values in a cache line, and so the side of a tile
LINE_BYTES = 64
TILE = (LINE, LINE)
TILE_BYTES = LINE * LINE_BYTES  # also the most that one copy or prefetch moves, and all 32 registers
REGISTERS = "registers"

_NEEDS = {
    **dict.fromkeys(["shires", "minions_per_shire"], "count"),
    **dict.fromkeys(["l1_scratchpad", "l2_scratchpad", "l3_size"], "size"),
    **dict.fromkeys(["l3_bandwidth", "tile_bandwidth", "row_bandwidth"], "bandwidth"),
    **dict.fromkeys(["l2_latency", "l3_latency", "dram_latency"], "time"),
    **dict.fromkeys(["tile_load_l2", "tile_load_l3", "tile_load_dram", "panel_load", "tile_send"], "time"),
    **dict.fromkeys(["tensor_row", "tensor_start", "instruction", "chunked_block", "panel_transpose"], "time"),
    **dict.fromkeys(["barrier", "counter", "global_store"], "time"),
}


def minions(device: Device) -> int:
    return device.size("shires") * device.size("minions_per_shire")


def _for_generic_engines(device: Device) -> Equivalents:
    """A worker is a minion, with its part of the shire's scratchpad."""
    peak = 2 * LANES * minions(device)
    source = "Vector code on an in-order core. The striped GEMV's instructions reach a sixth of the peak."
    rate = Figure(value=peak / 6, unit="FLOP/cycle", status="assumed", range=(peak / 16, peak / 2), source=source)
    return {
        "compute_rate": rate,
        "workers": minions(device),
        "blocks_per_worker": 1,
        "local_size": device.size("l2_scratchpad") // device.size("minions_per_shire"),
        "cache_size": device.size("l3_size"),
        "line_size": LINE_BYTES,
        "incoherent_line": LINE_BYTES,
        "copy_bandwidth": "row_bandwidth",
        "cache_bandwidth": "l3_bandwidth",
        "copy_latency": "tile_load_dram",
        "step_time": "tensor_start",
    }


HARDWARE = Hardware(_NEEDS, optional={"reread_bandwidth": "bandwidth"}, equivalents=_for_generic_engines)
