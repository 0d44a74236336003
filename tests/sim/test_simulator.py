import numpy as np
import pytest
import simpy
from hypothesis import given, settings
from hypothesis import strategies as st

from kernelbook.sim import simulator
from kernelbook.sim.packing import pack
from kernelbook.sim.steps import Pipeline

FIGURES = ("load", "compute", "bus")


def seconds(pipeline, costs):
    return simulator.sampled_seconds(pack(pipeline, FIGURES), np.array([costs], float))[0]


def buffered(count, depth, whole=True, traffic=0):
    """Loads and computes that pass `count` items through `depth` buffers."""
    pipeline, computed = Pipeline(whole), []
    for _ in pipeline.steady([0] * count, looks_back=depth):
        free = computed[-depth:][:1] if len(computed) >= depth else []
        load = pipeline.add("load", "dma", {"load": 1}, traffic={"bus": traffic}, after=free)
        computed.append(pipeline.add("compute", "core", {"compute": 1}, traffic={"bus": traffic}, after=[load]))
    return pipeline


@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.parametrize(("load", "compute"), [(3, 5), (5, 3), (4, 4)])
@pytest.mark.parametrize("count", [1, 2, 10, 4000])
def test_closed_forms(count, load, compute, whole):
    assert seconds(buffered(count, 1, whole), [load, compute, 1]) == count * (load + compute)
    assert seconds(buffered(count, 2, whole), [load, compute, 1]) == load + compute + (count - 1) * max(load, compute)


@pytest.mark.parametrize("whole", [True, False])
def test_engines_do_not_each_get_all_of_a_shared_resource(whole):
    pipeline = buffered(100, 2, whole, traffic=7)
    pipeline.overhead, pipeline.background = {"load": 2}, {"bus": 50}
    assert seconds(pipeline, [1, 1, 1]) == 2 + 200 * 7 + 50


@pytest.mark.parametrize("whole", [True, False])
def test_the_time_is_owed_to_the_critical_path(whole):
    owed = simulator.seconds_by_figure(pack(buffered(10, 2, whole), FIGURES), np.array([3.0, 5.0, 1.0]))
    assert owed.tolist() == [3, 50, 0]


def test_a_loop_within_a_loop_repeats_with_it():
    def nested(whole):
        pipeline = Pipeline(whole)
        for _ in pipeline.steady([0] * 7, looks_back=1):
            pipeline.add("start", "core", {"load": 1})
            for _ in pipeline.steady([0] * 11, looks_back=1):
                pipeline.add("work", "core", {"compute": 1}, traffic={"bus": 1})
        return pipeline

    assert seconds(nested(False), [100, 2, 1]) == seconds(nested(True), [100, 2, 1]) == 700 + 154
    assert sum(nested(False).counts()) == len(nested(True).steps) > len(nested(False).steps)


@st.composite
def pipelines(draw):
    pipeline, amounts = Pipeline(), st.integers(0, 20)
    for number in range(draw(st.integers(1, 40))):
        after = draw(st.lists(st.integers(0, number - 1), max_size=2)) if number else []
        work = {"load": draw(amounts), "compute": draw(amounts)}
        pipeline.add("step", draw(st.sampled_from("abcd")), work, traffic={"bus": draw(amounts)}, after=after)
    return pipeline


def simpy_ends(pipeline, costs):
    """Each engine is a process that takes its own steps in turn, and waits on events for the others'."""
    env = simpy.Environment()
    done = [env.event() for _ in pipeline.steps]

    def engine(name):
        for step, event in zip(pipeline.steps, done, strict=True):
            if step.engine == name:
                yield env.all_of([done[i] for i in step.after if pipeline.steps[i].engine != name])
                own = step.work["load"] * costs[0] + step.work["compute"] * costs[1]
                yield env.timeout(own) & env.timeout(step.traffic["bus"] * costs[2])
                event.succeed(env.now)

    for name in "abcd":
        env.process(engine(name))
    env.run()
    return np.array([event.value for event in done])


@settings(max_examples=60)
@given(pipelines(), st.integers(0, 1000))
def test_against_simpy(pipeline, seed):
    samples, packed = np.random.default_rng(seed).uniform(0.1, 2, (3, 3)), pack(pipeline, FIGURES)
    bus = sum(step.traffic["bus"] for step in pipeline.steps)

    def expected(costs):
        return max(simpy_ends(pipeline, costs).max(), bus * costs[2])

    costs = samples[0]
    np.testing.assert_allclose(simulator.schedule(pipeline, FIGURES, costs)[1], simpy_ends(pipeline, costs))
    np.testing.assert_allclose(simulator.sampled_seconds(packed, samples), list(map(expected, samples)))
    slopes = [(expected(costs * (1 + 1e-7 * one)) - expected(costs)) / 1e-7 for one in np.eye(3)]
    np.testing.assert_allclose(simulator.seconds_by_figure(packed, costs), slopes, atol=1e-3)
    singly = [simulator.seconds_by_figure(packed, costs) for costs in samples]
    np.testing.assert_allclose(simulator.seconds_by_figure(packed, samples), singly, atol=1e-9)


@given(pipelines(), st.none() | st.integers(0, 1000))
def test_a_legal_order_honours_every_wait(pipeline, seed):
    place = {id(step): i for i, step in enumerate(pipeline.legal_order(len(pipeline.steps) // 2, seed))}
    assert len(place) == len(pipeline.steps)
    assert all(place[id(pipeline.steps[i])] < place[id(step)] for step in pipeline.steps for i in step.after)
