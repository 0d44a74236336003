"""Fit each bundled device to its published measurements again, and write its file and the table of accuracy."""

import re
from pathlib import Path

import tomlkit

from kernelbook import files
from kernelbook.cost.device_files import base_file, device_file
from kernelbook.validation.scorecard import fitted_devices, markdown


def read(path: Path) -> tomlkit.TOMLDocument:
    return tomlkit.parse(files.read_text(path))


for device in fitted_devices():
    path = device_file(device.name)
    own = read(path)
    documents = {path: own}
    if "base" in own:
        documents[base_file(own["base"])] = read(base_file(own["base"]))
    for name in device.fit.figures:
        home = next(document for document in documents.values() if name in document["figures"])
        home["figures"][name]["value"] = device.figures[name].value
    own["fit"] = device.fit.model_dump(mode="json")
    own["fit"]["covariance"].multiline(True)
    files.write_texts({path: tomlkit.dumps(document) for path, document in documents.items()})
    print(f"wrote {path.name}")

page = files.ROOT / "docs" / "accuracy.md"
files.write_texts({page: re.sub(r"\| Study \| Cells \| Fitted.*\n(\|.*\n)+", markdown(), files.read_text(page))})
