"""What llama.cpp runs, as `tools/record_llama_cpp.py` stored it, and the same figures from kernelbook.

A record is of one GGUF header: a tiny model from llama.cpp's test-llama-archs, or a real-sized one from its converter.
"""

import json
import re
from collections import Counter, defaultdict
from functools import cache
from math import prod
from pathlib import Path
from typing import NamedTuple

from kernelbook.models import memory, passes, presets
from kernelbook.models.gguf_header import Header, Tensor
from kernelbook.models.options import CacheTypes, Options
from kernelbook.shapes import FlashAttn, MulMat, MulMatId, row_bytes

MODELS = Path(__file__).parent / "models"
STORED = MODELS / "llama_cpp"
IN_A_LAYER = re.compile(r"blk\.(\d+)\.(.*)")


class Scenario(NamedTuple):
    """A prompt after `depth` tokens, and then one step of decode."""

    prompt: int = 100
    depth: int = 0
    flash_attn: bool = True
    cache: str = "f16"
    parallel: int = 1
    restores: bool = False

    @property
    def context(self):
        return self.depth + self.prompt + 1

    @property
    def options(self):
        return Options(
            cache=CacheTypes(self.cache, self.cache),
            flash_attn=self.flash_attn,
            parallel=self.parallel,
            restores_depth=self.restores,
        )


DEEP = 9216  # past every window, Llama 4's chunk included
SCENARIOS = {
    "two micro-batches": Scenario(prompt=700),
    "deep": Scenario(depth=DEEP),
    "unfused": Scenario(flash_attn=False),
    "quantised cache": Scenario(cache="q8_0"),
    "three sequences": Scenario(parallel=3),
    "restored": Scenario(depth=DEEP, restores=True),
}

# A tiny model has two layers, and states its window. These show what llama.cpp assumes of one that does not.
# Its layers repeat in turn, or if llama.cpp refuses that, as it does where the first is dense, only its last does.
VARIANTS = ("longer", "longer with a window", "longer with no window")
BY_THE_LAST = ", by its last layer"
_REPEATS = 6
_WINDOW = "attention.sliding_window"


def configs():
    """By name: the presets, and configs that leave as much as they can to their family's defaults."""
    bundled = {name: json.loads(path.read_text()) for name, path in presets.paths().items()}
    return bundled | json.loads((MODELS / "sparse-configs.json").read_text())


@cache
def records(kind):
    """By name, of the kind "tiny" or "real"."""
    lines = (STORED / f"{kind}.jsonl").read_text().splitlines()
    return {record["name"]: record for record in map(json.loads, lines)}


def packed(tensors):
    """From each tensor's type and shape by name. Those that differ only in their layer share an entry."""
    layers = defaultdict(list)
    for name, (type, shape) in tensors.items():
        found = IN_A_LAYER.fullmatch(name)
        layers[found[2] if found else name, type, tuple(shape)] += [int(found[1])] if found else []
    return [[*alike, _ranges(sorted(numbers))] for alike, numbers in layers.items()]


def _ranges(numbers):
    ranges = []
    for number in numbers:
        if ranges and ranges[-1][1] == number:
            ranges[-1][1] += 1
        else:
            ranges.append([number, number + 1])
    return " ".join(f"{start}:{stop}" for start, stop in ranges)


def unpacked(entries):
    tensors = {}
    for name, type, shape, ranges in entries:
        layers = [number for one in ranges.split() for number in range(*map(int, one.split(":")))]
        for full_name in [f"blk.{number}.{name}" for number in layers] or [name]:
            tensors[full_name] = type, tuple(shape)
    return tensors


def varied(keys, tensors, variant):
    """The keys and tensors of one of `VARIANTS`, which may end in `BY_THE_LAST`."""
    prefix = keys["general.architecture"]
    layers = keys[f"{prefix}.block_count"]
    numbers = range(layers * _REPEATS)
    sources = [min(number, layers - 1) if variant.endswith(BY_THE_LAST) else number % layers for number in numbers]
    keys = {
        key: [value[source] for source in sources] if isinstance(value, list) and len(value) == layers else value
        for key, value in keys.items()
        if key != f"{prefix}.{_WINDOW}_pattern"
    }
    keys[f"{prefix}.block_count"] = len(numbers)
    if "with a window" in variant:
        keys[f"{prefix}.{_WINDOW}"] = 1000
    elif "with no window" in variant:
        keys.pop(f"{prefix}.{_WINDOW}", None)
    repeated = {}
    for name, tensor in tensors.items():
        found = IN_A_LAYER.fullmatch(name)
        names = [f"blk.{number}.{found[2]}" for number in numbers if found and sources[number] == int(found[1])]
        repeated |= dict.fromkeys(names or [name], tensor)
    return keys, repeated


def tensor_bytes(type, shape):
    return prod(shape[:-1]) * row_bytes(type, shape[-1])


def header(record, variant=None):
    keys, tensors = record["keys"], unpacked(record["tensors"])
    if variant:
        keys, tensors = varied(keys, tensors, variant)
    path = Path(record["name"])
    described = {
        name: Tensor(path, shape, type, 0, tensor_bytes(type, shape)) for name, (type, shape) in tensors.items()
    }
    return Header(keys, described)


class Graph:
    """The big ops of one call, counted by their shapes in words."""

    def __init__(self):
        self.matmuls = Counter()
        self.attention = Counter()
        self.flops = 0

    def multiply(self, rows, k, columns, calls=1):
        """`columns` are the activation's, over all heads or experts."""
        self.matmuls[f"{rows}x{k}x{columns}"] += calls
        self.flops += 2 * rows * k * columns * calls

    def attend(self, op, calls=1):
        shape = f"{op.sequences}x{op.tokens} over {op.kv}, heads {op.heads}/{op.kv_heads} of {op.dk}/{op.dv}"
        features = {"sinks": op.sinks, "ALiBi": op.max_bias, "softcap": op.logit_softcap}
        self.attention[", ".join([shape, *(name for name, has in features.items() if has)])] += calls

    def figures(self):
        return {"flops": self.flops, "matmuls": dict(self.matmuls), "attention": dict(self.attention)}


def _graph(nodes):
    graph = Graph()
    for op, calls in passes.ops_of(nodes).items():
        if isinstance(op, MulMat | MulMatId):
            graph.multiply(op.rows, op.k, op.flops // (2 * op.rows * op.k), calls)
        elif isinstance(op, FlashAttn):
            graph.attend(op, calls)
    return graph


def modelled(model, scenario):
    """In the form of a record's run."""
    options = scenario.options
    prompt = passes.prompt_nodes(model, scenario.prompt, options, depth=scenario.depth)
    decode = passes.generation_nodes(model, 1, options, depth=scenario.depth, prompt=scenario.prompt)
    cache = memory.cache_bytes(model, scenario.context, options)
    return {"cache": cache, "prompt": _graph(prompt).figures(), "decode": _graph(decode).figures()}
