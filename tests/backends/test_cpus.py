from pathlib import Path
from statistics import mean

import pandas as pd
import pytest

import kernelbook as kb
from kernelbook.catalogue import load_device
from kernelbook.device.datasheets import CPUS, datasheets
from kernelbook.shapes import MulMat, MulMatId

HERE = Path(__file__).parent
DATASHEET = """
[figures]
workers = "24 count"
dram_bandwidth = "204.8 GB/s"
dram_size = "256 GiB"

[chip]
architecture = "avx2"
clock_mhz = 3900
"""
LOG = "| backend | threads | test | t/s |\n| CPU | {0} | pp512 | 40 |\n| CPU | {0} | tg128 | 14 |\n"


def rates(device="epyc-7443p", **options):
    return [rate.tokens_per_s for rate in kb.estimate("llama-2-7b", device, "Q4_K_M", **options)]


def written(tmp_path, text):
    path = tmp_path / "cpu.toml"
    path.write_text(text)
    return path


def test_every_cpu_is_a_device_on_the_cpu_backend():
    assert len(datasheets(CPUS)) == 24
    assert {load_device(name).backend for name in datasheets(CPUS)} == {"cpu"}


def test_a_users_cpu_needs_only_its_datasheet(tmp_path):
    path = written(tmp_path, DATASHEET)
    assert load_device(path).figures["peak_rate"].base == pytest.approx(24 * 3.9e9 * 32)
    estimate = kb.estimate("llama-2-7b", path, "Q4_K_M", build=4753)
    for rate, published in zip(estimate, (95.1, 29.13), strict=True):  # of the EPYC 7443P
        assert rate.low < published < rate.high
    assert "other chips of its architecture" in estimate.notes[0]


def test_a_printed_cpu_gives_the_bundled_ones_rates(tmp_path, command):
    assert rates(written(tmp_path, command("devices", "epyc-7443p")[1])) == pytest.approx(rates())


@pytest.mark.parametrize("line", ['workers = "24 count"', "clock_mhz = 3900"])
def test_a_datasheet_without_cores_or_clock_is_refused(tmp_path, line):
    with pytest.raises(kb.InputError, match="a CPU needs its cores"):
        load_device(written(tmp_path, DATASHEET.replace(line, "")))


@pytest.mark.parametrize(
    ("op", "device", "build", "kernel"),
    [
        (MulMat(4096, 4096, 1, "q4_k"), "epyc-7443p", 12000, "dot"),
        (MulMat(4096, 4096, 512, "q4_k"), "epyc-7443p", 4753, "dot"),
        (MulMat(4096, 4096, 4, "q4_k"), "epyc-7443p", 12000, "tile"),
        (MulMat(4096, 4096, 7, "q6_k"), "epyc-7443p", 12000, "dot"),
        (MulMat(4096, 4096, 8, "q6_k"), "epyc-7443p", 12000, "tile"),
        (MulMat(4096, 4096, 2, "q8_0"), "epyc-7443p", 12000, "llamafile"),
        (MulMat(4096, 4096, 4, "q8_0"), "graviton4", 12000, "tile"),
        (MulMat(4096, 4096, 16, "q4_k"), "xeon-8488c", 4753, "amx"),
        (MulMatId(768, 2048, 512, 128, 8, weight_type="q4_k"), "epyc-7443p", 12000, "dot"),
    ],
)
def test_the_backend_picks_its_kernel_by_type_tokens_and_instructions(op, device, build, kernel):
    assert kb.plan(op, load_device(device).model_copy(update={"build": build})).backend_kernel() == kernel


def test_threads_speed_up_prefill_until_the_cores_run_out_and_decode_until_the_memory_does():
    (one, two, twelve, every, doubled) = (rates(threads=threads) for threads in (1, 2, 12, 24, 48))
    assert every == rates()
    assert 1.7 < two[0] / one[0] <= 2
    assert 1.7 < every[0] / twelve[0] <= 2
    assert every[1] / twelve[1] < 1.4 < two[1] / one[1]
    assert doubled[0] < every[0]


