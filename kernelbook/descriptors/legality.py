"""Whether a descriptor, as it is written and where it stands, fits the hardware. NPU1 and NPU2 have the same limits.

The rules were read from mlir-aie's verifier and lowering, and not checked against the compiler.
"""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

from kernelbook.descriptors.pattern import DIMENSIONS, Pattern, Series
from kernelbook.descriptors.written import Written

MLIR_AIE = "5478f732a (20 August 2026)"  # the commit whose rules these are
WORD = 4  # bytes
MOST_ITERATIONS = 64


class Limits(NamedTuple):
    wrap: int  # D0's words, and D1's steps
    stride: int  # words
    length: int  # words of D0 x D1 x D2
    static_dimensions: int
    descriptors: int


TILES = {
    "shim": Limits(2**10 - 1, 2**20, 2**32 - 1, static_dimensions=3, descriptors=16),
    "mem": Limits(2**10 - 1, 2**17, 2**17 - 1, static_dimensions=4, descriptors=48),
    "core": Limits(2**8 - 1, 2**13, 2**14 - 1, static_dimensions=3, descriptors=16),
}
_NAMES = ("the iteration", "D2", "D1", "D0")
_MOST_PACKET_TYPE, _MOST_PACKET_ID = 7, 31
_MOST_PADDING = (63, 31, 15)  # at each end of D0, D1 and D2
_FIRST_GENERATION = "xcvc1902"
# A static descriptor has no iteration among its dimensions, and its length and address are given apart.
_OF_TASKS_ONLY = {"iteration_size", "buffer_length", "offset_alignment", "stride_positive", "dimension_count"}


class Violation(NamedTuple):
    rule: str
    message: str


def _words(elements: int, elem_bytes: int) -> str:
    words, rest = divmod(elements * elem_bytes, WORD)
    return f"{elements * elem_bytes:,} B" if rest else f"{words:,} words"


def _wraps_apply(pattern: Pattern, tile: str) -> bool:
    (_, d2, d1, d0), (_, t2, t1, t0) = pattern.sizes, pattern.strides
    linear = (d2, d1, t2, t1, t0) == (1, 1, 0, 0, 1)
    contiguous = t0 == 1 and (d1 == 1 or t1 == d0) and (d2 == 1 or t2 == d0 * d1)
    return not (linear or (contiguous and tile == "shim"))


def _broken(pattern: Pattern, tile: str, e: int) -> Iterator[tuple[str, str]]:
    limits, (iterations, _, d1, d0) = TILES[tile], pattern.sizes
    if pattern.offset * e % WORD:
        yield "offset_alignment", f"the offset is {pattern.offset * e:,} B, and must be a multiple of {WORD}"
    if d0 * e % WORD:
        yield "inner_size_granularity", f"D0's size is {d0 * e:,} B, and must be a multiple of {WORD}"
    for name, (size, stride) in zip(_NAMES, pattern.dimensions, strict=True):
        least = int(name != _NAMES[0])
        if size < 1:
            yield "size_positive", f"{name}'s size is {size:,}, and must be at least 1"
        if size > 1 and stride < least:
            hint = ": only the iteration may repeat data" if stride == 0 else ""
            yield "stride_positive", f"{name}'s stride is {stride:,}, and must be at least {least}{hint}"
        if stride * e % WORD and (name, stride) != ("D0", 1):
            yield "stride_granularity", f"{name}'s stride is {stride * e:,} B, and must be a multiple of {WORD}"
        if stride * e > limits.stride * WORD and (size > 1 or name == "D0"):
            allowed = f"a {tile} tile allows {limits.stride:,} words"
            yield "stride_range", f"{name}'s stride is {_words(stride, e)}, and {allowed}"
    if _wraps_apply(pattern, tile):
        if d0 * e > limits.wrap * WORD:
            yield "d0_wrap", f"D0's size is {_words(d0, e)}, and a {tile} tile allows {limits.wrap:,} words"
        if d1 > limits.wrap:
            yield "d1_wrap", f"D1's size is {d1:,}, and a {tile} tile allows {limits.wrap:,}"
    if iterations > MOST_ITERATIONS:
        yield "iteration_size", f"the iteration's size is {iterations:,}, and may be at most {MOST_ITERATIONS}"
    if (length := prod(pattern.sizes[1:])) * e > limits.length * WORD:
        yield "buffer_length", f"D2 x D1 x D0 is {_words(length, e)}, and a {tile} tile allows {limits.length:,} words"


def violations(pattern: Pattern, tile: str = "shim", elem_bytes: int = 2) -> list[Violation]:
    """Every rule of the hardware that it breaks."""
    if len(pattern.sizes) > DIMENSIONS:
        return [Violation("dimension_count", f"it has {len(pattern.sizes)} dimensions, and may have {DIMENSIONS}")]
    return [Violation(*broken) for broken in _broken(pattern.padded(), tile, elem_bytes)]


