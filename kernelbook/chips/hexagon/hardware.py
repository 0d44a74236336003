"""What the instruction sets and the backend's formats fix, and the parameters that a device file must give."""

from dataclasses import replace

from kernelbook.device.device import Device, Figure
from kernelbook.device.hardware import Equivalents, Hardware, needs
from kernelbook.device.roofline import Roofline
from kernelbook.shapes import BLOCKS, round_up, row_bytes

VTCM = "VTCM"
VECTOR = 128  # bytes in an HVX register
SIDE = 32  # of an HMX tile and of a weight tile; also the f32 lanes of a vector
TILE_BYTES = 2 * SIDE * SIDE  # an HMX tile holds f16
TILE_FLOPS = 2 * SIDE**3
SCALE_BYTES = 256  # HMX's scale and bias for each of a tile's columns

QUANTISED = ("q4_0", "q4_1", "q8_0", "mxfp4", "iq4_nl")
FLOATS = ("f16", "f32")

_NEEDS = {
    **needs("count", "arch", threads="HVX threads"),
    **needs("count", "key_vector_ops", "key_pair_ops", "softcap_ops", "mask_ops", "maximum_ops", "exp_ops"),
    **needs("size", "mapped_size", vtcm_size="the scratchpad, VTCM"),
    **needs("bandwidth", npu_bandwidth="the NPU's share of DRAM", cpu_bandwidth="the CPU's reading"),
    **needs("bandwidth", remap_bandwidth="mapping the weights"),
    **needs("rate", peak_rate="HMX at its peak", cpu_rate="the CPU's arithmetic"),
    **needs("time", enqueue="the CPU describing ops", round_trip="trips to the CPU", message="messages from the CPU"),
    **needs("time", wake="waking threads", poll="starting polling threads", hmx_lock="locking HMX"),
    **needs("time", dma_request="waiting for the DMA", dma_row="the DMA's rows", dequantise_tile="dequantising"),
    **needs("time", dot_tile="quantised dots", flat_dot_tile="quantised dots", vector_op="quantised dots"),
    **needs("time", dot_vector="float dots", reduce_row="summing lanes", attention_op="attention on HVX"),
    **needs("time", load_vector="loads without DMA", store_vector="storing results", convert_vector="making f16 tiles"),
    **needs("time", quantise_vector="quantising activations", transpose_vector="transposing into tiles"),
    **needs("time", softmax_row="the softmax's rows", softmax_vector="the softmax's scores"),
    **needs("time", stream_vector="norms, sums and copies", sigmoid_vector="sigmoids", gelu_vector="GELU"),
    **needs("time", recurrence_vector="the recurrence", chunk_vector="the recurrence in chunks"),
}


def _for_generic_engines(device: Device) -> Equivalents:
    """A worker is an HVX thread, with its share of VTCM. There is no cache, and `peak_rate` is HMX's."""
    peak = 2 * SIDE * device.size("threads")
    source = "A multiply and an add in each f32 lane of each HVX thread, at a cycle or more each."
    rate = Figure(value=peak / 2, unit="FLOP/cycle", status="assumed", range=(peak / 8, peak), source=source)
    return {
        "workers": device.size("threads"),
        "blocks_per_worker": 1,
        "local_size": device.size("vtcm_size") // device.size("threads"),
        "cache_size": 0,
        "line_size": VECTOR,
        "copy_bandwidth": "npu_bandwidth",
        "cache_bandwidth": "npu_bandwidth",
        "worker_bandwidth": "npu_bandwidth",
        "copy_latency": "dma_request",
        "compute_rate": rate,
    }


def _roofline_of_hvx(device: Device) -> Roofline:
    """The peak is one vector of int8 multiply-adds in each thread's cycle."""
    peak = 2 * VECTOR * device.size("threads") / device.cost("clock")
    return Roofline(peak, 1 / device.cost("dram_bandwidth"))


HARDWARE = Hardware(_NEEDS, falls_back=False, equivalents=_for_generic_engines)
WITHOUT_HMX = replace(HARDWARE, roofline=_roofline_of_hvx)  # as the backend of January 2026 used these chips


def tile_in_dram(weight_type: str) -> int:
    """Bytes of 32 rows x one block, as the host repacks a quantised weight."""
    return SIDE * BLOCKS[weight_type][1]


def tile_in_vtcm(weight_type: str) -> int:
    """The DMA pads each tile to whole vectors."""
    return round_up(tile_in_dram(weight_type), VECTOR)


def raw_row(weight_type: str, k: int) -> int:
    """Bytes of VTCM for each row of a weight, as it arrives."""
    return k * tile_in_vtcm(weight_type) // SIDE**2 if weight_type in QUANTISED else row_bytes(weight_type, k)


def from_dram(size: float) -> dict[str, float]:
    """Traffic of `size` bytes. The NPU gets less than the DRAM's peak, and never more."""
    return {"npu_bandwidth": size, "dram_bandwidth": size}
