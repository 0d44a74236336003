"""Hypothesis strategies for the plans of every design: any op that it models, its overrides, and any device."""

from hypothesis import reject
from hypothesis import strategies as st

import kernelbook as kb
from kernelbook.catalogue import load_device
from kernelbook.design.plan import VARIANTS
from kernelbook.shapes import FlashAttn, MulMat, MulMatId


def sizes(most, unit=1):
    """Spread evenly over their logarithms, since a loop of five rounds can go wrong where one of 5,000 does not."""
    return st.sampled_from([unit * round((most // unit) ** (place / 200)) for place in range(201)])


def some_of(**overrides):
    return st.fixed_dictionaries({}, optional=overrides)


def one_of(*values):
    return st.sampled_from(values)


def products(rows, k, tokens, *types, **others):
    return st.builds(MulMat, rows, k, tokens, st.sampled_from(types or ["f32"]), **others)


SWITCH = st.booleans()
ATTENTION = st.builds(
    lambda kv_heads, group, *rest, mask: FlashAttn(kv_heads * group, kv_heads, *rest, mask=mask),
    *(sizes(8), sizes(8), sizes(600), sizes(6000), one_of(40, 64, 128, 256), one_of(64, 128)),
    mask=SWITCH,
)
HEXAGON_OPS = st.one_of(
    products(sizes(9000), sizes(8192, 32), sizes(1500), "q4_0", "q8_0", "f16", "f32"),
    products(sizes(2048, 32), sizes(4096, 32), sizes(1500), "q4_0", "f16"),
    products(sizes(600), sizes(512, 32), sizes(80), "f16", batch=one_of((1, 1), (7, 1)), repeat=one_of((1, 1), (4, 2))),
    st.builds(MulMatId, sizes(3000), sizes(3072, 32), sizes(300), one_of(8, 32), sizes(8), SWITCH, st.just("q4_0")),
    ATTENTION,
)

# For each design: its device, its ops and its overrides.
DESIGNS = {
    "et": (
        "et-soc-1",
        products(sizes(130_000, 16) | sizes(130_000), sizes(2048, 16), sizes(600)),
        some_of(
            kernel=one_of("chunked", "striped", "serial", "pipelined"),
            window=sizes(16),
            buffer_depth=sizes(6),
            reuse=sizes(32),
            prefetch=SWITCH,
            wait_consumed=SWITCH,
            shires=sizes(32),
        ),
    ),
    "hexagon-vtcm": (
        "s25+",
        HEXAGON_OPS,
        some_of(
            vtcm_size=one_of(1, 2),
            threads=sizes(8),
            depth=sizes(32),
            chunk_tokens=sizes(128, 32),
            chunk_rows=sizes(128, 32),
            block_keys=sizes(256, 64),
            early_fetch=SWITCH,
            hold_lock=SWITCH,
            pipelined=SWITCH,
            wait_dma=one_of(True, True, False),
            wait_hmx=one_of(True, True, False),
        ),
    ),
    "hexagon-rx2": (
        "8gen2",
        products(sizes(9000), one_of(64, 2048), sizes(300), "q4_0", "q8_0") | ATTENTION,
        some_of(threads=sizes(8), wait_dma=SWITCH),
    ),
    "rdna": (
        "gfx1151",
        products(sizes(9000), sizes(8192, 128), sizes(8)) | products(sizes(400), sizes(4096, 128), sizes(9000)),
        some_of(
            kernel=one_of("mmvf", "tall-skinny"),
            depth=st.integers(0, 4),
            grid=sizes(64),
            double_buffered=SWITCH,
            hot_activations=SWITCH,
            wait_staged=SWITCH,
            wait_consumed=SWITCH,
        ),
    ),
    "aie": (
        "npu2",
        products(sizes(9000, 16), sizes(4096, 64), st.just(1), "bf16", batch=st.tuples(sizes(200), st.just(1))),
        some_of(
            columns=one_of(1, 2, 8),
            tile_in=one_of(1, 2),
            tile_out=one_of(2, 4, 16),
            depth=sizes(8),
            charge_descriptors=SWITCH,
            locks=SWITCH,
        ),
    ),
}


@st.composite
def requests(draw, design):
    """The arguments of `kb.plan`."""
    device, ops, overrides = DESIGNS[design]
    chosen = draw(st.just({}) | overrides)
    return {"op": draw(ops), "device": device, "design": design, "variant": draw(st.sampled_from(VARIANTS)), **chosen}


@st.composite
def plans(draw, design):
    """On the bundled device, or on one with a few parameters far from its own."""
    request = draw(requests(design))
    timed = load_device(request["device"]).timed
    changes = draw(st.dictionaries(st.sampled_from(timed), one_of("0.03x", "0.5x", "2x", "30x"), max_size=3))
    try:
        return kb.plan(**request, **changes)
    except kb.InputError:
        reject()
