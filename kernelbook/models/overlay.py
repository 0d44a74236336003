"""What a user's kernels gain a whole model, over the device's own design."""

from collections import Counter
from dataclasses import replace

from kernelbook.design.plan import work_of
from kernelbook.models.pricing import Priced, require_right, workload
from kernelbook.models.rates import PHASES, Rate
from kernelbook.models.setup import Setup
from kernelbook.shapes import BIG_OPS
from kernelbook.sim.workload import speedup


def _of_the_design(ops: list[Priced]) -> list[Priced]:
    return [one for one in ops if isinstance(one.plan.op, BIG_OPS) and not one.plan.is_substitute]


def with_gain(setup: Setup, rate: Rate, ops: list[Priced]) -> Rate:
    """The rate, with its speedup over the same test without the user's design."""
    require_right(_of_the_design(ops))
    stock = replace(setup, design=None, overrides=()).ops(rate.n_prompt, rate.n_gen, rate.depth)
    return replace(rate, speedup=speedup(workload(stock), workload(ops), setup.device, PHASES[rate.kind]))


def about_the_kernels(name: str, ops: list[Priced]) -> list[str]:
    """Notes on the ops that the design of this name takes, and on how far its gain can be trusted."""
    own = _of_the_design(ops)
    if not own:
        reasons = Counter(one.plan.refused[0][1] for one in ops if isinstance(one.plan.op, BIG_OPS))
        return [f"The design {name} takes none of these ops, most often because {reasons.most_common(1)[0][0]}."]
    roles = ", ".join(dict.fromkeys(one.role for one in own))
    notes = [f"The design {name} takes {roles}. The speedups are over the device's own design."]
    plans = dict.fromkeys(one.plan for one in own)
    device = own[0].plan.device
    felt = dict.fromkeys(parameter for plan in plans for parameter in work_of(plan).shares(device))
    assumed = device.unmeasured(felt)
    if assumed:
        notes.append(f"Its time rests on defaults that nothing has measured on this device: {', '.join(assumed)}.")
    return notes
