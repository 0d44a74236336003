import json
import math
import statistics
import tomllib
from pathlib import Path

import pytest

import kernelbook as kb
from kernelbook import files
from kernelbook.book import sample
from kernelbook.catalogue import load_device
from kernelbook.models.mixes import MIXES
from kernelbook.ops.cpu import native

SMALL = Path(__file__).parent / "configs" / "llama-135m.json"
MINE = '[figures]\ndram_bandwidth = "100 GB/s"\npeak_rate = "2 TFLOP/s"\ndram_size = "16 GiB"\n'


@pytest.fixture
def mine(tmp_path):
    (tmp_path / "mine.toml").write_text(MINE)
    return tmp_path / "mine.toml"


@pytest.mark.parametrize("device", files.bundled("data/devices", ".toml"))
def test_every_device_estimates_every_type(device):
    each_type = {mix.usual: name for name, mix in MIXES.items()}.values()
    hybrids = [("qwen3.5-2b", "bf16"), ("glm-4.7-flash", None), ("nemotron-3-nano-30b", None), ("lfm2-1.2b", None)]
    for model, quant in [(SMALL, each_type), ("gpt-oss-20b", None), *hybrids]:
        for rate in kb.estimate(model, device, quant, 32, 4):
            assert 0 < rate.low < rate.tokens_per_s < rate.high <= rate.roofline_tokens_per_s
            assert sum(op["share"] for op in rate.ops) == pytest.approx(1)
            assert all(op["op"] for op in rate.ops)


def test_what_nothing_validates_says_so():
    for device, quant, validated in [
        ("gfx1151", "Q8_0", True),
        ("s26+", "Q4_0", True),
        ("s26+", "Q6_K", False),
        ("npu2", "BF16", False),
        ("8gen2", "Q4_0", False),
    ]:
        estimate = kb.estimate("llama-3.2-1b", device, quant, build=10_500)
        assert [rate.validated for rate in estimate] == [validated] * 2
        assert ("No measurement validates" in str(estimate)) != validated


def test_a_device_of_four_lines_by_hand(mine):
    (rate,) = kb.estimate("llama-3.2-1b", mine, "F16", 0, 1)
    weights = 2 * (16 * (2 * 2048 * 2048 + 2 * 512 * 2048 + 3 * 8192 * 2048) + 128256 * 2048)
    assert rate.roofline_tokens_per_s == pytest.approx(100e9 / weights, rel=2e-3)
    assert 1 / rate.tokens_per_s == pytest.approx(weights / 75e9 + 3e-6 * sum(op["calls"] for op in rate.ops), rel=5e-3)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("dram_bandwidth", "dram_bandwith", "Did you mean 'dram_bandwidth'"),
        ("GB/s", "Gb/s", "unknown unit 'Gb/s'"),
        ("100 GB/s", "100 GiB", "dram_bandwidth must be in"),
        ('"100 GB/s"', "100", "a number with a decimal point and a unit"),
        ("100 GB/s", "89,6 GB/s", "a number with a decimal point and a unit"),
        ("[figures]\n", "", r"belongs below a line that says \[figures\]"),
        ("TFLOP/s", "FLOP/cycle", "needs a clock"),
    ],
)
def test_its_faults_are_named(mine, old, new, cause):
    mine.write_bytes(MINE.replace(old, new).replace("\n", "\r\n").encode("utf-16"))
    with pytest.raises(kb.InputError, match=cause):
        load_device(mine)


def test_host_is_measured_once(tmp_path, monkeypatch):
    native.cache_folder()  # it is chosen once, so the compiled kernels stay where the other tests share them
    monkeypatch.setenv("KERNELBOOK_CACHE", str(tmp_path))
    with pytest.warns(UserWarning, match="measuring this machine"):
        assert load_device("HOST").figures["dram_bandwidth"].status == "measured"
    monkeypatch.setattr("kernelbook.device.host._measure", None)
    assert kb.estimate(SMALL, "host")[1].tokens_per_s > 0


