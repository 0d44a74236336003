"""The lines in which llama.cpp names its GPUs and its model as it starts."""

import re

from kernelbook.logs.found import Found

_GPUS = [
    re.compile(r"ggml_vulkan: (?P<number>\d+) = (?P<name>[^|]{1,100}?)(?: \([^()]*\))? \|"),
    re.compile(r"Device (?P<number>\d+): (?P<name>[^,]{1,100}), (?:compute capability|gfx)"),
    re.compile(r"ggml_metal\w*: GPU name: +(?P<number>)(?P<name>.{1,100})"),
    re.compile(r"ggml_opencl: device: '(?P<number>)(?P<name>[^']{1,100})'"),
]
_MODEL = re.compile(r"llama_model_loader: loaded meta data .* from (.{1,300}?\.gguf)")
MARKS = ("ggml_", "Device ", "llama_model_loader")


def read(line: str, found: Found) -> None:
    for form in _GPUS:
        if gpu := form.search(line):
            is_first = gpu["number"] in ("", "0") or "gpu_info" not in found.banner
            name = gpu["name"].strip()
            found.announce("gpu_info", name if is_first else f"{found.banner['gpu_info']}, {name}"[:300])
    if model := _MODEL.search(line):
        found.announce("model_filename", model[1])
