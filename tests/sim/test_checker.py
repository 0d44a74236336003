from itertools import combinations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernelbook.sim.buffers import BYTES, Buffer, Memory
from kernelbook.sim.checker import check
from kernelbook.sim.steps import Pipeline


def buffer(name, offset, size):
    return Buffer(name, (size,), BYTES, memory="sram", offset=offset)


def span(buffer, start, size):
    return buffer.part(start, (size,))


A, B = buffer("a", 0, 64), buffer("b", 64, 64)


def rules(pipeline, buffers=(A, B)):
    return {finding.rule for finding in check(pipeline.steps, buffers, [Memory("sram", 128)])}


def test_a_wait_orders_through_other_steps():
    p = Pipeline()
    p.add("fill", "dma", writes=[A.whole()])
    relay = p.add("relay", "host", after=[p.add("signal", "dma")])
    p.add("use", "core", reads=[span(A, 8, 8)], after=[relay])
    assert rules(p) == set()


@pytest.mark.parametrize("accesses", [("writes", "reads"), ("reads", "writes"), ("writes", "writes")])
@pytest.mark.parametrize(("start", "expected"), [(31, {"race"}), (32, set())])
def test_one_shared_byte_is_a_race(accesses, start, expected):
    p = Pipeline()
    filled = p.add("fill", "host", writes=[A.whole()])
    p.add("one", "dma", after=[filled], **{accesses[0]: [span(A, 0, 32)]})
    p.add("two", "core", after=[filled], **{accesses[1]: [span(A, start, 8)]})
    assert rules(p) == expected


def test_live_buffers_that_overlap_are_found_even_when_ordered():
    over, p = buffer("over", 32, 64), Pipeline()
    p.add("fill", "core", writes=[A.whole()])
    p.add("fill", "core", writes=[over.whole()])
    p.add("use", "core", reads=[over.whole()])
    assert rules(p, [A, over]) == set()
    p.add("use", "core", reads=[A.whole()])
    assert rules(p, [A, over]) == {"overlap"}


def test_bounds_and_unwritten_bytes():
    assert rules(Pipeline(), [buffer("big", 1, 128)]) == {"out-of-bounds"}
    p = Pipeline()
    p.add("fill", "core", writes=[span(A, 1, 64)])
    assert rules(p) == {"out-of-bounds"}
    p.add("use", "core", reads=[span(A, 0, 2)])
    assert rules(p) == {"out-of-bounds", "unwritten"}


@settings(max_examples=200)
@given(st.data())
def test_races_against_a_search_of_all_pairs(data):
    p, past = Pipeline(), []
    for number in range(data.draw(st.integers(1, 8))):
        part = span(A, data.draw(st.integers(0, 8)), data.draw(st.integers(1, 4)))
        after = data.draw(st.lists(st.integers(0, number - 1), max_size=2)) if number else []
        p.add(
            "step",
            data.draw(st.sampled_from("xyz")),
            after=after,
            **{data.draw(st.sampled_from(["reads", "writes"])): [part]},
        )
        past.append({j for i in p.steps[-1].after for j in {i} | past[i]})

    def races(i, j):
        (x,), (y,) = (p.steps[n].reads + p.steps[n].writes for n in (i, j))
        return x.start < y.stop and y.start < x.stop and (p.steps[i].writes or p.steps[j].writes) and i not in past[j]

    assert ("race" in rules(p)) == any(races(i, j) for i, j in combinations(range(len(past)), 2))
