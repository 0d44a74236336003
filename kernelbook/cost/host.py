"""This machine as a device: measured on first use, and then kept in the cache folder."""

import hashlib
import json
import tempfile
import timeit
import warnings
from functools import cache, partial
from pathlib import Path

from kernelbook import files, machine
from kernelbook.errors import InputError

HOST = "host"
_ROUNDS = 9
_READ_BYTES = 1 << 30  # far more than any cache holds
_ATTENTION_TILE = """
[figures.attention_tile]
value = 64
unit = "count"
status = "assumed"
range = [32, 64]
source = "The tokens in a tile of ggml's CPU attention. Fewer go one at a time."
"""


def host_file() -> Path:
    return files.cache_root() / f"host-{hashlib.sha256(_title().encode()).hexdigest()[:12]}.toml"


@cache
def _title() -> str:
    return f"{machine.processor()}, {machine.cores()} thread(s)"


@cache
def _measure() -> str:
    """A peak is the best of its rounds."""
    import jax
    import numpy as np
    import psutil

    from kernelbook.ops.cpu import bridge, peaks

    if reason := bridge.refusal():
        raise InputError(f"this machine cannot be measured, since {reason}: write a device file for it")
    warnings.warn("measuring this machine, once: keep it quiet for a few seconds", stacklevel=2)
    memory = psutil.virtual_memory()
    with jax.default_device(jax.devices("cpu")[0]):
        data = jax.device_put(np.ones(min(_READ_BYTES, memory.available // 4) // 256 * 64, np.float32))
        calls = {
            "dram_bandwidth": (partial(jax.jit(peaks.read), data, data[:1]), data.nbytes, "GB/s", "A plain read"),
            "peak_rate": (
                jax.jit(partial(peaks.multiply, False)),
                peaks.operations(False),
                "GFLOP/s",
                "f32 multiply-adds",
            ),
            "matrix_rate": (jax.jit(partial(peaks.multiply, True)), peaks.operations(True), "GFLOP/s", "int8 dots"),
        }
        figures = {"dram_size": (memory.total / 2**30, "GiB", "As the system reports it")}
        for name, (call, work, unit, source) in calls.items():
            seconds = min(timeit.repeat(lambda call=call: call().block_until_ready(), number=1, repeat=_ROUNDS))  # type: ignore[misc]
            figures[name] = work / seconds / 1e9, unit, f"{source} on every thread, the best of {_ROUNDS} rounds"
    text = f'format = 1\nname = "{HOST}"\ntitle = {json.dumps(_title())}\ndesign = "roofline"\n'
    for name, (value, unit, source) in figures.items():
        text += f'\n[figures.{name}]\nvalue = {value:.4g}\nunit = "{unit}"\nstatus = "measured"\nsource = "{source}."\n'
    return text + _ATTENTION_TILE


@cache
def _spare_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory()


def measured_host(path: Path) -> Path:
    if not path.is_file():
        text = _measure()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            files.write_texts({path: text})
        except (OSError, InputError):  # the cache is read-only, so each process measures
            path = Path(_spare_folder().name) / path.name
            files.write_texts({path: text})
    return path
