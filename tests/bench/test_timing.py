import subprocess
import sys

import pytest

from kernelbook.bench.timing import judged
from kernelbook.device import host_peaks

STEADY, UNEVEN = {"ours": [1, 1.1, 1], "peer": [2, 2, 2.2]}, {"ours": [1, 1, 1], "peer": [2, 9, 9]}


@pytest.mark.parametrize(
    ("taken", "attempts", "cause"),
    [
        (0.1, [STEADY], ""),
        (0.1, [UNEVEN, STEADY], ""),
        (0.1, [STEADY | {"sits out": [9, 90]}], ""),
        (0.1, [UNEVEN] * 3, "its best round was 4.5 times as fast as its median one"),
        (0.2, [STEADY], "other processes took 20% of its cores' time"),
    ],
)
def test_what_disturbed_a_timing_is_named(monkeypatch, taken, attempts, cause):
    monkeypatch.setattr(host_peaks.Clocks, "taken_since", lambda _: taken)
    left = iter(attempts)
    ours = judged(lambda: next(left)).loc["ours"]
    assert (ours["seconds"], ours["disturbance"], next(left, None)) == (1, cause, None)


@pytest.mark.skipif(sys.platform == "win32", reason="it does not report a child's time")
def test_a_peer_in_a_child_process_is_no_disturbance():
    before = host_peaks.clocks()
    subprocess.run([sys.executable, "-c", "import time\nwhile time.process_time() < 0.2: pass"], check=True)
    assert host_peaks.clocks().own - before.own > 0.15
