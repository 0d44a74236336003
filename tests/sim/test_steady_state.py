"""A pipeline with its loops shortened, against the same with every step."""

import numpy as np
import pytest
import random_plans
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import kernelbook as kb
from kernelbook.design.plan import launches_of, packs_of
from kernelbook.sim import simulator
from kernelbook.sim.checker import check
from kernelbook.sim.packing import pack
from kernelbook.sim.steps import Pipeline
from kernelbook.sim.workload import SAMPLES

MOST_STEPS = 6000


def scattered(costs, seed):
    """The costs themselves, and then others that lie further and further from them."""
    spreads = np.linspace(0, 3, SAMPLES)[:, None]
    return costs * np.exp(spreads * np.random.default_rng(seed).standard_normal((SAMPLES, len(costs))))


def assert_alike(short, whole, figures, costs):
    assert sum(short.counts()) == len(whole.steps)
    times = [simulator.sampled_seconds(pack(pipeline, figures), costs) for pipeline in (short, whole)]
    np.testing.assert_allclose(*times, rtol=0.02)


def steps_in(plan):
    return sum(len(launch.pipeline.steps) for launch in launches_of(plan))


def cut_short(plan, most_steps):
    """Each launch, with its whole pipeline, if some loop is cut short."""
    launches = launches_of(plan)
    assume(any(one.pipeline.repeats for one in launches))
    assume(sum(sum(one.pipeline.counts()) for one in launches) < most_steps)
    return zip(launches, (one.pipeline for one in launches_of(plan, whole=True)), strict=True)


@pytest.mark.parametrize("design", random_plans.DESIGNS)
@settings(max_examples=40)
@given(st.data())
def test_the_short_pipeline_takes_as_long_as_the_whole(design, data):
    plan = data.draw(random_plans.plans(design))
    for launch, whole in cut_short(plan, MOST_STEPS):
        assert_alike(launch.pipeline, whole, plan.device.timed, scattered(plan.device.costs(), 0))


@pytest.mark.parametrize("design", random_plans.DESIGNS)
@given(st.data())
def test_the_short_pipeline_has_the_faults_of_the_whole(design, data):
    plan = data.draw(random_plans.plans(design))

    def rules(pipeline, kernel):
        return {finding.rule for finding in check(pipeline.steps, kernel.buffers, kernel.places)}

    for launch, whole in cut_short(plan, 1000):
        assert rules(launch.pipeline, launch.kernel or plan) == rules(whole, launch.kernel or plan)


@pytest.mark.parametrize("design", random_plans.DESIGNS)
@given(st.data())
def test_shares_add_up_and_no_engine_is_overworked(design, data):
    plan = data.draw(random_plans.plans(design))
    assume(steps_in(plan) < 1000)
    result = kb.explain(plan)
    assert sum(result.shares.values()) == pytest.approx(1)
    assert max(result.busy.values()) <= 1 + 1e-9
    if result.stalls:
        assert min(stall.share for stall in result.stalls) >= 0
        assert result.busy[result.stalls[0].engine] + sum(stall.share for stall in result.stalls) <= 1 + 1e-9


@pytest.mark.parametrize("design", random_plans.DESIGNS)
@given(st.data(), st.sampled_from([1.01, 2, 50]))
def test_a_slower_parameter_never_gains(design, data, factor):
    plan = data.draw(random_plans.plans(design))
    assume(steps_in(plan) < 1000)
    costs = scattered(plan.device.costs(), 0)
    slowed = np.resize(np.eye(costs.shape[1], dtype=bool), costs.shape)  # one parameter in each sample, in turn
    for packed in packs_of(plan):
        before = simulator.sampled_seconds(packed, costs)
        after = simulator.sampled_seconds(packed, np.where(slowed, factor * costs, costs))
        assert (after >= before * (1 - 1e-12)).all()


def test_a_loop_that_starts_while_a_ring_is_filling():
    op = "MUL_MAT(type_a=f16,m=48,n=128,k=2048)"
    result = kb.explain(kb.plan(op, "s25+"))
    assert result.seconds == pytest.approx(result.timeline.end.max())
    assert result.seconds == pytest.approx(144e-6, rel=0.02)
    slower = kb.explain(kb.plan(op, "s25+", dma_request="2x"))
    assert slower.speedup.value <= 1
    assert slower.busy["HVX"] < 1


@st.composite
def chains(draw):
    """Engines in a row, each handing items to the next through a ring. One of them starts late."""
    depths = draw(st.lists(st.integers(1, 4), min_size=1, max_size=3))
    late = draw(st.integers(0, len(depths)))
    batches, items = draw(st.integers(1, 8)), draw(st.integers(1, 60))

    def build(whole):
        pipeline = Pipeline(whole)
        done = [[] for _ in range(len(depths) + 1)]
        pipeline.add("start", str(late), {"start": 20})
        for _ in pipeline.steady([0] * batches, looks_back=-(-sum(depths) // items)):
            for _ in pipeline.steady([0] * items, looks_back=sum(depths)):
                for place, steps in enumerate(done):
                    waits = [done[place - 1][-1]] if place else []
                    if place < len(depths) and len(steps) >= depths[place]:
                        waits.append(done[place + 1][-depths[place]])
                    steps.append(pipeline.add("work", str(place), {str(place): 1}, after=waits))
        return pipeline

    return build


@settings(max_examples=60)
@given(chains())
def test_so_does_a_pipeline_of_no_design(build):
    figures = ["start", *"0123"]
    assert_alike(build(False), build(True), figures, scattered(np.ones(len(figures)), 0))
