import json
import subprocess
import sys
from itertools import chain, product
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from kernelbook import InputError
from kernelbook.descriptors import text
from kernelbook.descriptors.legality import TILES, violations
from kernelbook.descriptors.pattern import Pattern, Series, equivalent
from kernelbook.descriptors.repair import Unrepairable, repair
from kernelbook.descriptors.verdict import forms
from kernelbook.descriptors.written import Written

# Model-labelled, from a reading of the verifier's source.
CASES = json.loads(Path(__file__).with_name("legality.json").read_text())
FILL = Pattern(3584, (1, 192, 4, 896), (0, 28672, 896, 1))
TEXTS = [
    """%t = aiex.dma_configure_task_for @A_alloc {  // one column
      aie.dma_bd(%A : memref<5505024xbf16>, 3584, 688128, [<size = 1, stride = 0>, <size = 192, stride = 28672>,
                 <size = 4, stride = 896>, <size = 896, stride = 1>]) {bd_id = 0 : i32}
      aie.end
    }""",
    "aie.dma_bd(%A : memref<5505024xbf16> offset = 3584 len = 688128 "
    "sizes = [1, 192, 4, 896] strides = [0, 28672, 896, 1])",
    """%c0 = arith.constant 0 : i64
    %c192_i64 = arith.constant 192 : i64
    aiex.npu.dma_memcpy_nd(%A[7, %c0, 4, 0][1, %c192_i64, 4, 896][0, 28672, 896, 1])
        {id = 0 : i64} : memref<192x28672xbf16>""",
    "TensorAccessPattern(tensor_dims=(5505024,), offset=3584, sizes=[1, 192, 4, 896], strides=[0, 28672, 896, 1])",
    "TensorAccessPattern([1, 5505024] offset=3584, sizes=[1, 192, 4, 896], strides=[0, 28672, 896, 1])",
    "tap = TensorAccessPattern((192, 448, 64), 3584, [1, 192, 4, 896], [0, 28672, 896, 1])",
]


def listed(*patterns):
    return list(chain.from_iterable(pattern.addresses() for pattern in patterns))


def patterns(sizes, strides, most=4):
    return st.builds(Pattern.of, st.integers(0, 4), st.lists(st.tuples(sizes, strides), min_size=1, max_size=most))


SMALL = patterns(st.integers(1, 4), st.sampled_from([-2, 0, 1, 1, 2, 3, 4, 6, 8]))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_the_boundary_cases(case, command):
    options = {name: case[name] for name in ("device", "tile", "elem_bytes", "offset")}
    options |= {name: ",".join(map(str, case[name])) for name in ("sizes", "strides")}
    code, out, _ = command("bd", "--json", *(f"--{name.replace('_', '-')}={value}" for name, value in options.items()))
    result = json.loads(out)
    assert (code, result["legal"]) == (int(not case["legal"]), case["legal"])
    assert {v["rule"] for v in result["violations"]} - {"buffer_bounds"} == (set() if case["legal"] else {case["rule"]})


def test_every_broken_rule_is_named_with_its_value_and_limit():
    found = dict(violations(Pattern(1, (65, 2, 1024, 2048), (0, 0, 4096, 1))))
    assert found.keys() == {"offset_alignment", "iteration_size", "stride_positive", "d0_wrap", "d1_wrap"}
    assert found["d0_wrap"] == "D0's size is 1,024 words, and a shim tile allows 1,023 words"


def test_addresses_run_innermost_first():
    assert listed(Pattern(10, (2, 3), (100, 1))) == [10, 11, 12, 110, 111, 112]


@settings(max_examples=400)
@given(st.lists(SMALL, min_size=1, max_size=2), st.lists(SMALL, min_size=1, max_size=2))
def test_equivalence_agrees_with_listing(left, right):
    assert equivalent(left, right) == (listed(*left) == listed(*right))


