import json
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import kernelbook as kb
from kernelbook.bench import cases, contenders, ggml_builds, run, whole_model
from kernelbook.bench.cases import Case
from kernelbook.book.plots import bar_charts
from kernelbook.cli import benchmark
from kernelbook.device import host_peaks
from kernelbook.shapes import FlashAttn, MulMat, MulMatId

RATES = {"f32": 1e11, "int8": 4e11}


def test_a_filter_takes_whole_words(command):
    assert command("bench", "--list", "PREFILL q4_0 n=32", "tall-skinny n=64")[1].splitlines() == [
        "prefill q4_0 2048x2048 n=32",
        "prefill q4_0 2048x8192 n=32",
        "tall-skinny f32 32x2048 n=64",
    ]
    assert {case.row for case in cases.CASES} == set(cases.TARGETS)
    for arguments, cause in [
        (["prefil"], "no case has"),
        (["--ggml", "no-such-folder"], "is no folder"),
        (["--ggml", Path(__file__).parent], "holds no shared library"),
        (["model-decode"], "needs --ggml"),
        (["--rounds", 0], "at least 1"),
        (["--plot", "no/a.png"], "exists"),
    ]:
        code, _, err = command("bench", *arguments)
        assert code == 2
        assert cause in err


@pytest.fixture
def taken(monkeypatch):
    """The share of the cores that other processes seem to take. The tests' own neighbours do not count."""

    def pretend(share):
        monkeypatch.setattr(host_peaks.Clocks, "taken_since", lambda _: share)
        monkeypatch.setattr(host_peaks, "_MOST_SPREAD", np.inf)

    return pretend


def test_the_command(command, tmp_path, taken):
    taken(0)
    code, out, err = command(
        "bench", "decode-cache q4_0 512x2048 n=1", "--rounds", 1, "--json", "--plot", tmp_path / "a.png"
    )
    (result,) = json.loads(out)
    assert (code, result["case"]) == (0, "decode-cache q4_0 512x2048 n=1")
    assert result["ratio"] == pytest.approx(min(result["peers"].values()) / result["seconds"])
    assert ("ggml" in result["peers"]) == bool(ggml_builds.installed()) != bool(result["missing"])
    assert "[1/1]" in err
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_a_busy_machine_gets_no_ratio(command, tmp_path, taken):
    taken(0.5)
    code, out, err = command("bench", "tall-skinny n=512", "--rounds", 1, "--json", "--plot", tmp_path / "a.png")
    (result,) = json.loads(out)
    assert (code, result["seconds"] > 0) == (0, True)
    assert [result[key] for key in ("ratio", "ratio_low", "ratio_high", "roofline_share")] == [None] * 4
    assert "other processes took 50%" in result["disturbance"]
    assert "no ratio, since this machine was busy" in err
    assert (tmp_path / "a.png").exists()


def test_a_disturbed_case_leaves_only_its_own_row_without_a_mean(capsys):
    def result(row, disturbance):
        times = pd.DataFrame({"seconds": [1, 7, 0.5]}, ["kernelbook", "mine", "reading"])
        times = times.assign(low=times.seconds, high=times.seconds, disturbance=disturbance)
        return run._result(Case(row, MulMat(64, 64, 1)), times, 1, 0.1)

    results = [result("prefill", ""), result("prefill", "a cause"), result("experts", "")]
    machine = {"threads": 1, "builds": {"mine": "any"}, "peaks": RATES, "disturbance": None}
    benchmark._print_tables(results, machine, 1)
    rows = {line.split()[0]: line for line in capsys.readouterr().out.splitlines() if line}
    assert [rows[row].count("7.00x") for row in ("prefill", "experts", "not")] == [0, 3, 0]
    labels = bar_charts.benchmark(results, run.summary(results)).figure.axes[0].get_yticklabels()
    assert ["7.00x" in label.get_text() for label in labels] == [False, True, False]
    benchmark._print_tables(results[1:2], machine, 1)
    out = capsys.readouterr().out
    assert "busy: a cause" in out
    assert not re.search(r"\dx\b", out)


@pytest.mark.parametrize("share", [0, 0.5])
def test_a_whole_model_is_judged_too(monkeypatch, taken, share):
    taken(share)
    monkeypatch.setattr(whole_model, "timers", lambda *_: (lambda: 1.0, {"llama.cpp": lambda: 3.0}))
    monkeypatch.setattr(run, "reader", lambda *_: contenders.Contender(lambda: None, 1))
    machine = {"peaks": RATES, "disturbance": None}
    (result,) = run.run(cases.matching(("model-decode",)), 1, machine, [], print)
    assert result["ratio"] == (None if share else 3)