def out_of_bounds(pattern: Pattern, elements: int | None) -> list[Violation]:
    """Of a buffer of so many elements, if that is known."""
    low, high = pattern.reach
    if pattern.count and low < 0:
        return [Violation("buffer_bounds", f"it reaches element {low:,}, before the start of the buffer")]
    if pattern.count and elements is not None and high >= elements:
        return [Violation("buffer_bounds", f"it reaches element {high:,}, and the buffer's last is {elements - 1:,}")]
    return []


def _as_it_steps(pattern: Pattern) -> Pattern:
    """A dimension of size 1 never steps, so it has no stride, and the last one that does step is D0."""
    dimensions = [(size, 0 if size == 1 else stride) for size, stride in pattern.dimensions]
    while dimensions and dimensions[-1] == (1, 0):
        dimensions.pop()
    return Pattern.of(pattern.offset, dimensions)


def _static_dimensions(written: Written, tile: str, elem_bytes: int) -> Iterator[Violation]:
    """The verifier holds every dimension to the tile's limits, and counts elements where the hardware counts words."""
    pattern = written.pattern
    limits = TILES[tile]
    listed, most = len(pattern.sizes), limits.static_dimensions
    if listed > most:
        yield Violation("dimension_count", f"it has {listed} dimensions, and a static one on a {tile} tile has {most}")
    if min(pattern.strides) < 1:
        yield Violation("stride_positive", f"a stride is {min(pattern.strides):,}, and must be at least 1 here")
    if max(pattern.strides) > (longest := min(limits.stride, written.elements or limits.stride)):
        message = f"a stride is {max(pattern.strides):,}, and in this buffer a {tile} tile allows {longest:,} elements"
        yield Violation("static_stride", message)
    is_contiguous = pattern.simplest().strides in ((), (1,)) and pattern.strides[-1] == 1
    if max(pattern.sizes) > limits.wrap and not (tile == "shim" and is_contiguous):
        message = f"a size is {max(pattern.sizes):,}, and a {tile} tile allows {limits.wrap:,} in a static descriptor"
        yield Violation("static_size", message)
    inner_strides = {pattern.strides[-1], *_as_it_steps(pattern).strides[-1:]}
    if elem_bytes < WORD and inner_strides != {1}:
        yield Violation("inner_stride", f"D0's stride must be 1 for {elem_bytes}-byte elements in a static descriptor")
    if "*" in (written.buffer.memref or ""):
        yield Violation("unranked_buffer", "a static descriptor cannot list dimensions of a buffer of unknown rank")


def _static(written: Written, tile: str, elem_bytes: int) -> Iterator[Violation]:
    pattern = _as_it_steps(written.pattern) if elem_bytes < WORD else written.pattern
    if pattern.sizes:
        yield from (one for one in violations(pattern, tile, elem_bytes) if one.rule not in _OF_TASKS_ONLY)
    if written.lists_dimensions:
        yield from _static_dimensions(written, tile, elem_bytes)
    address = written.buffer.address + written.pattern.offset * elem_bytes
    if address % WORD:
        yield Violation("offset_alignment", f"it starts at byte {address:,}, which must be a multiple of {WORD}")
    size = (written.length or written.pattern.count) * elem_bytes
    if size % WORD:
        yield Violation("length_granularity", f"len is {size:,} B, and must be a multiple of {WORD}")
    if size > TILES[tile].length * WORD:
        message = f"len is {size // WORD:,} words, and a {tile} tile allows {TILES[tile].length:,} words"
        yield Violation("buffer_length", message)
    if tile == "core" and written.buffer.is_foreign:
        yield Violation("foreign_buffer", f"{written.buffer.name} is on another tile, which a core's DMA cannot reach")


def _iteration(written: Written, tile: str, elem_bytes: int) -> Iterator[Violation]:
    if not (iteration := written.attributes.iteration):
        return
    if not written.place.is_static:
        yield Violation("iteration_place", "a task cannot have the iteration attribute: list it as a fourth dimension")
    elif written.place.device == _FIRST_GENERATION:
        yield Violation("iteration_place", f"the {_FIRST_GENERATION} has no iteration")
    if not 1 <= iteration.size <= MOST_ITERATIONS:
        message = f"the iteration's size is {iteration.size:,}, and must be 1 to {MOST_ITERATIONS}"
        yield Violation("iteration_size", message)
    elif not 0 <= iteration.current < iteration.size:
        yield Violation("iteration_current", f"the iteration is at {iteration.current:,}, of only {iteration.size}")
    step = iteration.stride * elem_bytes
    if iteration.size > 1 and step % WORD:
        yield Violation("stride_granularity", f"the iteration's stride is {step:,} B, and must be a multiple of {WORD}")
    elif iteration.size > 1 and not 1 <= step // WORD <= TILES[tile].stride:
        message = f"the iteration's stride is {step // WORD:,} words, and must be 1 to {TILES[tile].stride:,}"
        yield Violation("stride_range", message)


