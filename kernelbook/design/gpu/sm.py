"""One SM: its sizes, its pipes, and how many of a kernel's blocks it holds."""

from functools import lru_cache
from typing import Any, NamedTuple

from kernelbook.device import gpu
from kernelbook.device.device import Device
from kernelbook.device.hardware import UNITS_OF_MATRICES, Hardware
from kernelbook.shapes import F32, ceil_div, round_up

ISSUE, FMA, MATRIX, LOAD_STORE, LINK = "issue slots", "FMA", "matrix units", "load/store", "link to L2"
# Each with the parameters that price its work. Every scheduler has its own of the first three.
PIPES = {
    ISSUE: ("instruction", "address_issue", "convert_issue", "step_time"),
    FMA: ("compute_rate",),
    MATRIX: tuple(f"{unit}{sums}_rate" for unit in UNITS_OF_MATRICES for sums in ("", "_f16")),
    LOAD_STORE: ("local_bandwidth", "load_bandwidth", "spill_time"),
    LINK: ("worker_bandwidth",),
}
OF_THE_CHIP = {"L2": ("cache_bandwidth", "spilling_bandwidth"), "DRAM": ("copy_bandwidth",)}

MOST_THREADS = 1024  # of a block
USUAL_THREADS = 256
_SPARE_REGISTERS = 20  # of a thread, for addresses and counters


class Sm(NamedTuple):
    """The sizes are the device's parameters of these names."""

    workers: int
    blocks_per_worker: int
    threads_per_worker: int
    warp_size: int
    schedulers: int
    register_size: int
    thread_registers: int
    local_size: int
    l1_size: int
    cache_size: int
    line_size: int
    access_size: int
    load_size: int
    unpack_ops: int
    name: str  # of the device
    block_local_size: int  # the most shared memory that a block may declare
    architecture: str
    units: tuple[str, ...]  # of matrices, the newest last
    features: tuple[str, ...]
    renamed: tuple[tuple[str, str], ...]  # the rates and times that the chip has under a name of its own

    def own_name(self, name: str) -> str:
        return dict(self.renamed).get(name, name)


@lru_cache(maxsize=64)
def sm_of(device: Device, hardware: Hardware) -> Sm | None:
    """None if the device has no warps."""
    if not (gpu.is_gpu(device) and "warp_size" in device.figures):
        return None
    facts = gpu.facts_of(device, hardware)
    own = {name: one for name, one in hardware.equivalents(device).items() if name not in device.figures}
    own |= {
        f"{unit}_f16_rate": f"{unit}_rate" for unit in UNITS_OF_MATRICES if f"{unit}_f16_rate" not in device.figures
    }
    sizes: Any = {name: own.get(name) or device.size(name) for name in Sm._fields[: Sm._fields.index("name")]}
    return Sm(
        **sizes,
        name=device.name,
        block_local_size=min(facts.block_local_kib << 10 or sizes["local_size"], sizes["local_size"]),
        architecture=gpu.architecture_of(device, hardware),
        units=tuple(unit for unit in UNITS_OF_MATRICES if f"{unit}_rate" in device.figures),
        features=tuple(facts.features),
        renamed=tuple((name, one) for name, one in own.items() if isinstance(one, str)),
    )


class Occupancy(NamedTuple):
    threads: int  # of a block
    states_threads: bool  # by a method. If not, a compiler puts in the barriers
    shared_bytes: int  # of a block, without what a compiler keeps in registers
    registers: int  # of a thread
    spilled: int  # registers that a thread needs beyond those
    blocks: int  # that an SM has room for
    limit: str  # what sets that
    beyond_l1: float  # the share of the spills that finds no room there

    def spilled_of(self, live: float) -> float:
        """Of so many registers that an inner loop uses. A compiler spills all the others first."""
        return min(max(_SPARE_REGISTERS + live - self.registers, 0), self.spilled)


def occupancy(sm: Sm, threads: int, is_stated: bool, shared_bytes: int, held_bytes: int, working: float) -> Occupancy:
    """A block holds `held_bytes` in its registers throughout, and a thread needs `working` more for a step."""
    in_whole_warps = round_up(threads, sm.warp_size)
    allowed = min(sm.thread_registers, sm.register_size // F32 // in_whole_warps)
    needed = _SPARE_REGISTERS + ceil_div(held_bytes, F32 * threads) + round(working)
    registers = max(min(needed, allowed), 1)
    room = {
        "threads": sm.threads_per_worker // in_whole_warps,
        "the most blocks that an SM takes": sm.blocks_per_worker,
        "shared memory": sm.local_size // max(shared_bytes, 1),
        "registers": sm.register_size // F32 // (registers * in_whole_warps),
    }
    blocks = min(room.values())
    limit = " and ".join(name for name, own in room.items() if own == blocks)
    blocks, spilled = max(blocks, 1), max(needed - allowed, 0)
    spilled_bytes = blocks * threads * spilled * F32
    free = sm.l1_size - blocks * shared_bytes * (sm.l1_size > sm.local_size)  # in some chips they are one memory
    beyond_l1 = spilled_bytes / (spilled_bytes + free)
    return Occupancy(threads, is_stated, shared_bytes, registers, spilled, blocks, limit, beyond_l1)
