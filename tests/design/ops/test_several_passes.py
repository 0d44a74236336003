"""Kernels of several launches, on an op that takes each column's sum away from it."""

import numpy as np
import pytest

import kernelbook as kb
from kernelbook.design import Buffer, Engine, Kernel, MulMat, Op, Pass

GPU = "rtx-4090"
LAUNCH = 3e-6
X = np.random.default_rng(0).standard_normal((4, 32), np.float32)
CENTRED = X - X.sum(axis=0)


def warps(block):
    return Engine(block, "warps")


def add_up(block, x, sums):
    warps(block).compute(lambda x: x.sum(axis=0), x, into=sums)


def subtract(block, x, sums, y):
    warps(block).compute(lambda x, sums: x - sums, x[block.index], sums, into=y[block.index])


def copy(block, x, y):
    warps(block).copy(x[block.index], into=y[block.index])


def clear(block, sums):
    warps(block).fill(sums, 0)


def reduce(block, x, sums):
    warps(block).reduce(x[block.index], into=sums)


def plan_of(passes, arrays=None, device=GPU):
    class Centre(Kernel):
        op = Op(lambda x: x - x.sum(axis=0), x=X.shape)

        def workspace(self):
            return [Buffer("sums", (32,))] if arrays is None else arrays

        def passes(self):
            return passes() if callable(passes) else passes

    return kb.plan(Centre.op, device, Centre)


def rules(plan):
    return {finding.rule for finding in plan.check()}


def launches(plan):
    explained = kb.explain(plan)
    return explained.shares["launch"] * explained.seconds / LAUNCH


def assert_right(plan):
    assert plan.check() == []
    np.testing.assert_allclose(kb.run(plan, X), CENTRED, atol=1e-5)


@pytest.mark.parametrize("device", [GPU, "et-soc-1"])
def test_a_pass_reads_what_an_earlier_one_wrote(device):
    assert_right(plan_of([Pass(add_up), Pass(subtract, blocks=4)], device=device))


def test_passes_in_the_wrong_order_are_found_and_give_nan():
    plan = plan_of([Pass(subtract, blocks=4), Pass(add_up)])
    ((rule, message),) = plan.check()
    assert rule == "unwritten"
    assert "reads sums, which no earlier pass has written" in message
    assert np.isnan(kb.run(plan, X)).all()


def test_a_gap_in_the_workspace_is_found_and_gives_nan_just_there():
    def add_up_most(block, x, sums):
        warps(block).compute(lambda x: x.sum(axis=0), x[:, :29], into=sums[:29])

    plan = plan_of([Pass(add_up_most), Pass(subtract, blocks=4)])
    ((rule, message),) = plan.check()
    assert rule == "unwritten"
    assert "3 values of sums that no earlier pass has written, such as sums[29]" in message
    assert (np.isnan(kb.run(plan, X)) == (np.arange(32) >= 29)).all()


def test_a_workspace_that_nothing_reads_may_have_gaps():
    assert_right(plan_of([Pass(add_up), Pass(subtract, blocks=4)], [Buffer("sums", (32,)), Buffer("spare", (9,))]))


def test_a_result_that_no_pass_finishes_is_found():
    plan = plan_of([Pass(add_up), Pass(subtract, blocks=3)])
    assert rules(plan) == {"unwritten-output"}
    assert np.isnan(kb.run(plan, X)).any(axis=1).tolist() == [False, False, False, True]


def test_blocks_that_write_one_place_in_the_workspace_are_found():
    assert rules(plan_of([Pass(add_up, blocks=2), Pass(subtract, blocks=4)])) == {"two-writers"}


def test_a_block_may_fix_up_what_it_alone_reads():
    def fix_up(block, sums, y):
        subtract(block, y, sums, y)

    assert_right(plan_of([Pass(copy, blocks=4), Pass(add_up), Pass(fix_up, blocks=4)]))


def test_a_fix_up_of_what_other_blocks_read_is_a_race():
    def fix_up(block, y):
        warps(block).compute(lambda own, rows: own - rows.sum(axis=0), y[block.index], y, into=y[block.index])

    ((rule, message),) = plan_of([Pass(copy, blocks=4), Pass(fix_up, blocks=4)]).check()
    assert rule == "race"
    assert "writes it in the same pass" in message


def test_a_barrier_does_not_order_blocks_as_a_pass_does():
    def both(block, x, sums, y):
        columns = slice(8 * block.index, 8 * block.index + 8)
        add_up(block, x[:, columns], sums[columns])
        block.barrier()
        subtract(block, x, sums, y)

    assert rules(plan_of([Pass(both, blocks=4)])) == {"race", "unwritten"}


def test_a_buffer_does_not_last_into_the_next_pass():
    def keep(block, x):
        add_up(block, x, block.buffer("kept"))

    def use(block, x, y):
        subtract(block, x, block.buffer("kept"), y)

    plan = plan_of([Pass(one, blocks=4, layout=[Buffer("kept", (32,))]) for one in (keep, use)])
    assert rules(plan) == {"unwritten"}
    assert np.isnan(kb.run(plan, X)).all()


@pytest.mark.parametrize("first", [[], [Pass(clear)]])
def test_a_reduction_is_cleared_once_by_a_pass_or_by_a_launch_of_its_own(first):
    plan = plan_of([*first, Pass(reduce, blocks=4), Pass(subtract, blocks=4)])
    assert_right(plan)
    assert launches(plan) == pytest.approx(3, rel=0.01)


