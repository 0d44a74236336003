"""`verify` passes the bundled designs, and fails each kind of fault."""

import pytest
from kernels import SplitK

from kernelbook.design import Engine, Kernel, MulMat, verify

RAGGED = [MulMat(37, 300, 7)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("design", "device", "kernels"),
    [
        ("et", "et-soc-1", {"chunked", "striped", "serial", "pipelined"}),
        ("rdna", "gfx1151", {"mmvf", "mmvf-swapped", "tall-skinny", "hipblas"}),
        ("aie", "npu2", {"coalesced", "unrolled"}),
        ("hexagon-vtcm", "s25+", {"hmx-tiled", "hvx-tiled", "hvx-flat", "hmx-pipe", "hmx-seq", "hvx", "cpu"}),
        ("hexagon-rx2", "8gen2", {"hvx", "cpu"}),
    ],
)
def test_the_bundled_designs_pass(design, device, kernels):
    verification = verify(design, device, orders=2)
    assert verification.failures == []
    assert {trial.kernel for trial in verification} == kernels


def test_a_right_kernel_passes_on_ragged_shapes_in_several_types():
    verification = verify(SplitK, "gfx1151", splits=2, orders=2)
    assert verification.passed
    assert len({trial.op for trial in verification}) == 4
    assert any("q4_0" in trial.op for trial in verification)


@pytest.mark.parametrize(("fault", "rule"), [("waits_for_release", "race"), ("rounds_up", "unwritten-output")])
def test_a_fault_fails_both_the_check_and_the_run(fault, rule):
    verification = verify(SplitK, "gfx1151", RAGGED, **{fault: False})
    assert not verification
    assert rule in verification.failures[0]
    assert "its result is wrong" in verification.failures[-1]


class Rows(Kernel):
    factor: float = 1
    grows: bool = False

    def body(self, block, w, x, y):
        core = Engine(block, "core")
        for row in block.rounds(self.op.rows):
            flops = 1e6 if self.grows and row > 20 else 1
            core.compute(lambda w, x, factor: x @ w * factor, w[row], x, self.factor, into=y[:, row], flops=flops)


@pytest.mark.parametrize(("fault", "cause"), [({"factor": 1.1}, "result is wrong"), ({"grows": True}, "are not alike")])
def test_what_the_checker_cannot_see(fault, cause):
    assert verify(Rows, "gfx1151", RAGGED, orders=1)
    (failure,) = verify(Rows, "gfx1151", RAGGED, orders=1, **fault).failures
    assert cause in failure


def test_a_kernel_that_takes_nothing_does_not_pass():
    class Picky(SplitK):
        def refusal(self):
            return "it takes only 7 x 7"

    (failure,) = verify(Picky, "gfx1151").failures
    assert "it takes only 7 x 7" in failure
