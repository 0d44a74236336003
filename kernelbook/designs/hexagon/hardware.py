"""What the instruction sets and the backend's formats fix, and the figures that a device file must give."""

from kernelbook.shapes import BLOCKS, round_up, row_bytes

VTCM = "VTCM"
VECTOR = 128  # bytes in an HVX register
SIDE = 32  # of an HMX tile and of a weight tile; also the f32 lanes of a vector
TILE_BYTES = 2 * SIDE * SIDE  # an HMX tile holds f16
TILE_FLOPS = 2 * SIDE**3
SCALE_BYTES = 256  # HMX's scale and bias for each of a tile's columns

QUANTISED = ("q4_0", "q4_1", "q8_0", "mxfp4", "iq4_nl")
FLOATS = ("f16", "f32")

FIGURES = {
    **dict.fromkeys(["arch", "threads"], "count"),
    **dict.fromkeys(["vtcm_size", "mapped_size"], "size"),
    **dict.fromkeys(["npu_bandwidth", "cpu_bandwidth", "remap_bandwidth"], "bandwidth"),
    "cpu_rate": "rate",
    **dict.fromkeys(["enqueue", "round_trip", "wake", "poll", "hmx_lock", "dma_request", "dma_row"], "time"),
    **dict.fromkeys(["dequantise_tile", "dot_tile", "flat_dot_tile", "dot_vector", "reduce_row"], "time"),
    **dict.fromkeys(["load_vector", "store_vector", "convert_vector", "quantise_vector", "transpose_vector"], "time"),
    **dict.fromkeys(["softmax_row", "softmax_vector", "attention_op", "vector_op", "message"], "time"),
    **dict.fromkeys(["stream_vector", "sigmoid_vector", "gelu_vector", "recurrence_vector"], "time"),
}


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
