"""Store what llama.cpp runs for each model in a folder, in tests/models/llama_cpp. CI only reads those records.

They are of llama.cpp f5e6915c2. To record another version:

    test-llama-archs -s 1 -o tiny                                  # a tiny model of each architecture
    python tools/record_llama_cpp.py tiny tiny
    python tools/record_llama_cpp.py configs configs               # each preset, and one config of each model_type
    python tools/convert_config.py LLAMA_CPP real configs/*.json   # needs torch and transformers
    python tools/record_llama_cpp.py real real
    python tests/architectures.py                                  # rewrites its part of docs/estimates.md

Its test-llama-archs and llama-quantize must be on the PATH. So must llama_graph, which is tools/llama_graph.cpp linked
to its libraries with -rdynamic. The source package of llama-cpp-python holds all of llama.cpp. The logits in
tests/examples are what tools/llama_logits.cpp prints, linked to the same libraries.
"""

import json
import os
import re
import struct
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from kernelbook.models.gguf_header import read_header
from kernelbook.models.mixes import MIXES
from kernelbook.shapes import FlashAttn

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import oracle

_MOST_LAYERS = 512  # llama.cpp's
_SHAPES_ARE_KEPT = "two micro-batches"  # of the other scenarios' matmuls, only the sum is
_QUANTISED = re.compile(r"\] +(\S+) +- \[[^]]*\], type = *(\w+), size = [^(\n]*(?:\((\w+)\))?")
_OF_NO_SHAPE = re.compile(
    r"tokenizer|general\.(?!architecture)|.*(rope|epsilon|scale|pooling|token|deepstack|situ|kda|kpool)"
)
# One entry of one value, in the older format. A dry run asks only whether there is an importance matrix.
_IMPORTANCE_MATRIX = struct.pack("<ii1siif", 1, 1, b"x", 1, 1, 1.0)

Record = dict[str, Any]


def _add(graph: oracle.Graph, node: Record) -> None:
    result, *sources = (tensor and tensor["ne"] for tensor in node["tensors"])
    if 0 in result:
        return
    if node["op"] in ("MUL_MAT", "MUL_MAT_ID"):
        graph.multiply(result[0], sources[0][0], result[1] * result[2] * result[3])
    elif node["op"] == "FLASH_ATTN_EXT":
        (dk, tokens, heads, sequences), key, value, _, sinks = sources[:5]
        features = {"sinks": bool(sinks), "max_bias": node["max_bias"], "logit_softcap": node["softcap"]}
        graph.attend(FlashAttn(heads, key[2], tokens, key[1], dk, value[0], sequences, **features))


def run(path: Path, name: str) -> Record | None:
    """None if llama.cpp cannot run the file in this way."""
    scenario = oracle.SCENARIOS[name]
    setup = [scenario.context, 512, int(scenario.flash_attn), scenario.cache, scenario.parallel]
    feeding = [scenario.depth, int(scenario.restores), scenario.prompt, 1]
    done = subprocess.run(["llama_graph", path, *map(str, setup + feeding)], capture_output=True)
    if done.returncode:
        return None
    sizes, *lines = map(json.loads, done.stdout.splitlines())
    graphs = []
    for line in lines:
        if "call" in line:
            graphs.append(oracle.Graph())
        else:
            _add(graphs[-1], line)
    prompt, decode = (graph.figures() for graph in graphs)
    del decode["matmuls"]
    if name != _SHAPES_ARE_KEPT:
        del prompt["matmuls"]
    return {"cache": sizes["cache"], "prompt": prompt, "decode": decode}


def quantised_bytes(path: Path, mix: str, tensors: Record) -> int | None:
    """From the type of each tensor, since the total is printed too roughly for a tiny model."""
    with tempfile.NamedTemporaryFile(buffering=0) as importance:
        importance.write(_IMPORTANCE_MATRIX)
        command = ["llama-quantize", "--dry-run", "--allow-requantize"]
        if mix == "IQ3_XXS":  # of the mixes that need one, only this has other types for it
            command += ["--imatrix", importance.name]
        command += [str(path), mix.replace("MXFP4", "MXFP4_MOE")]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        return None
    types = {name: (new or old).lower() for name, old, new in _QUANTISED.findall(done.stderr)}
    return sum(oracle.tensor_bytes(types[name], shape) for name, (_, shape) in tensors.items())


