"""An answer depends on its question alone, and every part of the question counts."""

import pytest
import random_plans
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import kernelbook as kb
from kernelbook.catalogue import HARDWARE, chain_of
from kernelbook.design import Part, bundled
from kernelbook.design.plan import VARIANTS, launches_of, packs_of
from kernelbook.shapes import MulMat, SmallOp
from kernelbook.sim.workload import Workload


def planned(request):
    try:
        return kb.plan(**request)
    except kb.InputError:
        return None


def local(accesses):
    return [access.extent for access in accesses if isinstance(access, Part)]


def work_of(plan):
    return [steps_of(launch.pipeline) for launch in launches_of(plan)]


def steps_of(pipeline):
    steps = [(*step[:4], step.after, local(step.reads), local(step.writes)) for step in pipeline.steps]
    return steps, pipeline.repeats, pipeline.overhead, pipeline.background


@pytest.mark.parametrize("design", random_plans.DESIGNS)
@settings(max_examples=15)
@given(st.data())
def test_equal_plans_take_equal_steps(design, data):
    """Each plan is set beside those that differ from it in one argument."""
    request, other = data.draw(random_plans.requests(design)), data.draw(random_plans.requests(design))
    plan = planned(request)
    assume(plan)
    changes = [{name: value} for name, value in other.items()] + [{"variant": variant} for variant in VARIANTS]
    changes += [{"design": name} for name in HARDWARE]
    for change in changes:
        neighbour = planned(request | change)
        if neighbour == plan:
            assert hash(neighbour) == hash(plan)
            assert work_of(neighbour) == work_of(plan)


def test_a_plan_of_another_design_is_not_taken_for_this_one():
    plans = [kb.plan(SmallOp(8192), "8gen2", design) for design in ("hexagon-vtcm", "hexagon-rx2")]
    first, second = (Workload([(packs_of(plan)[0], 1)]).shares(plan.device) for plan in plans)
    assert "message" in second
    assert "message" not in first


def test_an_estimate_does_not_depend_on_the_one_before():
    def decode(design, device):
        return kb.estimate("llama-3.2-1b", device, "Q4_0", 0, design=design)[0].tokens_per_s

    phone = kb.plan(SmallOp(1), "8gen2").device
    alone, after_another = (phone.model_copy(update={"title": title}) for title in ("alone", "after another"))
    decode("hexagon-vtcm", after_another)
    assert decode("hexagon-rx2", after_another) == decode("hexagon-rx2", alone)


def test_a_new_choice_is_part_of_a_plans_identity():
    class Mine(bundled("rdna", "mmvf")):
        unrolled: int = 1

    stock = kb.plan(MulMat(64, 64, 1), "gfx1151")
    mine = kb.plan(stock.op, "gfx1151", Mine)
    assert stock != mine != kb.plan(stock.op, "gfx1151", Mine, unrolled=2)
    assert mine == kb.plan(stock.op, "gfx1151", Mine, kernel="mine", unrolled="1")


@pytest.mark.parametrize("design", random_plans.DESIGNS)
@given(st.data())
def test_an_override_is_used_or_named_as_unused_or_refused(design, data):
    """The ops are of any design, so most of them are foreign to this one."""
    overrides = chain_of(design)
    request = data.draw(random_plans.requests(design))
    request["op"] = data.draw(st.one_of([ops for _, ops, _ in random_plans.DESIGNS.values()]))
    request |= data.draw(random_plans.some_of(kernel=st.sampled_from(overrides.kernel_names)))
    plan = planned(request)
    assume(plan)
    assert plan.kernel == request.get("kernel", plan.kernel)
    assert request.keys() & overrides.choices.keys() <= {"kernel", *plan.choices(), *plan.unused}


def test_a_kernel_that_cannot_take_the_op_is_refused():
    with pytest.raises(kb.InputError, match=r"tall-skinny kernel cannot take this op: .* f32 only, not q4_0"):
        kb.plan("MUL_MAT(type_a=q4_0,m=32,n=64,k=2048)", "gfx1151", kernel="tall-skinny")


def test_an_override_that_is_given_twice_is_refused():
    with pytest.raises(kb.InputError, match="given twice"):
        kb.plan("MUL_MAT(m=64,n=64,k=64)", "et-soc-1", window=2, Window=4)


def test_an_override_can_make_an_op_possible():
    op = "MUL_MAT(m=1000000,n=1,k=16384)"
    with pytest.raises(kb.InputError, match="et-soc-1 has"):
        kb.plan(op, "et-soc-1")
    assert kb.plan(op, "et-soc-1", dram_size=128).kernel == "striped"
