import numpy as np
import pytest

import kernelbook as kb
from kernelbook.catalogue import load_device
from kernelbook.shapes import FlashAttn, MulMat, MulMatId

JUNE, JULY, AUGUST, NOVEMBER = 9800, 9900, 10500, 12000


def plan(op, build):
    return kb.plan(op, load_device("s26+").model_copy(update={"build": build}))


@pytest.mark.parametrize(
    ("op", "kernels"),
    [
        (MulMat(18944, 3584, 512, "q4_0"), ["cpu", "hmx-tiled", "hmx-tiled", "hmx-tiled"]),
        (MulMat(4096, 2880, 64, "q8_0"), ["hvx-flat", "hmx-tiled", "hmx-tiled", "hmx-tiled"]),
        (FlashAttn(64, 8, 512, 512, 64, 64, sinks=True), ["hvx", "hmx-pipe", "hmx-pipe", "hmx-pipe"]),
        (MulMat(4096, 2048, 512, "q4_k"), ["cpu", "cpu", "cpu", "npu-since"]),
        (MulMat(151936, 2048, 1, "q6_k"), ["cpu", "cpu", "cpu", "npu-since"]),
        (MulMatId(768, 2048, 1, 128, 8, weight_type="bf16"), ["cpu", "cpu", "cpu", "npu-since"]),
        (FlashAttn(16, 8, 1, 512, 128, 128, key_type="q8_0", value_type="q8_0"), ["cpu", "cpu", "cpu", "npu-since"]),
        (FlashAttn(16, 8, 1, 512, 128, 128, sequences=4), ["cpu", "cpu", "cpu", "npu-since"]),
        (MulMat(4096, 2048, 512, "iq2_xxs"), ["cpu"] * 4),
    ],
)
def test_the_build_decides_what_the_npu_takes(op, kernels):
    assert [plan(op, build).kernel for build in (JUNE, JULY, AUGUST, NOVEMBER)] == kernels


def test_a_moved_op_costs_what_its_bytes_do_and_cannot_be_run():
    q4_k, q6_k, q4_0 = (plan(MulMat(8192, 2048, 1, type), NOVEMBER) for type in ("q4_k", "q6_k", "q4_0"))
    assert kb.speedup(q4_0, q4_k).value == pytest.approx(1, abs=0.01)
    assert kb.speedup(q6_k, q4_k).value == pytest.approx(6.5625 / 4.5, rel=0.1)
    assert q6_k.check() == []
    with pytest.raises(kb.InputError, match="only costed"):
        kb.run(plan(MulMat(32, 256, 1, "bf16"), NOVEMBER), kb.quantize(np.ones((32, 256)), "bf16"), np.ones((1, 256)))


def test_an_estimate_says_which_backend_its_build_has():
    july, newest = (kb.estimate("llama-3.2-1b", "s26+", "Q4_K_M", n_gen=0, build=build) for build in (JULY, None))
    assert newest[0].tokens_per_s > 3 * july[0].tokens_per_s
    assert any(note.startswith("Build 9900 leaves attn_k, attn_output") for note in july.notes)
    assert any("costed there by the kernels of July's pull request" in note for note in newest.notes)


def test_a_reference_design_is_its_phone():
    rates = [kb.estimate("llama-3.2-1b", name, "Q4_0", n_gen=0, build=AUGUST)[0] for name in ("sm8850", "s26+")]
    assert rates[0].tokens_per_s == rates[1].tokens_per_s
    assert rates[1].nearest["device"] == "sm8850"


def test_septembers_delta_net_is_fitted_and_not_called_validated():
    def estimate(build, size=None):
        return kb.estimate("qwen3.5-0.8b", "s26+", "Q4_0", 1024, 1, ubatch=1024, build=build, size=size)

    august, september, november = map(estimate, (AUGUST, 11_000, NOVEMBER))
    for prefill, _ in (september, estimate(11_000, size=510_352_425)):
        assert prefill.tokens_per_s == pytest.approx(3477.3, rel=0.15)  # published by max-krasnyansky
    assert september[0].tokens_per_s > 2.5 * august[0].tokens_per_s
    assert september[1].tokens_per_s < 1.3 * august[1].tokens_per_s  # one token is no chunk
    assert [one[0].validated for one in (august, september, november)] == [True, False, False]
    assert any("fitted to just four rates" in note for note in november.notes)
    widths = [one[0].high / one[0].low for one in (august, september, november)]
    assert widths[0] < widths[1] < widths[2]