def test_lists_depths_and_caches():
    rates = kb.estimate("llama-3.2-1b", "gfx1151", "Q4_0", "0,64", [0, 8], (0, 8184))
    assert [rate.test for rate in rates] == ["pp64", "tg8", "pp64 @ d8184", "tg8 @ d8184"]
    assert rates[3].memory["cache"] == 16 * 8192 * 8 * 128 * 2
    (smaller,) = kb.estimate("llama-3.2-1b", "gfx1151", "Q4_0", 0, 8, 8184, kv_type="q8_0", build=8000)
    assert smaller.memory["cache"] == rates[3].memory["cache"] * 17 // 32
    assert rates[3].tokens_per_s < smaller.tokens_per_s < rates[1].tokens_per_s
    (rotated,) = kb.estimate("llama-3.2-1b", "gfx1151", "Q4_0", 0, 8, 8184, kv_type="q8_0")
    assert [op["calls"] for op in rotated.ops if op["op"] == "cache rotation"] == [8 * 16 * 4]
    assert "does not fit" in str(kb.estimate("gpt-oss-20b", "s24u", "Q8_0", 8, 0))


def test_a_long_prompt_costed_at_few_depths_is_the_sum_of_its_parts(mine):
    (whole,) = kb.estimate(SMALL, mine, None, 512 * 100, 0)
    parts = kb.estimate(SMALL, mine, None, 2048, 0, range(0, 512 * 100, 2048))
    assert 512 * 100 / whole.tokens_per_s == pytest.approx(sum(2048 / rate.tokens_per_s for rate in parts), rel=1e-3)


def test_what_ifs(mine, tmp_path):
    stock = kb.estimate("llama-3.2-1b", "gfx1151", "Q8_0")
    doubled = stock.what_if(dram_bandwidth="2x")
    assert 1.5 < doubled[1].speedup.value < 2
    assert doubled[0].speedup.value < 1.2
    (tmp_path / "wide.toml").write_text('base = "gfx1151"\n[figures]\ndram_bandwidth = "0.512 TB/s"\n')
    expected = pytest.approx([rate.tokens_per_s for rate in doubled])
    assert [rate.tokens_per_s for rate in kb.estimate("llama-3.2-1b", tmp_path / "wide.toml", "Q8_0")] == expected
    assert stock.sweep("dram_bandwidth", range(1, 1001)).loc[512].tolist() == expected
    down, faster = next(op for op in stock[1].ops if op["op"] == "ffn_down"), stock.what_if(faster={"ffn_down": 2})[1]
    assert faster.speedup.value == pytest.approx(1 / (1 - down["share"] / 2))
    assert down["calls"] in [op["calls"] for op in faster.ops if op["op"] == "ffn_down"]


def test_what_ifs_that_change_the_plans():
    stock = kb.estimate("gemma-4-e2b", "s26+", None, 741, 0, ubatch=1024, build=9900)
    assert stock.what_if(vtcm_size=2)[0].speedup.value < 0.95
    assert stock.sweep("vtcm_size", [8]).iloc[0, 0] == pytest.approx(stock[0].tokens_per_s)
    assert stock.what_if(prep_threads=8)[0].speedup.value > 1.02
    with pytest.raises(kb.InputError, match=r"fails the check on .*: race"):
        stock.what_if(wait_dma=False)


def test_a_what_if_says_when_it_does_nothing():
    stock = kb.estimate("llama-3.2-1b", "s26+", "Q4_0", 512, 0)
    assert "No modelled time depends" in str(stock.what_if(dram_size="2x"))
    assert "refuse the change" in str(stock.what_if(kernel="hvx-flat"))
    assert "refuse the change" not in str(stock.what_if(prep_threads=8))


def test_a_clock_moves_the_rates_that_are_a_share_of_a_clocked_peak():
    stock = kb.estimate("llama-3.2-1b", "gfx1151", "Q8_0", 512, 0)
    (faster,) = stock.what_if(clock="2x")
    assert faster.speedup.value == pytest.approx(stock.what_if(peak_rate="2x", matrix_rate="2x")[0].speedup.value)
    assert faster.speedup.value > 1.3
    assert stock.sweep("clock", [2 * stock.figures["clock"].value]).iloc[0, 0] == pytest.approx(faster.tokens_per_s)


def test_an_interval_on_hexagon_is_as_wide_as_the_error_on_unseen_models():
    errors = load_device("s26+").fit.errors
    (rate,) = kb.estimate("llama-3.2-1b", "s26+", "Q4_0", 512, 0, build=9900)
    assert errors["unseen prefill"] > errors["prefill"]
    assert math.log(rate.high / rate.low) / 2 / 1.2816 == pytest.approx(errors["unseen prefill"], rel=0.15)


