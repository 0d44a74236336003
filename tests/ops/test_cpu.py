"""What only the tuned path can get wrong."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest

import kernelbook as kb
from kernelbook.ops.cpu import bridge, ffi, peaks
from kernelbook.ops.cpu.native import cache_folder
from kernelbook.ops.cpu.vector import target

HERE = Path(__file__).parent


def python(*arguments, **environment):
    done = subprocess.run([sys.executable, *arguments], env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.skipif(os.name != "posix", reason="needs mprotect")
def test_nothing_is_read_or_written_out_of_bounds():
    assert python(str(HERE / "guarded.py")).strip() == "passed"


OTHER_CPUS = {
    "generic vectors": ("generic", ""),
    "AVX2": ("haswell", "+avx,+avx2,+fma,+f16c"),
    "AVX-512": ("skylake-avx512", "+avx,+avx2,+fma,+f16c,+avx512f,+avx512bw,+avx512vl,+avx512dq"),
}


@pytest.mark.slow
@pytest.mark.xdist_group("instruction sets")  # they share no kernels with the other tests of the ops
@pytest.mark.parametrize("name", OTHER_CPUS)
def test_other_instruction_sets_pass_the_same_suite(name):
    """The narrowest and the commonest take all of it. AVX-512 without VNNI differs only in its integer dots."""
    cpu, features = OTHER_CPUS[name]
    if (
        name == target.INSTRUCTION_SET
        or not {feature[1:] for feature in features.split(",") if feature} <= target.FEATURES
    ):
        pytest.skip("this CPU has just that set, or lacks it")
    settings = {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features}
    assert python("-c", f"import {target.__name__} as t; print(t.LANES)", **settings).strip() == {
        "generic": "4",
        "haswell": "8",
    }.get(cpu, "16")
    suites = [str(HERE / f"test_{op}.py") for op in ("mul_mat", "mul_mat_id", "flash_attn", "accuracy")]
    chosen = "cpu and (block_formats or any_bytes or saturate)" if name == "AVX-512" else "cpu"
    chosen = f"({chosen} or hostile and q8_0)"  # without VNNI, it rounds in its own way
    chosen += " and not (q5_ or q2_k or q3_k or iq4_)"  # their instructions are those of the other types
    assert " passed" in python("-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", chosen, *suites, **settings)
    if name != "AVX-512" and os.name == "posix":
        assert (
            python(str(HERE / "guarded.py"), "f32", "f16", "q4_0", "q4_1", "q8_0", "mxfp4", "q6_k", **settings).strip()
            == "passed"
        )


def test_the_architecture_is_numbas_and_not_the_systems():
    """An x86 Python on Windows for Arm is told that the machine is ARM64."""
    program = "import platform, kernelbook.ops.weights; platform.machine = lambda: {!r};"
    program += f"import {target.__name__} as t; print(t.ARM, t.INSTRUCTION_SET)"
    told = "AMD64" if target.ARM else "ARM64"
    assert python("-c", program.format(told)).strip() == f"{target.ARM} {target.INSTRUCTION_SET}"


def test_a_second_process_loads_the_cache_and_heals_a_zeroed_block(tmp_path):
    """`test_kernel_cache.py` has the other faults, on a kernel that is quicker to compile."""
    program = (
        "import kernelbook as kb; from kernelbook.ops.cpu import bridge;"
        "print(kb.mul_mat([[2.0]], [[3.0]]).item(), bridge._compiled['dots striped float32 1 4'].cache_hits,"
        "bridge._compiled['kernelbook'][0].cache_hits)"
    )
    python("-c", program)
    own = shutil.copytree(cache_folder(), tmp_path / cache_folder().name, ignore=shutil.ignore_patterns("*.part"))
    with open(own / "helper.nbc", "r+b") as file:
        file.seek(1024)
        file.write(bytes(4096))
    assert [python("-c", program, KERNELBOOK_CACHE=str(tmp_path)) for _ in range(2)] == ["6.0 1 0\n", "6.0 1 1\n"]


def test_the_ceilings_do_all_the_work_that_they_are_credited_with():
    data = np.arange(64 * 1001, dtype=np.float32) % 7
    assert peaks.read(data, data).sum() == peaks.read(data, data, streams=1).sum() == data.sum()
    assert np.unique(peaks.multiply(False)).tolist() == [target.LANES]  # x / 2 + 1 / 2 tends to 1 in every lane


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs Linux")
def test_helpers_get_their_affinity_back():
    w = kb.quantize(np.ones((2048, 512)), "f32")
    for _ in range(200):
        kb.mul_mat(w, np.ones((1, 512))).block_until_ready()
    time.sleep(0.1)
    assert all(os.sched_getaffinity(int(thread)) == os.sched_getaffinity(0) for thread in os.listdir("/proc/self/task"))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("XLA_FFI_API_MAJOR 0", "XLA_FFI_API_MAJOR 1", "not at version 0"),
        ("XLA_FFI_Args args;", "int64_t more; XLA_FFI_Args args;", "CallFrame has changed"),
        ("_XLA_FFI_API_STRUCT_FIELD(XLA_FFI_Stream_Get);", "", "Schedule has moved"),
    ],
)
def test_a_changed_interface_is_noticed(old, new, cause):
    assert ffi.mismatch(ffi.header()) is None
    assert cause in ffi.mismatch(ffi.header().replace(old, new))


def test_a_changed_interface_falls_back_with_one_warning(monkeypatch, request):
    monkeypatch.setattr(ffi, "header", lambda: "")
    bridge._mismatch.cache_clear()
    request.addfinalizer(bridge._mismatch.cache_clear)
    with pytest.warns(UserWarning, match="XLA runs instead") as warned:
        assert [kb.mul_mat(np.ones((1, k)), np.ones((1, k))).item() for k in (211, 223)] == [211, 223]
    assert len(warned) == 1
    with pytest.raises(kb.InputError, match="cannot run here"):
        kb.mul_mat(np.ones((1, 227)), np.ones((1, 227)), implementation="cpu")


def test_a_handler_that_cannot_run_raises_rather_than_leave_the_result_unwritten(monkeypatch):
    kb.mul_mat([[1.0]], [[1.0]], implementation="cpu")
    monkeypatch.setattr(bridge, "_register", lambda *_: 12345)
    with pytest.raises(Exception, match="could not start"):
        kb.mul_mat(np.ones((7, 13)), np.ones((1, 13)), implementation="cpu").block_until_ready()


def test_helpers_do_not_spin_for_long_after_a_call():
    kb.mul_mat(np.ones((2048, 512)), np.ones((1, 512))).block_until_ready()
    deadline = time.monotonic() + 30
    while any(bridge._lobby):
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("tokens", [1, 512])
@pytest.mark.parametrize("type", ["f32", "f16", "q4_0", "mxfp4", "q4_k", "q6_k", "iq4_xs"])
def test_auto_takes_the_tuned_kernels(type, tokens):
    w, x, cache = kb.quantize(np.ones((2, 32, 256)), type), np.ones((2, tokens, 256)), np.ones((1, 9, 256), np.float16)
    for function, operands in [
        (kb.mul_mat, (w, x)),
        (kb.mul_mat_id, (w, x.swapaxes(0, 1), np.ones((tokens, 2), int))),
        (kb.flash_attn_ext, (x, cache, cache)),
    ]:
        assert "custom_call @kernelbook" in jax.jit(function).lower(*operands).as_text()
