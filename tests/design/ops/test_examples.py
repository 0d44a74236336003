"""The scripts of docs/examples. Each runs once, and the tests share what it printed."""

import ast
import runpy
import sys
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest

import kernelbook as kb
import kernelbook.design
from kernelbook import files
from kernelbook.ops.reference import nmse

FOLDER = Path(__file__).parents[3] / "docs" / "examples"
KERNELS = {"rms_norm": "RmsNormMul", "gate_up": "GateUp", "flash_decoding": "FlashDecoding", "mmq": "Mmq"}
SELF_CHECKING = ["q4_skinny", "skipping", "split_k", "gemm", "add_and_norm"]
GPU = "rtx-4090"
examples = pytest.mark.parametrize("name", KERNELS)


@cache
def script(name):
    printed = []
    with patch("kernelbook.catalogue.verify", partial(kernelbook.design.verify, orders=1)):  # to save time
        runpy.run_path(str(FOLDER / f"{name}.py"), {"print": printed.append}, "__main__")
    verified, explained, tuned, *estimates = printed
    return SimpleNamespace(verified=verified, explained=explained, tuned=tuned, estimates=estimates)


@cache
def kernel_of(name):
    return runpy.run_path(str(FOLDER / f"{name}.py"))[KERNELS[name]]


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def exact(weight):
    return np.asarray(kb.dequantize(weight), np.float64)


def rows_of(rate):
    return {row["op"]: row for row in rate.ops}


def test_every_example_is_tested():
    assert {path.stem for path in FOLDER.glob("*.py")} == {*KERNELS, *SELF_CHECKING}


@pytest.mark.parametrize("name", SELF_CHECKING)
def test_an_example_passes_its_own_assertions(name):
    runpy.run_path(str(FOLDER / f"{name}.py"), run_name="__main__")


@pytest.mark.parametrize("name", [*KERNELS, *SELF_CHECKING])
def test_an_example_uses_only_public_names(name):
    nodes = list(ast.walk(ast.parse((FOLDER / f"{name}.py").read_text())))
    modules = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    taken = {(node.module, alias.name) for node in nodes if isinstance(node, ast.ImportFrom) for alias in node.names}
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    assert modules <= {"jax", "jax.numpy", "numpy", "kernelbook"}
    public = {("kernelbook.book", "plots"), *(("kernelbook.design", one) for one in kernelbook.design.__all__)}
    assert {(module, one) for module, one in taken if module not in sys.stdlib_module_names} <= public
    assert {node.attr for node in attributes if getattr(node.value, "id", "") == "kb"} <= {*kb.__all__}
    assert not [node.attr for node in attributes if node.attr.startswith("_")]


@examples
def test_an_example_is_verified_on_several_ops(name):
    verified = script(name).verified
    assert verified.failures == []
    assert len({trial.op for trial in verified if trial.nmse is not None}) >= 4


@examples
def test_an_example_is_checked_and_timed_near_its_roofline(name):
    explained = script(name).explained
    assert explained.findings == []
    assert explained.roofline_seconds <= explained.seconds < 2 * explained.roofline_seconds
    assert 0.5 < explained.speedup.value < 2
    assert "Check        passed" in str(explained)


@pytest.mark.parametrize(("name", "plans"), [("rms_norm", 9), ("gate_up", 6), ("flash_decoding", 8), ("mmq", 8)])
def test_an_example_is_tuned_over_all_its_choices(name, plans):
    ran = script(name)
    assert (len(ran.tuned), ran.tuned.rejected) == (plans, [])
    assert ran.explained.roofline_seconds <= ran.tuned.seconds.min() < 1.01 * ran.explained.seconds


def test_the_norm_gives_what_numpy_does():
    kernel = kernel_of("rms_norm")
    plan = kb.plan(kernel.op.resized(tokens=5, width=100, eps=0.25), GPU, kernel, tile_tokens=2)
    x, weight = normal(5, 100), normal(100)
    wanted = x * weight / np.sqrt((x.astype(np.float64) ** 2).mean(axis=1, keepdims=True) + 0.25)
    np.testing.assert_allclose(kb.run(plan, x, weight), wanted, rtol=1e-5)


def test_gate_and_up_give_what_numpy_does():
    kernel = kernel_of("gate_up")
    plan = kb.plan(kernel.op.resized(rows=10, k=160), GPU, kernel, tile_k=64)
    gate, up = (kb.quantize(one, "q4_0") for one in normal(2, 10, 160) / 8)
    x = normal(1, 160)
    gated = x @ exact(gate).T
    assert nmse(kb.run(plan, gate, up, x), gated / (1 + np.exp(-gated)) * (x @ exact(up).T)) < 1e-10