def test_the_command(command):
    code, out, _ = command("estimate", SMALL, "--device", "S26+", "--quant", "q4_0", "-p", "8,16", "-n", "0", "--json")
    fields = {"kind", "n_prompt", "n_gen", "depth", "tokens_per_s", "low", "high", "roofline_tokens_per_s"}
    assert (code, [fields <= row.keys() for row in json.loads(out)]) == (0, [True, True])
    for options, cause in [
        (["-p", "1,x"], "n_prompt must be a whole number"),
        (["-p", "0", "-n", "0"], "no test"),
        (["-d", "99999999"], "at most 1,048,576"),
        (["--quant", "Q4_K_L"], "unknown quant"),
        (["--kv-type", "q3"], "unknown cache type"),
        (["--set", "bandwidth=2x"], "Did you mean"),
        (["--set", "dram_bandwidth=-2x"], "dram_bandwidth"),
        (["--faster", "fnn_down=2"], "Did you mean 'ffn_down'"),
        (["--faster", "attention=0"], "positive factor"),
        (["--design", "et"], "cannot take the design"),
    ]:
        code, out, err = command("estimate", SMALL, "--device", "s26+", *options)
        assert (code, out, cause in err) == (2, "", True)


def bench_log(device, *tests):
    rates = [rate for test in tests for rate in kb.estimate("llama-3.2-1b", device, "Q4_0", *test)]
    return "| model | test | t/s |\n" + "".join(f"| llama 1B Q4_0 | {r.test} | {r.tokens_per_s:.2f} |\n" for r in rates)


def test_calibration_finds_a_hidden_device_and_says_what_it_cannot(mine):
    truth = {"fallback_bandwidth": 41, "fallback_rate": 0.2, "attention_rate": 0.11, "attention_bandwidth": 12}
    hidden = load_device(mine).with_values(truth)
    result = kb.calibrate(bench_log(hidden, ([32, 512], 32, [0, 4096])), "llama-3.2-1b", mine)
    found = {figure["name"]: figure for figure in result.figures}
    assert {name: found[name]["value"] for name in truth} == pytest.approx(truth, rel=0.08)
    assert not truth.keys() & set(result.undetermined)
    assert "small_op_bandwidth" in result.undetermined
    unseen = [
        [r.tokens_per_s for r in kb.estimate("llama-3.2-1b", d, "Q4_0", [100, 2000], 64, [900, 16000])]
        for d in (result.device, hidden)
    ]
    assert unseen[0] == pytest.approx(unseen[1], rel=0.03)


def test_calibration_keeps_to_physical_ranges(mine):
    with pytest.raises(kb.InputError, match=r"5,000\.0 t/s, and the roofline of mine is 130"):
        kb.calibrate("| test | t/s |\n| tg32 | 5000.00 |\n", "llama-3.2-1b", mine, "Q4_0")
    result = kb.calibrate("| test | t/s |\n| tg32 | 160.00 |\n", "llama-3.2-1b", mine, "Q4_0")
    assert result.device.figures["fallback_bandwidth"].value <= 100
    assert "physical limit" in str(result)


@pytest.mark.parametrize("device", ["s25+", "gfx1151"])
def test_calibrate_writes_a_new_device_and_overwrites_nothing(command, tmp_path, device):
    slower = load_device(device).with_values({"dram_bandwidth": "0.92x"})
    (tmp_path / "log.md").write_text(bench_log(slower, ([64, 512], 16, [0, 2048])))
    arguments = (
        "calibrate",
        tmp_path / "log.md",
        "--model",
        "llama-3.2-1b",
        "--device",
        device,
        "--out",
        tmp_path / "new.toml",
    )
    code, out, _ = command(*arguments, "--json")
    assert (code, json.loads(out)["mean_error"] < 0.04) == (0, True)
    rates = [kb.estimate("llama-3.2-1b", d, "Q4_0", 0, 8, 700)[0] for d in (tmp_path / "new.toml", slower)]
    assert (rates[0].tokens_per_s, rates[0].validated) == (pytest.approx(rates[1].tokens_per_s, rel=0.02), True)
    assert tomllib.loads((tmp_path / "new.toml").read_text())["format"] == 1
    (tmp_path / "new.toml").write_text("mine")
    assert (command(*arguments)[0], (tmp_path / "new.toml").read_text()) == (2, "mine")
    assert command(*arguments, "--force")[0] == 0


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_calibration_takes_ops_and_one_run_at_a_time(mine):
    cases = Path(__file__).parents[1] / "logs" / "cases"
    assert len(kb.calibrate(cases / "07-hexagon-profile.log", None, "s26+").rows) == 4
    assert len(kb.calibrate(cases / "05-ops-perf-ansi.txt", None, "gfx1151").rows) == 6
    with pytest.raises(kb.InputError, match="--where 'side=master'"):
        kb.calibrate(cases / "06-cli-timings-decimal-comma.txt", "llama-3.2-1b", mine)
    rows = kb.calibrate(
        cases / "06-cli-timings-decimal-comma.txt", "llama-3.2-1b", mine, "Q4_0", where={"side": "this pr"}
    ).rows
    assert [row["measured"] for row in rows] == pytest.approx([1257.03, 28.66])
    for other in ("llama-3.2-1b", "qwen3-4b"):
        with pytest.raises(kb.InputError, match=r"has 3\.21 B parameters"):
            kb.calibrate(cases / "04-json-banner-crashed.json", other, mine)