def test_equivalence_agrees_with_listing_on_every_small_pair():
    every = [
        Pattern(0, sizes, strides)
        for sizes in [(2, 6), (3, 4), (4, 3), (2, 3, 2), (12,)]
        for strides in product([0, 1, 2, 3, 6], repeat=len(sizes))
    ]
    addresses = {pattern: listed(pattern) for pattern in every}
    assert all(equivalent([a], [b]) == (addresses[a] == addresses[b]) for a, b in product(every, repeat=2))


@settings(max_examples=200)
@given(SMALL, st.data())
def test_any_cutting_is_equivalent_until_one_piece_moves(pattern, data):
    addresses, pieces = listed(pattern), []
    while addresses:  # any two neighbours are a pattern, wherever they lie
        own, addresses = addresses[: (n := data.draw(st.integers(1, 2)))], addresses[n:]
        pieces.append(Pattern(own[0], (len(own),), (own[-1] - own[0],)))
    assert equivalent(pieces, [pattern])
    pieces[-1] = pieces[-1].moved(1)
    assert not equivalent([pattern], pieces)


def test_far_too_many_addresses_to_list():
    unroll = Series(Pattern(0, (10**15,), (1,)), 1000, 3 * 10**15)
    assert equivalent(unroll.patterns(), [Pattern(0, (1000, 10**9, 10**6), (3 * 10**15, 10**6, 1))])
    assert not equivalent(unroll.patterns(), [Pattern(0, (1000, 10**9, 10**6), (3 * 10**15, 10**6 + 1, 1))])


@settings(max_examples=300)
@given(
    patterns(
        st.sampled_from([1, 2, 3, 6, 65, 257, 1024, 1031, 4100]),
        st.sampled_from([-4, 0, 1, 1, 2, 4, 1031, 4100, 2**14, 2**22]),
        5,
    ),
    st.sampled_from(list(TILES)),
    st.sampled_from([1, 2, 4]),
)
@example(Pattern(0, (100, 2), (6, 1)), "core", 2)
def test_a_repair_is_legal_and_has_the_same_addresses(pattern, tile, elem_bytes):
    try:
        total, proposed = repair(pattern, tile, elem_bytes)
    except Unrepairable:
        each, first = 4 // elem_bytes, [pattern.address(place) for place in range(min(pattern.count, 4))]
        steps = [stride for _, stride in pattern.simplest().dimensions]
        assert (
            first[0] % each
            or pattern.simplest().sizes[-1:] in [()]
            or steps[-1] != 1
            or any(n % each for n in (*steps[:-1], pattern.simplest().sizes[-1]))
        )
        return
    if total <= 300:
        proposed = list(proposed)
        assert len(proposed) == total
        assert equivalent(proposed, [pattern])
        assert not any(violations(one, tile, elem_bytes) for one in proposed)
        assert elem_bytes == 4 or all(one.strides[-1] == 1 for one in proposed)
    if not violations(pattern, tile, elem_bytes):
        assert total == 1


@pytest.mark.parametrize(
    ("pattern", "tile", "fewest"),
    [
        (Pattern(0, (192, 3584), (28672, 1)), "shim", 1),  # the pull request's split
        (Pattern(0, (3, 2062), (5000, 1)), "shim", 1),  # a prime run, with the rows as the iteration
        (Pattern(0, (100, 2062), (5000, 1)), "shim", 2),
        (Pattern(0, (100, 72), (0, 1)), "shim", 2),
        (Pattern(0, (2 * 16384,), (1,)), "core", 1),
        (Pattern(0, (5, 8), (2**22, 1)), "shim", 5),
    ],
)
def test_the_fewest_descriptors(pattern, tile, fewest):
    assert repair(pattern, tile).total == fewest


@pytest.mark.parametrize("source", TEXTS)
def test_every_form_of_text(source):
    (written,) = text.read(source.replace("\n", "\r\n"))
    assert (written.pattern, written.elements) == (FILL, 5505024)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [("", (0, 64)), (", 8, 16", (8, 16)), (" offset = 8", (8, 64)), (", 0, 4, [<size = 4, stride = 1>]", (0, 4))],
)
def test_a_descriptor_may_be_linear(fields, expected):
    assert text.read(f"aie.dma_bd(%a : memref<64xi32>{fields})")[0].pattern == Pattern(expected[0], expected[1:], (1,))