def padded_sizes(written: Written) -> list[int]:
    """The paddings belong to the innermost dimensions."""
    sizes = list(written.pattern.sizes)
    for place, padding in zip(reversed(range(len(sizes))), reversed(written.padding), strict=False):
        sizes[place] += padding.before + padding.after
    return sizes


def _padding(written: Written, tile: str, elem_bytes: int) -> Iterator[Violation]:
    if not written.padding:
        return
    if tile != "mem" or written.place.receives:
        yield Violation("padding_place", "only a mem tile can pad, and only what it sends")
    listed = len(written.pattern.sizes) if written.lists_dimensions else 0
    paddings = len(written.padding)
    if paddings > listed or (paddings < listed and written.place.is_static):
        yield Violation("padding_count", f"it has {paddings} padding(s) for {listed} dimension(s)")
    elif written.place.is_static and (written.length or 0) < (needed := prod(padded_sizes(written))):
        yield Violation("length_mismatch", f"len is {written.length:,}, and with its padding it sends {needed:,}")
    if written.place.is_static and any(zeros * elem_bytes % WORD for zeros in written.padding[-1]):
        yield Violation("padding_granularity", f"D0's padding must be whole words of {WORD} bytes at each end")
    widths = [max(padding) for padding in reversed(written.padding)]
    if written.place.is_static:  # a task's lowering stores D0's as it is written
        widths[0] = widths[0] * elem_bytes // WORD
    for number, (width, most) in enumerate(zip(widths, _MOST_PADDING, strict=False)):
        if width > most:
            yield Violation("padding_size", f"D{number}'s padding is {width:,} at one end, and may be at most {most}")


def _length_of_a_task(written: Written) -> Iterator[Violation]:
    """A task's len leaves its padding out, and a static one's counts it. With no place given, either will do."""
    needed = prod(written.pattern.sizes[-3:])
    counts_its_padding = written.place.tile is None and written.length == prod(padded_sizes(written))
    if written.length not in (None, needed) and not counts_its_padding:
        yield Violation("length_mismatch", f"len is {written.length:,}, and must be D2 x D1 x D0 = {needed:,}")


def _elements(written: Written, elem_bytes: int) -> Iterator[Violation]:
    if elem_bytes > WORD and written.syntax == "dma_memcpy_nd":
        yield Violation("element_size", f"its elements have {elem_bytes} bytes, and dma_memcpy_nd allows {WORD}")
    elif elem_bytes > WORD and written.pattern.strides[-1] != 1:
        yield Violation("inner_stride", f"D0's stride must be 1 for {elem_bytes}-byte elements")


def _fields(written: Written, tile: str) -> Iterator[Violation]:
    attributes = written.attributes
    if any(not 0 <= bd_id < TILES[tile].descriptors for bd_id in attributes.bd_ids):
        yield Violation("bd_id", f"a {tile} tile's descriptors are numbered 0 to {TILES[tile].descriptors - 1}")
    if attributes.packet_type > _MOST_PACKET_TYPE or attributes.packet_id > _MOST_PACKET_ID:
        yield Violation("packet", f"a packet's type may be up to {_MOST_PACKET_TYPE}, and its id {_MOST_PACKET_ID}")
    has_long_bursts = (written.place.device or "npu2").lower().startswith(("npu2", "npudevice"))
    bursts = [64, 128, 256, 512] if has_long_bursts else [64, 128, 256]
    if attributes.burst_length and (tile != "shim" or attributes.burst_length not in bursts):
        yield Violation("burst_length", f"only a shim has a burst length, which is one of {bursts}")


def _bounds(written: Written) -> list[Violation]:
    iteration = written.attributes.iteration
    series = Series(written.pattern, max(iteration.size, 1), iteration.stride) if iteration else Series(written.pattern)
    return out_of_bounds(series.whole(), written.elements)


def of_its_pattern(written: Written, tile: str, elem_bytes: int) -> list[Violation]:
    """The broken rules that another way to write the same addresses might keep."""
    if written.place.is_static:
        return list(_static(written, tile, elem_bytes))
    return violations(written.pattern, tile, elem_bytes)


def of_the_rest(written: Written, tile: str, elem_bytes: int) -> list[Violation]:
    return [
        *(() if written.place.is_static else _length_of_a_task(written)),
        *_iteration(written, tile, elem_bytes),
        *_padding(written, tile, elem_bytes),
        *_elements(written, elem_bytes),
        *_fields(written, tile),
        *_bounds(written),
    ]
