"""Fit each bundled device to its published measurements again, and write the figures into its file."""

import tomlkit

from kernelbook import files
from kernelbook.cost.device import device_file
from kernelbook.studies.scorecard import STUDIES

for validate in STUDIES.values():
    device = validate().device
    path = device_file(device.name)
    document = tomlkit.parse(files.read_text(path))
    for name in device.fit.figures:
        document["figures"][name]["value"] = device.figures[name].value
    document["fit"] = device.fit.model_dump(mode="json")
    document["fit"]["covariance"].multiline(True)
    files.write_texts({path: tomlkit.dumps(document)})
    print(f"wrote {path.name}")
