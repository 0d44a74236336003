"""Fit the bundled devices and backends to the published measurements again, and write their files and their scores."""

import re
import sys
from pathlib import Path

import tomlkit

from kernelbook import files
from kernelbook.device import backends
from kernelbook.device.device_files import base_file, device_file
from kernelbook.fit import corpus
from kernelbook.fit.scorecard import fitted_devices, markdown

HEADING = "# Written by `make refit`, from measurements/corpus.csv. device/backends.py describes each table.\n\n"


def read(path: Path) -> tomlkit.TOMLDocument:
    return tomlkit.parse(files.read_text(path))


def write_devices() -> None:
    for device in fitted_devices():
        path = device_file(device.name)
        own = read(path)
        documents = {path: own}
        if "base" in own:
            documents[base_file(own["base"])] = read(base_file(own["base"]))
        for name in device.fit.figures:
            home = next(document for document in documents.values() if name in document["figures"])
            home["figures"][name]["value"] = device.figures[name].value
        own["fit"] = device.fit.model_dump(mode="json", exclude_none=True)
        own["fit"]["covariance"].multiline(True)
        files.write_texts({path: tomlkit.dumps(document) for path, document in documents.items()})
        print(f"wrote {path.name}")


def write_backends() -> None:
    for backend, fit in corpus.fits().items():
        tables = {name: value for name, value in fit._asdict().items() if value}
        files.write_texts({backends.path_of(backend): HEADING + tomlkit.dumps(tables)})
        print(f"wrote {backends.path_of(backend).name}")
    files.write_texts({corpus.STORED: corpus.predictions().to_csv(index=False, float_format="%.5g")})


def write_scores() -> None:
    page = files.ROOT / "docs" / "accuracy.md"
    files.write_texts({page: re.sub(r"\| Study \| Cells \| Fitted.*\n(\|.*\n)+", markdown(), files.read_text(page))})


# Each stage reads what the one before wrote, so each is a process of its own.
{"devices": write_devices, "backends": write_backends, "scores": write_scores}[sys.argv[1]]()
