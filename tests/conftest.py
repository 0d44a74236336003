import gc
import os
from contextlib import suppress
from pathlib import Path

import gguf
import jax
import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from jax._src import compiler

from kernelbook import cli
from kernelbook.catalogue import load_device
from kernelbook.device.device_files import device_file

os.environ["HF_HUB_OFFLINE"] = "1"  # only tests/models/test_hub.py asks a hub, which is its own

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Most of the tests' time would go on optimising XLA programs that run once. A JAX that lacks an option does without.
QUICK_COMPILING = {
    "xla_backend_optimization_level": 0,
    "xla_cpu_parallel_codegen_split_count": 1,
    "xla_cpu_use_fusion_emitters": False,
}

# The workers take these groups first and the short ones last, so that they end together.
LONGEST_GROUPS = ["fits", "ops", "design", "chips", "warm kernel", "instruction sets", "models", "test_reports.py"]


@pytest.hookimpl(tryfirst=True)  # xdist reads the groups in the same hook
def pytest_collection_modifyitems(config, items):
    """Neighbours use the same kernels and programs. So when all the tests run, one process takes a whole folder."""
    if config.args_source != config.ArgsSource.TESTPATHS or not hasattr(config, "workerinput"):
        return
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(item.path.relative_to(Path(__file__).parent).parts[0]))

    def turn(item):
        (group,) = item.get_closest_marker("xdist_group").args
        return [*LONGEST_GROUPS, group].index(group), group, not item.get_closest_marker("slow")

    items.sort(key=turn)


def pytest_collection_finish():
    """With its usual threshold, the collector of cycles takes up to a fifth of the tests' time."""
    gc.set_threshold(100_000)


@pytest.fixture(scope="session")
def quick_options():
    known = {}
    for name, value in QUICK_COMPILING.items():
        with suppress(jax.errors.JaxRuntimeError):
            jax.jit(lambda: 0, compiler_options={name: value})()
            known[name] = value
    return known


@pytest.fixture
def usual_compiler():
    """A test that takes this has its programs compiled as a user's are."""


@pytest.fixture(autouse=True)
def quick_compiler(request, monkeypatch, quick_options):
    if "usual_compiler" in request.fixturenames:
        return
    usual = compiler.get_compile_options

    def quick(*arguments, env_options_overrides=None, **options):
        return usual(*arguments, env_options_overrides=quick_options | (env_options_overrides or {}), **options)

    monkeypatch.setattr(compiler, "get_compile_options", quick)
    flags = [f"--{name}={str(value).lower()}" for name, value in quick_options.items()]
    monkeypatch.setenv("XLA_FLAGS", " ".join(flags), prepend=" ")  # for the processes that a test starts


@pytest.fixture(scope="session")
def et():
    return load_device("et-soc-1")


@pytest.fixture(scope="session")
def phone():
    """Eight HVX threads and 8 MiB of VTCM."""
    return load_device("s26+")


@pytest.fixture
def edited_device(tmp_path):
    """The path of the bundled device file with one piece of text replaced."""

    def edit(old, new):
        text = device_file("et-soc-1").read_text()
        assert old in text
        path = tmp_path / "mine.toml"
        path.write_text(text.replace(old, new, 1))
        return path

    return edit


@pytest.fixture
def command(monkeypatch, capsys):
    """Run `kernelbook` in this process: gives its exit code, stdout and stderr."""
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["kernelbook", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def write_gguf(tmp_path):
    """Write a two-layer Llama with the gguf package. Gives its path, and its tensors as stored."""

    def write(name="tiny.gguf", kind="F32", width=64, extra=None, without=(), architecture="llama", **options):
        shapes = {"token_embd": (320, width)}
        for layer in range(2):
            sizes = {"attn_q": (width, width), "attn_k": (width // 2, width), "attn_v": (width // 2, width)}
            sizes |= {"attn_output": (width, width), "ffn_gate": (160, width), "ffn_up": (160, width)}
            sizes |= {"ffn_down": (width, 160), "attn_norm": (width,)}
            shapes |= {f"blk.{layer}.{role}": shape for role, shape in sizes.items()}
        writer = gguf.GGUFWriter(tmp_path / name, architecture, **options)
        writer.add_block_count(2)
        writer.add_embedding_length(width)
        writer.add_head_count(4)
        writer.add_head_count_kv(2)
        writer.add_token_list([f"token {i}" for i in range(5000)])
        random, stored = np.random.default_rng(0), {}
        for tensor, shape in (shapes | (extra or {})).items():
            if tensor not in without:
                ggml_type = gguf.GGMLQuantizationType[kind if len(shape) == 2 else "F32"]
                raw = gguf.quantize(random.standard_normal(shape, np.float32), ggml_type)
                writer.add_tensor(f"{tensor}.weight", raw, raw_dtype=ggml_type)
                stored[f"{tensor}.weight"] = gguf.dequantize(raw, ggml_type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return tmp_path / name, stored

    return write


@pytest.fixture(scope="session")
def as_int8():
    """Activations as the tuned kernels for block formats round them: int8, with a scale for each block of 32."""

    def rounded(x, in_pairs=False):
        blocks = np.asarray(x, np.float32).reshape(-1, 32)
        sizes = np.hstack([blocks, blocks[:, ::2] + blocks[:, 1::2]]) if in_pairs else blocks
        top = np.maximum(np.abs(sizes).max(axis=1, keepdims=True), np.float32(1e-30))
        return (np.rint(blocks * (np.float32(127) / top)).astype(np.float64) * top / 127).reshape(np.shape(x))

    return rounded