def test_flash_decoding_gives_what_numpy_does_though_a_share_is_all_masked():
    plan = kb.plan("FLASH_ATTN_EXT(hsk=64,nh=2,nr23=[2,1],kv=150,nb=1)", GPU, kernel_of("flash_decoding"), splits=3)
    q, (k, v) = normal(4, 1, 64), normal(2, 2, 150, 64).astype(np.float16)
    mask = np.where(np.arange(150) < 70, -np.inf, 0).astype(np.float16)[None]
    keys, values = (np.repeat(one.astype(np.float64), 2, axis=0) for one in (k, v))
    weights = np.exp(np.einsum("hd,hkd->hk", q[:, 0], keys) / 8 + mask)
    wanted = np.einsum("hk,hkd->hd", weights / weights.sum(axis=1, keepdims=True), values)
    assert nmse(np.reshape(kb.run(plan, q, k, v, mask, scale=1 / 8), (4, 64)), wanted) < 1e-10


def test_mmq_gives_the_product_of_the_rounded_activations(as_int8):
    plan = kb.plan("MUL_MAT(type_a=q4_0,m=70,n=9,k=288)", GPU, kernel_of("mmq"))
    w, x = kb.quantize(normal(70, 288), "q4_0"), normal(9, 288)
    result = kb.run(plan, w, x)
    assert nmse(result, as_int8(x) @ exact(w).T) < 2e-7  # the scales are f16
    assert nmse(result, x @ exact(w).T) > 1e-5


@pytest.mark.parametrize("name", ["rms_norm", "gate_up"])
def test_a_fusion_gains_more_in_a_build_before_the_backend_had_it(name):
    old, new = script(name).estimates
    for before, after in zip(old, new, strict=True):
        assert before.speedup.value > max(after.speedup.value, 1)
        assert after.speedup.value == pytest.approx(1, abs=0.05)


def test_the_norm_takes_both_norms_of_each_layer_and_the_last():
    prefill, decode = script("rms_norm").estimates[-1]
    assert [rows_of(rate)["rms_norm_mul"]["calls"] for rate in (prefill, decode)] == [65, 65 * 128]


def test_gate_and_up_leave_the_model_when_the_kernel_takes_them():
    (decode,) = script("gate_up").estimates[-1]
    rows = rows_of(decode)
    assert not rows.keys() & {"ffn_gate", "ffn_up"}
    assert (rows["swiglu"]["calls"], rows["swiglu"]["kernel"]) == (32 * 128, "gate-up")


def test_splitting_the_keys_fills_the_gpu():
    best = script("flash_decoding").tuned.groupby("splits").seconds.min()
    assert best[1] > 2 * best[8] > 2 * best[32]


@pytest.mark.parametrize(("name", "passes"), [("flash_decoding", "split combine"), ("mmq", "quantise in_tiles")])
def test_each_pass_of_an_example_pays_for_its_launch(name, passes):
    explained = script(name).explained
    launch = explained.plan.device.figures["launch"].base
    assert [one.name for one in explained.passes] == passes.split()
    assert explained.shares["launch"] * explained.seconds == pytest.approx(2 * launch, rel=0.01)


def test_flash_decoding_takes_a_models_attention():
    ((decode,),) = script("flash_decoding").estimates
    attention = rows_of(decode)["attention"]
    assert (attention["kernel"], attention["calls"]) == ("flash-decoding", 32 * 128)
    assert attention["seconds"] > 128 * 32 * (2 * 8 * 16384 * 128 * 2) / 1008e9  # to read the cache once
    assert 0.8 < decode.speedup.value < 1.25


def test_mmq_multiplies_codes_on_the_matrix_units_and_leaves_the_head():
    ran = script("mmq")
    rows = rows_of(ran.estimates[0][0])
    assert "on mma with sums in int32" in str(ran.explained)
    assert rows["attn_q"]["kernel"] == "mmq"
    assert "mmq" not in rows["output"]["kernel"]


def test_the_command_takes_an_op_by_its_module(command, monkeypatch):
    monkeypatch.chdir(files.ROOT / "docs/examples")
    op, kernel = "rms_norm:RmsNormMul.op", "rms_norm:RmsNormMul"
    code, out, _ = command("explain", op, "--device", "rtx-4090", "--design", kernel)
    assert code == 0
    assert "over the stock rms_norm+mul kernel" in out
    code, _, err = command("explain", kernel, "--device", "rtx-4090")
    assert (code, op in err) == (2, True)
