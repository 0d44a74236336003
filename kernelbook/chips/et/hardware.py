"""What the instruction set fixes, and the parameters that a device file must give.

The chip has shires of minions. A minion is a small core with two harts (hardware threads) and a matrix engine.
"""

from kernelbook.device.device import Device, Figure
from kernelbook.device.hardware import Equivalents, Hardware, needs

HARTS_PER_MINION = 2
LANES = 8  # f32 values in a vector register
LINE = 16  # f32 values in a cache line, and so the side of a tile
LINE_BYTES = 64
TILE = (LINE, LINE)
TILE_BYTES = LINE * LINE_BYTES  # also the most that one copy or prefetch moves, and all 32 registers
REGISTERS = "registers"

_NEEDS = {
    **needs("count", "shires", "minions_per_shire"),
    **needs("size", "l1_scratchpad", "l2_scratchpad", "l3_size"),
    **needs("bandwidth", l3_bandwidth="reading L3", tile_bandwidth="tiles from DRAM", row_bandwidth="rows from DRAM"),
    **needs("bandwidth", reread_bandwidth="loading tiles again"),
    **needs("time", l2_latency="waiting for L2", l3_latency="waiting for L3", dram_latency="waiting for DRAM"),
    **needs("time", tile_load_l2="waiting for tiles from L2", tile_load_l3="waiting for tiles from L3"),
    **needs("time", tile_load_dram="waiting for tiles from DRAM", panel_load="loading panels"),
    **needs("time", tile_send="passing sums on", panel_transpose="transposing in software"),
    **needs("time", tensor_row="the matrix engine", tensor_start="starting the matrix engine"),
    **needs("time", instruction="vector instructions", chunked_block="the old GEMV's arithmetic"),
    **needs("time", barrier="barriers", counter="signals between harts", global_store="uncached stores"),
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


HARDWARE = Hardware(_NEEDS, equivalents=_for_generic_engines)
