import random

import jax.numpy as jnp
import numpy as np
import pytest
import simpy

import kernelbook as kb
from kernelbook.book import study
from kernelbook.chips.aie.transfers import RULES, split_run
from kernelbook.descriptors import equivalent, violations
from kernelbook.design import Part
from kernelbook.ops import reference
from kernelbook.shapes import MulMat

# Rows, k, batches, columns, tile_in and tile_out: the pull request's tests, and Llama-3.2-1B's attention at 256 tokens.
SHAPES = {
    "small": (256, 128, 4, 1, 1, 256),
    "long k": (64, 1536, 8, 1, 1, 64),
    "like attention": (512, 64, 32, 8, 4, 64),
    "over 64 batches": (256, 128, 100, 8, 1, 32),
    "a split, and many batches": (448, 64, 192, 8, 1, 56),
    "an even split": (1026, 64, 2, 1, 1, 2),
    "the fallback": (1024, 1024, 2, 1, 1, 64),
    "Llama's scores": (256, 64, 32, 8, 4, 32),
    "Llama's context": (64, 256, 32, 8, 4, 8),
}


def plan(rows, k, batches, **overrides):
    return kb.plan(MulMat(rows, k, 1, "bf16", "bf16", (batches, 1)), "npu2", "aie", **overrides)


def operands(plan):
    random, op = np.random.default_rng(0), plan.op
    return [random.standard_normal((op.slices, n, op.k)).astype(jnp.bfloat16) for n in (op.rows, 1)]


@pytest.mark.parametrize(
    ("name", "counts", "a", "c"),
    [
        ("small", (9, 3), (64, 512), (1, 256)),
        ("over 64 batches", (1608, 24), (8, 512), (1, 32)),
        ("a split, and many batches", (3080, 24), (4, 896), (1, 56)),
        ("long k", (17, 3), (128, 768), (1, 64)),
        ("an even split", (5, 3), (72, 912), (3, 342)),
        ("like attention", (520, 24), (8, 512), (1, 64)),
    ],
)
def test_the_splits_and_counts_of_the_pull_requests_shapes(name, counts, a, c):
    *shape, columns, _, _ = SHAPES[name]
    old, new = (plan(*shape, variant=variant, columns=columns) for variant in ("before", "after"))
    assert (old.descriptor_count, new.descriptor_count) == counts == (len(list(old.descriptors())), counts[1])
    assert (new.transfers.a.first.sizes, new.transfers.c.first.sizes) == ((1, shape[2], *a), (1, shape[2], *c))
    assert not any(violations(pattern) for _, _, pattern in new.descriptors())


@pytest.mark.parametrize("name", SHAPES)
def test_both_variants_give_the_same_right_bits(name):
    *shape, columns, tile_in, tile_out = SHAPES[name]
    tiles = {"columns": columns, "tile_in": tile_in, "tile_out": tile_out}
    old, new = (plan(*shape, variant=variant, **tiles) for variant in ("before", "after"))
    assert all(equivalent(a.patterns(), b.patterns()) for a, b in zip(old.transfers, new.transfers, strict=True))
    assert old.check() + new.check() == []
    w, x = operands(new)
    result = kb.run(new, w, x)
    np.testing.assert_array_equal(kb.run(old, w, x), result)
    assert reference.relative_error(result, reference.mul_mat(w, x)) < 2**-8  # one rounding to bf16
    assert (new.kernel == "unrolled") == (name == "the fallback")


@pytest.mark.parametrize(
    ("shape", "columns", "cause", "hardware_allows"),
    [
        ((256, 128, 1), 8, "only one batch", False),
        ((1024, 1024, 2), 8, "for A, its batch stride of 1,048,576 elements is over", True),
        ((1031, 64, 2), 1, "for A, its run of 65,984 elements", True),  # one column's batches join into one run
        ((2 * 1031, 64, 2), 2, "for A, its run of 65,984 elements", False),
        ((2 * 1021 * 2, 64, 2), 4, "for C, its run of 1,021 elements", False),
        ((33, 64, 2), 1, "for C, its batch stride of 33 elements is not whole words", True),
        ((33, 64, 3), 1, "for C, its batch stride of 33 elements is not whole words", False),
    ],
)
def test_each_reason_to_fall_back_on_its_own(shape, columns, cause, hardware_allows):
    fallen, old = plan(*shape, columns=columns), plan(*shape, variant="before", columns=columns)
    assert cause in fallen.refused[0][1]
    assert list(fallen.descriptors()) == list(old.descriptors())
    assert (plan(*shape, columns=columns, rule="hardware").kernel == "coalesced") == hardware_allows