def test_a_reduction_adds_to_what_an_earlier_pass_left():
    def start_at_one(block, sums):
        warps(block).fill(sums, 1)

    plan = plan_of([Pass(start_at_one), Pass(reduce, blocks=4), Pass(subtract, blocks=4)])
    np.testing.assert_allclose(kb.run(plan, X), CENTRED - 1, atol=1e-5)


def test_a_reduction_after_a_pass_that_clears_only_half_is_found_or_pays_for_the_rest():
    def clear_half(block, sums):
        clear(block, sums[:16])

    plan = plan_of([Pass(clear_half), Pass(reduce, blocks=4), Pass(subtract, blocks=4)])
    assert rules(plan) == {"unwritten"} or launches(plan) == pytest.approx(4, rel=0.01)


def test_explain_lists_the_passes_and_its_timeline_has_them_in_turn():
    explained = kb.explain(plan_of([Pass(clear), Pass(reduce, blocks=4), Pass(subtract, blocks=4)]))
    assert [one.name for one in explained.passes] == ["clear", "reduce", "subtract"]
    assert [one["name"] for one in explained.as_dict()["passes"]] == ["clear", "reduce", "subtract"]
    assert min(one.seconds for one in explained.passes) > LAUNCH
    assert sum(one.seconds for one in explained.passes) == pytest.approx(explained.seconds)
    assert "sums (128 B)" in str(explained)
    spans = explained.timeline.groupby("kind").agg({"start": "min", "end": "max"})
    assert spans.end["clear"] + 0.99 * LAUNCH <= spans.start["reduce"] < spans.end["reduce"] <= spans.start["compute"]
    assert spans.end.max() == pytest.approx(explained.seconds)


@pytest.mark.parametrize("rows", [256, 16384])  # within the cache, and far beyond it
def test_a_detour_through_the_workspace_never_beats_the_roofline_or_the_direct_way(rows):
    class Direct(Kernel):
        op = Op(lambda x: x + 0, x=(rows, 4096))

        def blocks(self):
            return rows

        def passes(self):
            return [Pass(copy)]

    class Detour(Direct):
        def workspace(self):
            return [Buffer("kept", (rows, 4096))]

        def passes(self):
            return [
                Pass(lambda block, x, kept: copy(block, x, kept)),
                Pass(lambda block, kept, y: copy(block, kept, y)),
            ]

    direct, detour = (kb.explain(kb.plan(Direct.op, GPU, one)) for one in (Direct, Detour))
    assert 2 * rows * 4096 * 4 / 1008e9 + LAUNCH <= direct.seconds < detour.seconds - 0.99 * LAUNCH
    assert (detour.seconds - LAUNCH > 1.6 * direct.seconds) == (rows > 256)


def test_a_workspace_that_does_not_fit_the_memory_is_refused():
    plan = plan_of([Pass(add_up), Pass(subtract, blocks=4)], [Buffer("sums", (32,)), Buffer("vast", (2**33,))])
    assert plan.is_substitute
    assert "does not fit in the memory" in plan.refused[0][1]


MISTAKES = {
    "a pass starts with its body": (lambda: [Pass(4)], None),
    "each side of the grid": (lambda: [Pass(add_up, blocks=0)], None),
    "it gives a list such as": (lambda: [add_up], None),
    "Did you mean 'sums'": (lambda: [Pass(lambda block, sum: None)], None),
    "takes the block first": (lambda: [Pass(lambda x, y: None)], None),
    "must give buffers in a list": (lambda: [Pass(add_up, layout=["sums"])], None),
    "x is an input": (lambda: [Pass(lambda block, x: clear(block, x))], None),
    "only a shape and a type": ([Pass(add_up)], [Buffer("sums", (32,), copies=2)]),
    "a name in Python that the op lacks": ([Pass(add_up)], [Buffer("x", (32,))]),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_in_the_passes_names_the_users_line(message):
    with pytest.raises(kb.InputError, match=rf"^[\w.<>]+, line \d+: `.*`: .*{message}"):
        plan_of(*MISTAKES[message]).check()


class Plain(Kernel):
    def body(self, block, w, x, y):
        warps(block).compute(lambda w, x: self.factor() * x @ w.T, w, x, into=y)


class WithChoices(Plain):
    passes: int = 2
    workspace: int = 3

    def factor(self):
        return self.passes * self.workspace


class WithHelpers(Plain):
    def passes(self):
        return range(2)

    def workspace(self, size):
        return size

    def factor(self):
        return len(self.passes()) * self.workspace(3)


class WithWhatSolveSets(Plain):
    def solve(self):
        self.passes, self.workspace = [1, 1], 3

    def factor(self):
        return len(self.passes) * self.workspace


class WithAGenerator(Plain):
    def passes(self, count):
        yield from range(count)

    def factor(self):
        return sum(self.passes(4))


@pytest.mark.parametrize("kernel", [WithChoices, WithHelpers, WithWhatSolveSets, WithAGenerator])
def test_a_kernel_with_a_body_may_use_the_names_passes_and_workspace_for_its_own_ends(kernel):
    plan = kb.plan(MulMat(4, 32, 4), GPU, kernel)
    assert launches(plan) == pytest.approx(1, rel=0.01)
    np.testing.assert_allclose(kb.run(plan, X, X), 6 * X @ X.T, rtol=1e-4)
