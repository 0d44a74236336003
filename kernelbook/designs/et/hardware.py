"""What the instruction set fixes, and the figures that a device file must give."""

HARTS_PER_MINION = 2
LANES = 8  # f32 values in a vector register
LINE = 16  # f32 values in a cache line, and so the side of a tile
LINE_BYTES = 64
TILE_BYTES = LINE * LINE_BYTES  # also the most that one copy or prefetch moves, and all 32 registers

FIGURES = {
    **dict.fromkeys(["shires", "minions_per_shire"], "count"),
    **dict.fromkeys(["l1_scratchpad", "l2_scratchpad", "l3_size"], "size"),
    **dict.fromkeys(["l3_bandwidth", "tile_bandwidth", "row_bandwidth"], "bandwidth"),
    **dict.fromkeys(["l2_latency", "l3_latency", "dram_latency"], "time"),
    **dict.fromkeys(["tile_load_l2", "tile_load_l3", "tile_load_dram", "panel_load", "tile_send"], "time"),
    **dict.fromkeys(["tensor_row", "tensor_start", "instruction", "chunked_block", "panel_transpose"], "time"),
    **dict.fromkeys(["barrier", "counter", "global_store"], "time"),
}
OPTIONAL_FIGURES = {"reread_bandwidth": "bandwidth"}


def from_dram(size: float, pattern: str) -> dict[str, float]:
    """Traffic of `size` bytes. DRAM gives each pattern of access its own rate, and never more than its peak."""
    return {"dram_bandwidth": size, pattern: size}


def missing_l3(first: int, count: int, pieces: int, size: int, l3_size: int) -> float:
    """How many come from DRAM, of `count` pieces read at once from number `first` of a repeating sweep.

    The weight has `pieces` pieces and `size` bytes. It starts cold, and after the first sweep L3 holds as
    much of it as fits. That is the most that any cache could do; `docs/et.md` gives the evidence for it.
    """
    distinct = min(count, pieces)
    cold = min(distinct, max(pieces - first, 0))
    return cold + (distinct - cold) * max(1 - l3_size / size, 0)