def test_other_threads_are_said_not_to_be_validated(command):
    _, text, _ = command("estimate", "llama-2-7b", "--device", "epyc-7443p", "-t", 8)
    assert "on 8 thread(s)" in text
    assert "No published measurement validates 8 threads on 24 cores" in text


@pytest.mark.parametrize(
    ("device", "threads", "message"),
    [("rtx-4090", 8, "only on the cpu backend"), ("epyc-7443p", 49, "has 24 cores"), ("epyc-7443p", 0, "threads")],
)
def test_threads_that_cannot_be_used_are_refused(device, threads, message):
    with pytest.raises(kb.InputError, match=message):
        rates(device, threads=threads)


def test_a_calibration_keeps_the_threads_of_its_log(tmp_path):
    kb.calibrate(LOG.format(6), "llama-2-7b", "epyc-7443p", "Q4_K_M").save(tmp_path / "six.toml")
    assert rates(tmp_path / "six.toml") == pytest.approx([40, 14], rel=0.02)
    same, other = (kb.estimate("llama-2-7b", tmp_path / "six.toml", "Q4_K_M", threads=n)[0] for n in (6, 24))
    assert other.tokens_per_s > 100
    assert (same.validated, other.validated) == (True, False)
    assert other.high / other.low > 1.2 * same.high / same.low


def test_a_log_of_another_cpu_is_refused():
    log = "| cpu_info | backend | test | t/s |\n| AMD EPYC {} 24-Core Processor | CPU | tg128 | 29 |\n"
    kb.calibrate(log.format("7443P"), "llama-2-7b", "epyc-7443p", "Q4_K_M")
    with pytest.raises(kb.InputError, match="not of epyc-7443p"):
        kb.calibrate(log.format("9254"), "llama-2-7b", "epyc-7443p", "Q4_K_M")


def test_the_manual_gives_the_error_of_an_uncalibrated_host():
    errors = []
    for run in pd.read_csv(HERE / "zen5.csv").itertuples():
        test = run.n_prompt, run.n_gen, run.depth
        (rate,) = kb.estimate("llama-3.2-1b", HERE / "zen5.toml", run.quant, *test, threads=run.threads)
        errors.append(abs(rate.tokens_per_s / run.tokens_per_s - 1))
    assert f"{mean(errors):.0%} on {len(errors)} tests" in (kb.files.ROOT / "docs" / "accuracy.md").read_text()


def test_more_cores_in_a_what_if_are_those_of_a_file(tmp_path):
    doubled = kb.estimate("llama-2-7b", "epyc-7443p", "Q4_K_M").what_if(workers="2x")
    of_a_file = rates(written(tmp_path, 'base = "epyc-7443p"\n[figures]\nworkers = "48 count"'))
    assert [rate.tokens_per_s for rate in doubled] == pytest.approx(of_a_file, rel=0.001)
    assert doubled[0].speedup.value > 1.5


@pytest.mark.parametrize(("name", "value"), [("dram_bandwidth", 102.4), ("copy_bandwidth", 70)])
def test_a_slower_memory_slows_decode_alike_in_a_file_and_in_a_what_if(tmp_path, name, value):
    _, decode = kb.estimate("llama-2-7b", "epyc-7443p", "Q4_K_M").what_if(**{name: value})
    path = written(tmp_path, f'base = "epyc-7443p"\n[figures]\n{name} = "{value} GB/s"')
    assert rates(path)[1] == pytest.approx(decode.tokens_per_s, rel=0.001)
    assert decode.speedup.value < 0.7


@pytest.mark.parametrize(
    ("new", "message"), [('architecture = "AVX-512"', "unknown architecture 'AVX-512'.*avx512"), ("", "a CPU needs")]
)
def test_a_cpu_of_no_known_instruction_set_is_refused(tmp_path, new, message):
    with pytest.raises(kb.InputError, match=message):
        load_device(written(tmp_path, 'backend = "cpu"' * (not new) + DATASHEET.replace('architecture = "avx2"', new)))


def test_experts_on_a_cpu_are_not_called_validated():
    estimate = kb.estimate("qwen3-30b-a3b", "epyc-7443p", "Q4_K_M")
    assert not any(rate.validated for rate in estimate)
    assert "No published measurement validates experts on a CPU." in estimate.notes
