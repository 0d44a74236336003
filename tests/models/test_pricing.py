"""The rules of the one road from ops to seconds, and of the build that it runs in."""

import numpy as np
import pytest

import kernelbook as kb
from kernelbook.catalogue import load_device
from kernelbook.device import builds
from kernelbook.device.backends import in_build
from kernelbook.models.pricing import price, workload
from kernelbook.shapes import HostWork, MulMat

PRODUCT = MulMat(2048, 2048, 64, "q4_0")


def test_an_op_goes_without_only_the_overrides_that_it_refuses():
    overrides = ("kernel", "hmx-pipe"), ("chunk_tokens", 32)
    (one,) = price({PRODUCT: 1}, load_device("s26+"), overrides=overrides)
    assert one.plan == kb.plan(PRODUCT, "s26+", chunk_tokens=32)
    assert "hmx-pipe is not a kernel for this op" in one.refusal


def test_an_op_pays_for_its_launch_alone_and_not_in_a_captured_pass():
    device = load_device("rtx-4090")
    (alone,) = price({PRODUCT: 1}, device)
    in_a_pass, _ = price({PRODUCT: 1, HostWork(1, 0): 1}, device)
    saved = workload([alone]).seconds(device) - workload([in_a_pass]).seconds(device)
    assert saved == pytest.approx(device.cost("launch"))


def test_a_stated_build_comes_before_the_devices_own_and_that_before_the_newest():
    device = load_device("rtx-4090")
    calibrated = device.model_copy(update={"build": 7000})
    settled = [in_build(device), in_build(calibrated), in_build(calibrated, np.int64(8000))]
    assert [one.build for one in settled] == [builds.NEWEST, 7000, 8000]
    assert ["any-build decode" in one.fit.errors for one in settled] == [True, False, False]


def test_a_change_is_taken_to_come_between_the_builds_that_were_seen():
    assert all(change.last_without < change.since <= change.first_with for change in builds.CHANGES)