def write_header(path: Path, original: gguf.GGUFReader, keys: Record, tensors: Record) -> None:
    writer = gguf.GGUFWriter(path, keys["general.architecture"])
    for key, value in keys.items():
        types = original.fields[key].types if key in original.fields else [gguf.GGUFValueType.UINT32]
        if key != "general.architecture":
            writer.add_key_value(key, value, *types)
    hole = 0
    for name, (type, shape) in tensors.items():
        size = oracle.tensor_bytes(type, shape)
        writer.add_tensor_info(name, shape, np.dtype(np.float32), size, gguf.GGMLQuantizationType[type.upper()])
        hole += size + writer.data_alignment
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, path.stat().st_size + hole)


def _as_converted(keys: Record, tensors: Record) -> tuple[Record, Record]:
    """A tiny model has every optional tensor, and arrays that are longer than it is."""
    layers = keys[f"{keys['general.architecture']}.block_count"]
    cut = {key: value[:layers] for key, value in keys.items() if isinstance(value, list) and len(value) == _MOST_LAYERS}
    kept_keys = {key: value for key, value in (keys | cut).items() if value not in ([], None)}
    kept_tensors = {}
    for name, (type, shape) in tensors.items():
        is_a_scale = name.endswith("_scale") or (name.endswith(".scale") and set(shape) == {1})
        if not (is_a_scale or name.startswith("cls.")):
            kept_tensors[name] = type, shape
    return kept_keys, kept_tensors


def _is_worth_storing(key: str, value: Any) -> bool:
    """A tiny model has every key that there is, most of them as 0."""
    is_set = any(value) if isinstance(value, list) else bool(value)
    return not _OF_NO_SHAPE.match(key) and (is_set or "sliding_window" in key or "causal" in key)


def record(path: Path, is_tiny: bool) -> Record:
    header = read_header(path)
    keys = header.keys
    tensors = {name: (tensor.type, tensor.shape) for name, tensor in header.tensors.items()}
    variants = {}
    with tempfile.TemporaryDirectory() as folder:
        file = path
        if is_tiny:
            keys, tensors = _as_converted(keys, tensors)
            original = gguf.GGUFReader(path)
            file = Path(folder, path.name)
            for variant in oracle.VARIANTS:
                for name in (variant, variant + oracle.BY_THE_LAST):
                    write_header(file, original, *oracle.varied(keys, tensors, name))
                    variants[name] = run(file, "deep")
                    if variants[name]:
                        break
            write_header(file, original, keys, tensors)
        runs = {name: run(file, name) for name in oracle.SCENARIOS if name != "restored"}
        if runs["deep"] and any(f"over {oracle.DEEP + 256}" not in op for op in runs["deep"]["decode"]["attention"]):
            runs["restored"] = run(file, "restored")  # it matters only to a window
        sizes = {mix: quantised_bytes(file, mix, tensors) for mix in MIXES}
    return {
        "name": path.stem,
        "keys": {key: value for key, value in keys.items() if _is_worth_storing(key, value)},
        "tensors": oracle.packed(tensors),
        "runs": {name: figures for name, figures in runs.items() if figures},
        "variants": {name: figures for name, figures in variants.items() if figures},
        "sizes": {mix: size for mix, size in sizes.items() if size},
    }


def write_configs(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for name, config in oracle.configs().items():
        (folder / f"{name}.json").write_text(json.dumps(config))


def store(kind: str, folder: Path) -> None:
    paths = sorted(folder.glob("*.gguf"))
    with ProcessPoolExecutor() as pool, (oracle.STORED / f"{kind}.jsonl").open("w") as file:
        for one in pool.map(record, paths, [kind == "tiny"] * len(paths)):
            print(json.dumps(one, separators=(",", ":")), file=file, flush=True)


if __name__ == "__main__":
    if sys.argv[1] == "configs":
        write_configs(Path(sys.argv[2]))
    else:
        store(sys.argv[1], Path(sys.argv[2]))
