"""Plans against the rules of the backend's source."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import kernelbook as kb
from kernelbook.shapes import MulMat
from kernelbook.sim import simulator
from kernelbook.sim.packing import pack


@pytest.mark.parametrize(
    ("variant", "overrides", "kernels"),
    [
        ("before", {}, ["serial"] * 4),
        ("before", {"slip": False}, ["chunked", "serial", "serial", "serial"]),
        ("after", {}, ["striped", "striped", "pipelined", "pipelined"]),
        ("after", {"slip": True}, ["pipelined"] * 4),
        ("after", {"gemv_max_tokens": 3}, ["striped", "striped", "striped", "pipelined"]),
        ("after", {"gemv_max_tokens": 1, "serial_max_tokens": 3}, ["striped", "serial", "serial", "pipelined"]),
    ],
)
def test_dispatch(et, variant, overrides, kernels):
    assert [kb.plan(MulMat(64, 64, n), et, None, variant, **overrides).kernel for n in (1, 2, 3, 4)] == kernels


def test_the_slip_is_named_and_ragged_shapes_avoid_the_matrix_engine(et):
    assert "ne[0]" in kb.plan(MulMat(64, 64, 1), et, variant="before").reason
    for op in (MulMat(65, 64, 99), MulMat(64, 72, 99)):
        assert [kb.plan(op, et, variant=variant).kernel for variant in ("before", "after")] == ["chunked", "striped"]


@pytest.mark.parametrize(
    ("rows", "k", "before", "after", "panels"),
    [
        (2048, 2048, [8, 2, 1, 1], 8, 16),
        (512, 2048, [32, 4, 2, 1], 32, 4),
        (8192, 2048, [2, 1, 1, 1], 2, 64),
        (2048, 8192, [8, 2, 1, 1], 8, 64),
    ],
)
def test_k_splits_of_llama(et, rows, k, before, after, panels):
    assert [kb.plan(MulMat(rows, k, n), et, variant="before").k_split for n in (1, 100, 220, 512)] == before
    for tokens, window in [(3, 1), (16, 1), (17, 16), (512, 16)]:
        plan = kb.plan(MulMat(rows, k, tokens), et)
        assert (plan.k_split, plan.panels, len(plan.rounds()), plan.window) == (after, panels, 1, window)
        assert plan.local_bytes == 65_664 or window == 1
        assert plan.check() == []


def test_groups_past_512_tokens(et):
    assert [kb.plan(MulMat(64, 64, n), et).group for n in (512, 513, 700, 1025)] == [32, 17, 22, 22]


@pytest.mark.parametrize(("rows", "chunked", "striped"), [(512, 1, 8), (2048, 4, 32), (4096, 8, 32), (8192, 16, 32)])
def test_shires_that_a_gemv_fills(et, rows, chunked, striped):
    maps = [kb.plan(MulMat(rows, 2048, 1), et, kernel=kernel).occupancy() for kernel in ("chunked", "striped")]
    assert [harts.any(axis=1).sum() for harts in maps] == [chunked, striped]
    assert [harts.sum() for harts in maps] == [rows, rows]
    assert not maps[0][:, 1::2].any()


def test_staging_prefetch_and_the_erratum(et):
    def steps(kind, *shape):
        return [step for step in kb.plan(MulMat(*shape), et).pipeline(whole=True).steps if step.kind == kind]

    assert [len(steps("stage", 16, k, 1)) for k in (2048, 8192, 131_072, 131_104)] == [8, 32, 512, 0]
    assert [len(steps("prefetch", 16, k, 1)) for k in (767, 768, 2048)] == [0, 1, 6]
    assert [steps("multiply", 16, 16, n)[-1].work["tensor_row"] for n in (3, 4, 5, 20)] == [3, 4, 5, 5]


def steps_of(plan, kind):
    return [step for step in plan.pipeline(whole=True).steps if step.kind == kind]


@given(st.integers(1, 70))
def test_only_the_new_gemm_pads_four_rows_and_only_past_16_tokens(et, tokens):
    def rows(kernel):
        plan = kb.plan(MulMat(16, 16, tokens), et, kernel=kernel, shires=1, minions_per_shire=1)
        return sum(step.work["tensor_row"] for step in steps_of(plan, "multiply"))

    assert rows("serial") == tokens
    assert rows("pipelined") == tokens + (tokens > 16 and tokens % 16 == 4)


@given(st.integers(3, 16), st.integers(1, 40))
def test_up_to_16_tokens_the_activations_loads_run_on_across_panels(et, tokens, panels):
    loads = steps_of(kb.plan(MulMat(16, 16 * panels, tokens), et, k_split=1), "load activation")
    assert ["tile_load_l2" in load.work for load in loads] == [False] + [True] * (panels - 1)


@pytest.mark.parametrize("kernel", ["chunked", "striped"])
def test_both_gemvs_store_each_output_atomically(et, kernel):
    plan = kb.plan(MulMat(5000, 64, 1), et, kernel=kernel)
    assert [step.work for step in steps_of(plan, "store")] == [{"global_store": 1}] * plan.occupancy()[0, 0]


@pytest.mark.parametrize("kernel", ["chunked", "striped", "serial", "pipelined"])
@pytest.mark.parametrize("shape", [(128_256, 512, 17), (8192, 2048, 100), (40_000, 256, 70)])
def test_extrapolating_the_steady_state_matches_every_step(et, kernel, shape):
    plan = kb.plan(MulMat(*shape), et, kernel=kernel)
    short, whole = (pack(plan.pipeline(whole), et.timed) for whole in (False, True))
    seconds = [simulator.seconds_by_figure(packed, et.costs()).sum() for packed in (short, whole)]
    assert seconds[0] == pytest.approx(seconds[1], rel=0.005)
    assert len(plan.pipeline().steps) < len(plan.pipeline(whole=True).steps) or shape[0] < 100_000


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"windw": 4}, "Did you mean 'window'"),
        ({"window": 0}, "window: must be greater than or equal to 1"),
        ({"window": True}, "window: is not a switch"),
        ({"window": 2.5}, "window: must be a valid integer"),
        ({"prefetch": "maybe"}, "prefetch: must be a valid boolean"),
        ({"kernel": "stripped"}, "Did you mean 'striped'"),
        ({"k_split": 3}, "must divide"),
        ({"window_stride": 100}, "multiple of 1024"),
        ({"dram_bandwidth": -1}, "dram_bandwidth.*greater than 0"),
        ({"clock": 1e308}, "no hardware has"),
        ({"dram_bandwidth": "fast"}, "a number of GB/s"),
        ({"dram_size": 1e-6}, "needs .* B, and et-soc-1 has"),
        ({"variant": "afterwards"}, "unknown variant"),
        ({"design": "hexagon"}, "unknown design"),
    ],
)
def test_bad_overrides(overrides, cause):
    with pytest.raises(kb.InputError, match=cause):
        kb.plan("MUL_MAT(m=64,n=64,k=64)", "et-soc-1", **overrides)
