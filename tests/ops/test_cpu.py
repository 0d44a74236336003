"""What only the tuned path can get wrong."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import kernelbook as kb
from kernelbook.ops import reference
from kernelbook.ops.cpu import bridge, ffi, untuned
from kernelbook.ops.cpu.matmul import Tuning, tuned

GUARDED = """
import ctypes, mmap, jax, numpy as np, kernelbook as kb

def before_a_guard_page(shape, dtype):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    pages = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, pages + mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + pages), mmap.PAGESIZE, 0) == 0
    array = memory[pages - size : pages].view(dtype).reshape(shape)
    array[:] = 1
    adopted = jax.device_put(array)
    assert adopted.unsafe_buffer_pointer() == array.ctypes.data
    return adopted

for dtype in (np.float32, np.float16):
    for rows, k, tokens in [(32, 13, 16), (9, 32, 1), (32, 1027, 16), (1027, 96, 2)]:
        w, x = before_a_guard_page((rows, k), dtype), before_a_guard_page((tokens, k), np.float32)
        assert (kb.mul_mat(w, x, implementation="cpu") == k).all()
"""


def python(*arguments, **environment):
    done = subprocess.run([sys.executable, *arguments], env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.skipif(os.name != "posix", reason="needs mprotect")
def test_nothing_is_read_past_the_end():
    python("-c", GUARDED)


def test_generic_vectors_pass_the_same_suite():
    generic = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
    assert python("-c", "from kernelbook.ops.cpu.vector import LANES; print(LANES)", **generic).strip() == "4"
    suite = Path(__file__).with_name("test_mul_mat.py")
    assert " passed" in python("-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", "cpu", str(suite), **generic)


def test_a_second_process_loads_the_cache_and_an_unwritable_cache_is_no_error(tmp_path):
    program = (
        "import kernelbook as kb; from kernelbook.ops.cpu import bridge;"
        "print(kb.mul_mat([[2.0]], [[3.0]]).item(), bridge._compiled['mul_mat float32'].cache_hits)"
    )
    assert [python("-c", program, KERNELBOOK_CACHE=str(tmp_path)) for _ in range(2)] == ["6.0 0\n", "6.0 1\n"]
    (tmp_path / "file").touch()
    assert python("-c", program, KERNELBOOK_CACHE=str(tmp_path / "file")) == "6.0 0\n"


def test_tuning_leaves_the_bits_alone():
    random = np.random.default_rng(0)
    w, x = random.standard_normal((1, 300, 203), np.float32), random.standard_normal((1, 5, 203), np.float32)
    for tuning in [Tuning(prefetch_bytes=0), Tuning(tokens_at_once=1), Tuning(threads=False)]:
        np.testing.assert_array_equal(tuned(w, x, tuning), tuned(w, x, Tuning()))
    assert reference.relative_error(untuned.gemv(w[0], x[0, :1]), reference.mul_mat(w[0], x[0, :1])) < 1e-5


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs Linux")
def test_helpers_get_their_affinity_back():
    w = kb.quantize(np.ones((2048, 512)), "f32")
    for _ in range(200):
        kb.mul_mat(w, np.ones((1, 512))).block_until_ready()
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
        untuned.gemv(np.ones((2, 2), np.float32), np.ones((1, 2), np.float32)).block_until_ready()
