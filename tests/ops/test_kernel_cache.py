"""Whatever happens to the cache's files, a kernel is right, and the cache is whole again afterwards."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from kernelbook.ops.cpu import native
from kernelbook.ops.cpu.native import compile_c, inlined


@inlined
def add(a, b, c):
    return a + b + c


@inlined
def multiply(a, b, c):
    return a * b * c


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELBOOK_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(native, "cache_folder", native.cache_folder.__wrapped__)  # it is chosen once otherwise
    return tmp_path / "cache"


def file_of(name):
    return native.cache_folder() / f"{name}.nbc"


def loads_from_cache():
    kernel = compile_c("add", add)
    assert kernel.ctypes(2, 3, 4) == 9
    return kernel.cache_hits == 1


def assert_heals():
    assert [loads_from_cache(), loads_from_cache()] == [False, True]


DAMAGE = {
    "cut": lambda data, at: data[:at],
    "zeroed": lambda data, at: data[:at] + bytes(4096) + data[at + 4096 :],
    "flipped": lambda data, at: data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :],
    "grown": lambda data, at: data + data[at:],
}


@settings(max_examples=12)
@given(kind=st.sampled_from(list(DAMAGE)), where=st.floats(0, 1, exclude_max=True))
@example(kind="cut", where=0)
@example(kind="zeroed", where=0.25)
def test_a_damaged_file_is_compiled_again(kind, where):
    loads_from_cache()
    path = file_of("add")
    data = path.read_bytes()
    path.write_bytes(DAMAGE[kind](data, int(where * len(data))))
    assert_heals()


def test_a_missing_file_or_another_kernels_is_compiled_again():
    assert_heals()
    file_of("add").unlink()
    assert_heals()
    assert compile_c("multiply", multiply).ctypes(2, 3, 4) == 24
    file_of("multiply").replace(file_of("add"))
    assert_heals()


def test_a_cache_that_cannot_be_written_is_no_error(cache):
    cache.touch()
    assert [loads_from_cache(), loads_from_cache()] == [False, False]
    cache.unlink()
    file_of("add").mkdir(parents=True)
    assert [loads_from_cache(), loads_from_cache()] == [False, False]
    assert not list(cache.rglob("*.part"))


def in_another_process(**environment):
    """Whether it loads from the cache. It imports no JAX, and so starts quickly."""
    program = (
        "from kernelbook.ops.cpu.native import compile_c, inlined;"
        "kernel = compile_c('add', inlined(lambda a, b, c: a + b + c));"
        "print(kernel.ctypes(2, 3, 4), kernel.cache_hits)"
    )
    result, hits = subprocess.check_output([sys.executable, "-c", program], env=os.environ | environment).split()
    assert int(result) == 9
    return int(hits) == 1


def test_processes_heal_it_together(cache):
    assert_heals()
    file_of("add").write_bytes(b"")
    with ThreadPoolExecutor(3) as pool:
        runs = [pool.submit(in_another_process) for _ in range(3)]
    assert False in [run.result() for run in runs]
    assert loads_from_cache()
    assert [path.name for path in cache.rglob("*.*")] == ["add.nbc"]


def test_another_cpus_code_is_not_used():
    assert_heals()
    assert not in_another_process(NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="")
    assert loads_from_cache()
