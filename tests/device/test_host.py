"""`host` on a simulated machine, whose clocks say whatever a test wants."""

import os
import subprocess
import sys
import warnings
from itertools import cycle
from types import SimpleNamespace

import psutil
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import kernelbook as kb
from kernelbook.catalogue import load_device
from kernelbook.device import host, host_peaks

TRUE_PEAKS = {host_peaks.BANDWIDTH: 20, host_peaks.FLOAT_RATE: 200, host_peaks.INTEGER_RATE: 800}


class Machine:
    """Two cores that this process may use, and a third that is always busy with something else."""

    def __init__(self):
        self.now = self.own = 0.0
        self.measurements = 0
        self.load(0)

    def load(self, taken, slowdowns=(1,)):
        """Other processes take a share of the cores, and the calls are slower again by each factor in turn."""
        self.taken, self.slowdowns = taken, cycle(slowdowns)

    def probes(self):
        self.measurements += 1
        return {peak: host_peaks._Probe(self.call, rate * 10**9) for peak, rate in TRUE_PEAKS.items()}

    def call(self):
        seconds = next(self.slowdowns) / (1 - self.taken)
        self.now += seconds
        self.own += 2 * seconds * (1 - self.taken)
        return SimpleNamespace(block_until_ready=lambda: None)


@pytest.fixture
def fresh(tmp_path_factory, monkeypatch):
    """Gives a new machine with an empty cache."""

    def start():
        machine = Machine()
        clocks = SimpleNamespace(perf_counter=lambda: machine.now, process_time=lambda: machine.own)
        monkeypatch.setenv("KERNELBOOK_CACHE", str(tmp_path_factory.mktemp("cache")))
        monkeypatch.setenv(host._SPARE_FOLDER, "")
        monkeypatch.setattr(host_peaks, "time", clocks)
        monkeypatch.setattr(host_peaks, "_probes", machine.probes)
        monkeypatch.setattr(host_peaks, "os", SimpleNamespace(sched_getaffinity=lambda _: {0, 1}))
        monkeypatch.setattr(psutil, "cpu_times", lambda percpu: [SimpleNamespace(user=machine.now)] * 3)
        return machine

    return start


def loaded():
    """The device, and what was said while it loaded."""
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        device = load_device("host")
    return device, " ".join(str(warning.message) for warning in said)


def as_a_later_process():
    del os.environ[host._SPARE_FOLDER]


def assert_true_peaks(device):
    for peak, rate in TRUE_PEAKS.items():
        assert (device.figures[peak.name].value, device.figures[peak.name].range) == (rate, None)


def test_a_quiet_machine_is_measured_once(fresh):
    machine = fresh()
    machine.load(0, slowdowns=(1, 1.1, 1.2, 1.05, 5))
    device, said = loaded()
    assert_true_peaks(device)
    assert "busy" not in said + device.title
    as_a_later_process()
    assert loaded() == (device, "")
    assert machine.measurements == 1


@given(taken=st.floats(0.2, 0.9), slowdown=st.floats(1, 10))
@example(taken=0.85, slowdown=1)
@example(taken=0, slowdown=2)
def test_a_busy_machine_is_named_widened_and_not_cached(fresh, taken, slowdown):
    machine = fresh()
    machine.load(taken, slowdowns=(1, slowdown, slowdown, slowdown))
    device, said = loaded()
    assert (f"other processes took {taken:.0%}" if taken else "2.0 times as fast as its median") in said
    assert "measured while busy" in device.title
    for peak, rate in TRUE_PEAKS.items():
        low, high = device.figures[peak.name].range
        assert low <= rate <= high
        assert high > 1.99 * device.figures[peak.name].value
    assert not host.host_file().exists()

    machine.load(0)
    assert loaded() == (device, "")  # one process has one host
    as_a_later_process()
    assert_true_peaks(loaded()[0])
    assert host.host_file().exists()


def test_a_passing_disturbance_is_waited_out(fresh):
    first_attempt = [1] * 3 + [4] * 3 * (host_peaks.ROUNDS - 1)
    fresh().load(0, slowdowns=first_attempt + [1] * 100)
    assert_true_peaks(loaded()[0])


def test_a_reports_kernel_gets_its_parents_disturbed_measurement(fresh):
    fresh().load(0.85)
    loaded()
    program = "from kernelbook.catalogue import load_device;"
    program += "print(load_device('host').figures['dram_bandwidth'].value)"
    assert subprocess.check_output([sys.executable, "-W", "error", "-c", program], text=True) == "3.0\n"


def test_the_command_warns_on_stderr(fresh, command):
    fresh().load(0.5)
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        code, out, err = command("devices", "host")
    assert code == 0
    assert "warning: this machine was busy" in err
    assert "range = [10, 30]" in out


def test_an_estimate_on_a_busy_machine_covers_the_quiet_one(fresh):
    def rates(taken):
        fresh().load(taken)
        return kb.estimate("llama-3.2-1b", loaded()[0], "Q4_0", 32, 1)

    for busy, quiet in zip(rates(0.85), rates(0), strict=True):
        assert busy.low < quiet.tokens_per_s < busy.high


@given(where=st.floats(0, 1, exclude_max=True), put=st.sampled_from([None, b"\0" * 64, b"\xff", b"7"]))
@example(where=0, put=None)
def test_a_damaged_file_is_measured_again(fresh, where, put):
    machine = fresh()
    loaded()
    whole = host.host_file().read_bytes()
    at = int(where * len(whole))
    host.host_file().write_bytes(whole[:at] if put is None else whole[:at] + put + whole[at:])
    device, said = loaded()
    assert_true_peaks(device)
    assert "damaged" in said
    assert (machine.measurements, host.host_file().read_bytes()) == (2, whole)


def test_a_cache_that_cannot_be_written_is_no_error(fresh, tmp_path, monkeypatch):
    machine = fresh()
    (tmp_path / "file").touch()
    monkeypatch.setenv("KERNELBOOK_CACHE", str(tmp_path / "file"))
    assert_true_peaks(loaded()[0])
    assert_true_peaks(loaded()[0])
    assert machine.measurements == 1