@given(SMALL, st.sampled_from([1, 2, 4]))
def test_what_is_printed_reads_back(pattern, elem_bytes):
    for form in forms(pattern, Written(pattern, elem_bytes)).values():
        (written,) = text.read(form)
        assert written.pattern == pattern.padded()
        assert written.elem_bytes in (None, elem_bytes)


@settings(max_examples=400)
@given(st.sampled_from(TEXTS), st.integers(0, 300), st.integers(0, 12), st.text("[]()<>,= %x1-", max_size=3))
def test_damaged_text_is_read_or_refused(source, place, length, noise):
    try:
        found = text.read(source[:place] + noise + source[place + length :])
    except InputError:
        return
    assert all(one.pattern.sizes if isinstance(one, Written) else one.reason for one in found)


def test_the_command_repairs_and_finds_access_beyond_the_buffer(command, tmp_path):
    source = "aie.dma_bd(%A : memref<28672xbf16>, 0, 99, [<size = 2, stride = 28672>, <size = 3584, stride = 1>])"
    (tmp_path / "a.mlir").write_text(TEXTS[0] + "\n" + source, "utf-16")
    code, out, _ = command("bd", tmp_path / "a.mlir", "--json")
    result = json.loads(out)
    assert (code, [one["legal"] for one in result["descriptors"]]) == (1, [True, False])
    assert [v["rule"] for v in result["violations"]] == ["d0_wrap", "length_mismatch", "buffer_bounds"]
    assert "sizes=[1, 2, 2, 1792], strides=[0, 28672, 1792, 1]" in command("bd", source)[1]
    assert "steps whole words" in command("bd", "--elem-bytes", 2, "--sizes", 8, "--strides", 2)[1]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "give --sizes and --strides"),
        (["--sizes", "1,2", "--strides", "1", "--elem-bytes", 2], "2 sizes and 1 strides"),
        (["--sizes", "1,x", "--strides", "1,1"], "--sizes must be whole numbers, not 'x'"),
        (["--sizes", "4", "--strides", "1"], "add --elem-bytes"),
        ([TEXTS[1], "--elem-bytes", 4], "have 2 bytes"),
        ([TEXTS[1], "--tile", "shm"], "Did you mean 'shim'"),
        ([TEXTS[1], "--device", "s26+"], "has no buffer descriptors"),
        ([TEXTS[1].replace("strides", "stride")], "'stride' is not one of its fields"),
        ([TEXTS[1][:-9]], "line 1: its bracket is never closed"),
        ([TEXTS[1].replace("bf16", "i4")], "element of type i4 is not known"),
        ([TEXTS[2].replace("%c0 =", "%c1 =")], "line 3: offsets has %c0, which the text does not define"),
        (["hello there"], "the text has no"),
        (["hello"], "descriptor file 'hello' does not exist"),
    ],
)
def test_bad_input(command, arguments, cause):
    code, out, err = command("bd", *arguments)
    assert (code, out) == (2, "")
    assert cause in err


def test_standard_input_needs_no_heavy_library():
    program = "import sys, atexit; from kernelbook import cli;"
    program += "atexit.register(lambda: print({'numpy', 'pydantic'} & set(sys.modules))); cli.main()"
    out = subprocess.check_output([sys.executable, "-c", program, "bd", "-"], input=TEXTS[0], text=True)
    assert (out.split()[0], out.split()[-1]) == ("LEGAL", "set()")


def test_a_descriptor_is_judged_for_the_tile_of_its_region(command):
    bd = "aie.dma_bd(%A : memref<8192xi32>, 0, 1024, [<size = 512, stride = 4>, <size = 2, stride = 1>])"
    text = f"aie.mem(%t02) {{\n {bd}\n}}\naie.runtime_sequence(%A : memref<8192xi32>) {{\n {bd}\n}}"
    found = json.loads(command("bd", text, "--json")[1])["descriptors"]
    assert [(one["tile"], one["legal"]) for one in found] == [("core", False), ("shim", True)]
    assert "does not exist" in command("bd", "design.mlir")[2]
