"""This machine as a device: measured on first use, and kept in the cache folder if it was quiet meanwhile."""

import hashlib
import json
import os
import tempfile
import warnings
from contextlib import suppress
from functools import cache
from pathlib import Path

from kernelbook import files, machine
from kernelbook.device import host_peaks
from kernelbook.device.host_peaks import ROUNDS, Measurement
from kernelbook.errors import InputError

HOST = "host"
# Names the folder of a measurement that is not cached. A report's kernels inherit it, and so do not measure again.
_SPARE_FOLDER = "_KERNELBOOK_UNCACHED_HOST"
_RESERVE = """
[figures.system_reserve]
value = {value:.2g}
unit = "GiB"
status = "assumed"
range = [{low:.2g}, {high:.2g}]
source = "What the system keeps: a quarter of the memory, up to 4 GiB."
"""


def host_file() -> Path:
    return files.cache_root() / "hosts" / f"cpu-{_digest(_title().encode())}.toml"


def measured_host(path: Path) -> Path:
    """The device file to read for `path`, which is `host_file()`."""
    spare_name = f"host-{_digest(os.fsencode(path))}.toml"
    inherited = os.environ.get(_SPARE_FOLDER)
    if inherited and _is_intact(Path(inherited, spare_name)):
        return Path(inherited, spare_name)
    if _is_intact(path):
        return path
    if os.path.exists(path):
        warnings.warn(f"{path} is damaged or edited, so it is not used", stacklevel=2)
    measurement = _measure()
    text = _sealed(_device_text(measurement))
    if not measurement.disturbance:
        with suppress(OSError, InputError):  # the cache may be read-only
            path.parent.mkdir(parents=True, exist_ok=True)
            files.write_texts({path: text})
            return path
    spare = Path(_spare_folder().name, spare_name)
    files.write_texts({spare: text})
    os.environ[_SPARE_FOLDER] = str(spare.parent)
    return spare


def _measure() -> Measurement:
    warnings.warn("measuring this machine: keep it quiet for a few seconds", stacklevel=3)
    measurement = host_peaks.measure()
    if measurement.disturbance:
        warnings.warn(
            f"this machine was busy while it was measured: {measurement.disturbance}. Its true peaks may be "
            f"{measurement.doubt:.1f} times as high, so their ranges are that wide and they are not cached. "
            "Run this again when it is quiet",
            stacklevel=3,
        )
    return measurement


@cache
def _title() -> str:
    return f"{machine.processor()}, {machine.cores()} thread(s)"


@cache
def _spare_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory()


def _device_text(measurement: Measurement) -> str:
    import psutil

    title = f"{_title()}, measured while busy" if measurement.disturbance else _title()
    text = f'format = 1\nname = "{HOST}"\ntitle = {json.dumps(title)}\nbackend = "cpu"\n'
    text += f'\n[chip]\narchitecture = "{measurement.architecture}"\n'
    cores = min(machine.cores(), psutil.cpu_count(logical=False) or machine.cores())
    text += _parameter_text("workers", cores, "count", "The cores that this process may use")
    memory = psutil.virtual_memory().total / 2**30
    text += _parameter_text("dram_size", memory, "GiB", "As the system reports it")
    text += _RESERVE.format(value=min(memory / 4, 4), low=min(memory / 16, 1), high=min(memory / 2, 8))
    for peak, rates in measurement.rates.items():
        source = f"{peak.method} on every thread, the best of {ROUNDS} rounds"
        if measurement.disturbance:
            source += f". The machine was busy: {measurement.disturbance}"
        text += _parameter_text(peak.name, max(rates), peak.unit, source)
        if measurement.disturbance:
            text += f"range = [{min(rates):.4g}, {max(rates) * measurement.doubt:.4g}]\n"
    return text


def _parameter_text(name: str, value: float, unit: str, source: str) -> str:
    return f'\n[figures.{name}]\nvalue = {value:.4g}\nunit = "{unit}"\nstatus = "measured"\nsource = "{source}."\n'


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]


def _sealed(text: str) -> str:
    """Damage can leave valid TOML, such as a lost digit or a lost last table, so only a checksum shows it."""
    return f"# checksum {_digest(text.encode())}\n{text}"


def _is_intact(path: Path) -> bool:
    try:
        text = path.read_text(encoding="utf-8")
    except (OSError, UnicodeError):
        return False
    return text == _sealed(text.partition("\n")[2])