def test_calibration_follows_a_build_that_is_half_as_fast():
    slow = load_device("gfx1151").with_values({"dram_bandwidth": "0.5x", "clock": "0.5x"})
    result = kb.calibrate(bench_log(slow, ([64, 512], 16, [0, 2048, 8192])), "llama-3.2-1b", "gfx1151")
    assert result.mean_error < 0.05
    assert "slower than the device's ranges allow" in str(result)


def test_calibration_keeps_what_its_log_does_not_speak_of():
    old, text = load_device("gfx1151"), bench_log("gfx1151", (0, 16))
    new = kb.calibrate(text, "llama-3.2-1b", old).device
    assert new.fit.errors["unseen prefill"] == old.fit.errors["unseen prefill"]
    assert ("unseen decode" not in new.fit.errors, new.fit.errors["decode"]) == (True, 0.1)
    assert set(new.fit.covers) == {*old.fit.covers, "decode q4_0"}
    assert set(new.fit.figures) >= set(old.fit.figures)
    again = kb.calibrate(text, "llama-3.2-1b", new)
    assert ("calibrated already" in str(again), again.device.title) == (True, new.title)


def test_calibration_follows_flash_attention_and_refuses_an_unknown_mix(mine):
    text = "| model | fa | test | t/s |\n| llama 1B Q4_0 | 0 | pp4096 | 500 |\n| llama 1B Q4_0 | 1 | pp4096 | 500 |\n"
    for fa in (0, 1):
        device = kb.calibrate(text, "llama-3.2-1b", mine, where={"fa": fa}).device
        same, other = (kb.estimate("llama-3.2-1b", device, "Q4_0", 4096, 0, flash_attn=one)[0] for one in (fa, not fa))
        assert abs(same.tokens_per_s - 500) < min(abs(other.tokens_per_s - 500), 25)
    with pytest.raises(kb.InputError, match="IQ4_KS, a mix that is not listed"):
        kb.calibrate(text.replace("Q4_0", "IQ4_KS - 4.25 bpw"), "llama-3.2-1b", mine, where={"fa": 1})


def test_five_real_tests_give_intervals_that_are_narrow_even_and_mostly_right():
    log, model, xeon = kb.read(sample("smollm2.md")), sample("smollm2.json"), sample("xeon.toml")
    five = {"pp32", "pp512", "tg32", "pp128 @ d1024", "tg32 @ d1024"}
    device, errors, inside = kb.calibrate(log.where(lambda row: str(row.test) in five), model, xeon).device, [], []
    for test in {row.test for row in log if str(row.test) not in five}:
        (rate,) = kb.estimate(model, device, "Q8_0", test.n_prompt, test.n_gen, test.depth)
        measured = statistics.mean(row.tokens_per_s for row in log if row.test == test)
        assert 0.8 < rate.low / rate.tokens_per_s < 0.95
        assert 1.05 < rate.high / rate.tokens_per_s < 1.25
        errors.append(abs(rate.tokens_per_s / measured - 1))
        inside.append(rate.low <= measured <= rate.high)
    assert (len(errors), statistics.mean(errors) < 0.08, sum(inside) >= 7) == (10, True, True)