def test_the_split_is_the_longest_aligned_one():
    for run in [*range(1, 3000), 1031 * 64, 1022 * 1023, 1022 * 1024]:
        allowed = [(run // inner, inner) for inner in range(2, 1023, 2) if run % inner == 0 and run // inner <= 1023]
        assert split_run(run, RULES["pr"]) == min(allowed, default=None)


def test_falling_back_does_not_make_an_odd_run_legal():
    assert "inner_size_granularity" in {finding.rule for finding in plan(33, 64, 2).check()}


def test_a_plan_does_not_grow_with_the_batches():
    assert plan(2, 64, 10**7).descriptor_count == 3
    assert len(plan(448, 64, 1536).pipeline().steps) == len(plan(448, 64, 8).pipeline().steps)


@pytest.mark.parametrize("variant", ["before", "after"])
@pytest.mark.parametrize(("fault", "rule"), [({"locks": False}, "race"), ({"batch_stride": 2000}, "access")])
def test_a_wrong_plan_fails_the_check_and_gives_a_wrong_answer(variant, fault, rule):
    wrong = plan(32, 64, 3, variant=variant, columns=2, tile_out=2, **fault)
    w, x = operands(wrong)
    assert rule in {finding.rule for finding in wrong.check()}
    assert reference.relative_error(kb.run(wrong, w, x), reference.mul_mat(w, x)) > 0.1


def test_no_gain_at_run_time_is_invented():
    def gain(**overrides):
        before, after = (kb.explain(plan(448, 64, 192, variant=v, **overrides)).seconds for v in ("before", "after"))
        return before / after

    assert 1 <= gain() < 1.02 < 2 < gain(charge_descriptors=True)


def simulate(made, seed):
    """The plan's engines as processes with random timings. They see only each object's two locks, and no step's waits.

    Gives the steps that finished, and the objects that were written while they were still in use.
    """
    env, pace, done, overruns, unread = simpy.Environment(), random.Random(seed), [], [], {}
    locks = {b.name: (simpy.Container(env, init=1), simpy.Container(env)) for b in made.buffers}
    steps, own_rows = made.pipeline(whole=True).steps, made.op.rows // made.columns

    def take(name):
        if made.locks:
            yield locks[name][0].get(1)
        overruns.extend([name] * unread.get(name, False))

    def give(name, full):
        unread[name] = full
        locks[name][full].put(1)

    def engine(own, slowness):
        for number, step in enumerate(own):
            names = [part.buffer.name for part in step.reads + step.writes if isinstance(part, Part)]
            row = number * made.tile_in  # if it is a dot
            drains = step.kind == "drain C"
            if step.kind == "dot":
                for name in names[: 1 + (row % own_rows == 0)]:
                    yield locks[name][1].get(1)
                if row % made.tile_out == 0:
                    yield from take(names[2])
            else:
                yield from [locks[names[0]][1].get(1)] if drains else take(names[0])
            yield env.timeout(pace.expovariate(1) * slowness)
            if step.kind == "dot":
                for name in names[: 1 + ((row + made.tile_in) % own_rows == 0)]:
                    give(name, False)
                if (row + made.tile_in) % made.tile_out == 0:
                    give(names[2], True)
            else:
                give(names[0], not drains)
            done.append(step)

    for name in ("A channel", "B channel", "C channel", "core"):
        env.process(engine([step for step in steps if step.engine == name], 10 ** pace.uniform(-2, 2)))
    env.run()
    return len(done) == len(steps) - 1, overruns


def test_two_objects_and_their_locks_never_overrun_or_deadlock():
    made = plan(16, 64, 20, columns=1, tile_in=2, tile_out=4)
    assert [simulate(made, seed) for seed in range(40)] == [(True, [])] * 40


def test_without_the_locks_they_do_overrun():
    made = plan(16, 64, 20, columns=1, tile_in=2, tile_out=4, locks=False)
    assert sum(bool(simulate(made, seed)[1]) for seed in range(40)) > 30


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"columns": 3}, "3 columns do not divide the 256 rows"),
        ({"columns": 16}, "more than the 8 of npu2"),
        ({"tile_in": 8}, "the fifos need .* L1 has 64,512"),
        ({"tile_in": 3}, "tile_in=3 must divide"),
        ({"tile_in": 1, "tile_out": 6}, "tile_out=6 does not divide"),
        ({"depth": 1}, "requires depth=2"),
    ],
)
def test_bad_input(overrides, cause):
    with pytest.raises(kb.InputError, match=cause):
        plan(256, 2048, 4, **overrides)


def test_other_ops_fall_back_and_say_why():
    assert "bf16 weights only" in kb.plan(MulMat(64, 64, 1, "q4_0"), "npu1").reason
    assert "multiples of 64" in kb.plan(MulMat(64, 65, 1, "bf16"), "npu1").reason


def test_the_left_out_error():
    score = study("aie").scores.loc["aie"]
    assert (score.cells, score.fitted) == (16, 4)
    assert score.mean_error <= 0.12


def test_under_the_hardwares_rule_one_column_takes_any_batches_as_one_run():
    plan = kb.plan("MUL_MAT(type_a=bf16,m=2048,n=1,k=2048,bs=[4,1])", "npu2", columns=1, rule="hardware")
    assert (plan.kernel, plan.descriptor_count, plan.check()) == ("coalesced", 3, [])