WITH_ANOTHER_GPU = """
import jax
from kernelbook import cli
jax.config.update("jax_platforms", "")
jax.devices()
jax.default_backend = lambda: "cpu" if jax.config.jax_platforms == "cpu" else "gpu"
cli.main()
"""


def test_beside_a_gpu_that_the_kernels_cannot_use_it_times_the_cpu():
    """In a process of its own, because it resets JAX."""
    arguments = ["bench", "tall-skinny n=512", "--rounds", "1", "--json"]
    done = subprocess.run([sys.executable, "-c", WITH_ANOTHER_GPU, *arguments], capture_output=True, text=True)
    assert "warning: timing the CPU kernels" in done.stderr
    assert "needs an NVIDIA GPU" in done.stderr
    assert [result["case"] for result in json.loads(done.stdout)] == ["tall-skinny f32 32x2048 n=512"]


def test_a_missing_peer_is_said_to_be_missing(command, monkeypatch):
    monkeypatch.setattr(ggml_builds, "installed", lambda: None)
    _, out, err = command("bench", "tall-skinny n=512", "--rounds", 1)
    assert "ggml is missing" in err
    assert "ggml: missing" in out
    assert "missing" in next(line for line in out.splitlines() if "n=512" in line)


@pytest.mark.parametrize(
    "case",
    [
        Case("decode-dram", MulMat(64, 256, 2, "mxfp4")),
        Case("experts", MulMatId(32, 64, 1, 8, 2, False, "q4_0")),
        Case("attention", FlashAttn(8, 2, 40, 40, 64, 64)),
        Case("k-prefill", MulMat(64, 256, 9, "q4_k")),
        Case("quantised-attention", FlashAttn(8, 2, 1, 40, 64, 64, key_type="q8_0", value_type="q8_0")),
    ],
)
def test_every_contender_computes_the_same_op(case, monkeypatch):
    monkeypatch.setattr(contenders, "dram_bytes", lambda _: 1 << 15)
    monkeypatch.setattr(contenders, "_LONGEST_CHAIN", 2)
    errors = run.measure(case, 1, RATES, ggml_builds.with_the_users(()))["nmse"]
    assert {"kernelbook", "BLAS", "XLA"} <= set(errors)
    assert max(errors.values()) < 5e-4


def test_a_wrong_result_is_not_timed(monkeypatch):
    monkeypatch.setattr(kb, "mul_mat", lambda w, x, implementation: 1.03 * x @ w.stored.T)
    with pytest.raises(ArithmeticError, match="kernelbook is wrong"):
        run.measure(Case("tall-skinny", MulMat(32, 64, 64)), 1, RATES, [])


def test_rows_are_summed_up_by_geometric_means():
    results = [
        {"row": row, "ratio": ratio, "ratio_high": 1.5 * ratio, "roofline_share": 0.5, "from_dram": from_dram}
        for row, ratio, from_dram in [("prefill", 0.5, False), ("prefill", 8, False), ("experts", 0.8, True)]
    ]
    table = run.summary(results)
    expected = [[2, 0.5, 1, 1.2], [0.8, 0.8, 0, 1.3], [2, 0.5, 1, 1.5]]
    np.testing.assert_allclose(table[["ratio", "least", "behind", "target"]], expected)
    assert list(run.summary(results[2:]).index) == ["experts"]


def test_dram_bounds_decode_of_what_no_cache_holds():
    rows = Counter(case.row for case in cases.CASES if case.is_from_dram)
    assert rows == {"decode-dram": 18, "k-decode-dram": 5, "experts": 3, "attention": 4, "model-decode": 1}


def test_a_users_build_is_a_further_peer(command, taken):
    taken(0)
    folder = Path(pytest.importorskip("ggml").__file__).parent
    code, out, _ = command("bench", "decode-cache q4_0 512x2048 n=1", "--rounds", 1, "--ggml", folder)
    assert code == 0
    assert all(words in out for words in ("your-ggml: ", "against your-ggml", "against the others"))


def test_ratios_against_some_peers_take_the_fastest_of_those():
    peers = {"ggml": 8, "ggml repacked": 4, "ik_llama.cpp": 2}
    results = [{"row": "prefill", "seconds": 1, "peers": peers, "from_dram": False, "disturbance": None}]
    assert run.against(results, ["ggml"]).tolist() == pytest.approx([4, 4])
    assert run.against(results, ["ik_llama.cpp"])[cases.OVERALL] == pytest.approx(2)
