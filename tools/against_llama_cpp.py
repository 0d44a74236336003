"""Check estimates against llama.cpp's own programs, which must be on the PATH. Run nothing else meanwhile.

sizes             llama-quantize's size for each config of the tests, which are stored beside them
rates FOLDER OUT  llama-bench on the Llama-like model in a Hugging Face FOLDER: fit some rows, predict the rest
"""

import json
import random
import re
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np

import kernelbook as kb
from kernelbook.models.quants import QUANTS

CONFIGS = Path(__file__).parents[1] / "tests" / "models" / "configs"
ARCHITECTURES = {"qwen2": "qwen2", "qwen3": "qwen3", "qwen3_moe": "qwen3moe"}
PASSES = 12  # over all the tests, each time in another order, since a shared machine drifts
# Prompt, generation and depth.
FITTED = [(32, 0, 0), (512, 0, 0), (0, 32, 0), (128, 0, 1024), (0, 32, 1024)]
PREDICTED = [(64, 0, 0), (256, 0, 0), (1024, 0, 0), (0, 64, 0)]
PREDICTED += [(*test, depth) for depth in (512, 2048) for test in [(64, 0), (512, 0), (0, 32)]]


def shapes(c: dict) -> dict[str, tuple[int, ...]]:
    """The tensors of a converted model."""
    width, heads = c["hidden_size"], c["num_attention_heads"]
    size, experts = c.get("head_dim") or width // heads, c.get("num_local_experts") or c.get("num_experts")
    hidden, kv = c.get("moe_intermediate_size") or c["intermediate_size"], c["num_key_value_heads"] * size
    layer = {"attn_norm": (width,), "ffn_norm": (width,), "attn_q": (heads * size, width), "attn_k": (kv, width)}
    layer |= {"attn_v": (kv, width), "attn_output": (width, heads * size)}
    dense = {"ffn_gate": (hidden, width), "ffn_up": (hidden, width), "ffn_down": (width, hidden)}
    layer |= (
        {f"{n}_exps": (experts, *s) for n, s in dense.items()} | {"ffn_gate_inp": (experts, width)}
        if experts
        else dense
    )
    found = {"token_embd": (c["vocab_size"], width), "output_norm": (width,)}
    found |= {} if c.get("tie_word_embeddings") else {"output": found["token_embd"]}
    return found | {f"blk.{n}.{name}": shape for n in range(c["num_hidden_layers"]) for name, shape in layer.items()}


def writer(path: Path, c: dict) -> gguf.GGUFWriter:
    w = gguf.GGUFWriter(path, ARCHITECTURES.get(c["model_type"], "llama"))
    w.add_block_count(c["num_hidden_layers"])
    w.add_context_length(c["max_position_embeddings"])
    w.add_embedding_length(c["hidden_size"])
    w.add_feed_forward_length(c["intermediate_size"])
    w.add_head_count(c["num_attention_heads"])
    w.add_head_count_kv(c["num_key_value_heads"])
    w.add_layer_norm_rms_eps(1e-5)
    w.add_vocab_size(c["vocab_size"])
    w.add_tokenizer_model("none")  # llama-bench needs no words
    if experts := c.get("num_local_experts") or c.get("num_experts"):
        w.add_expert_count(experts)
        w.add_expert_used_count(c["num_experts_per_tok"])
    return w


def run(command: str, folder: Path) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command.split(), cwd=folder, check=True, capture_output=True, text=True, errors="replace")


def sizes() -> None:
    """A dry run reads no weights, so the files are sparse."""
    found: dict[str, dict[str, float]] = {}
    for path in sorted(CONFIGS.glob("*.json")):
        with tempfile.TemporaryDirectory() as folder:
            config, file, total = json.loads(path.read_text()), Path(folder) / "model.gguf", 0
            w = writer(file, config)
            for name, shape in shapes(config).items():
                dtype = np.dtype(np.float32 if len(shape) == 1 or name.endswith("gate_inp") else np.float16)
                w.add_tensor_info(f"{name}.weight", shape, dtype, size := int(np.prod(shape)) * dtype.itemsize)
                total += size + 64
            w.write_header_to_file()
            w.write_kv_data_to_file()
            w.write_ti_data_to_file()
            w.close()
            with file.open("r+b") as sparse:
                sparse.truncate(file.stat().st_size + total)
            for quant in QUANTS:
                log = run(
                    f"llama-quantize --dry-run model.gguf {quant.replace('MXFP4', 'MXFP4_MOE')}", Path(folder)
                ).stderr
                found.setdefault(path.stem, {})[quant] = float(re.findall(r"quant size *= *([\d.]+) MiB", log)[-1])
    (CONFIGS.parent / "quantize-mib.json").write_text(json.dumps(found, indent=1) + "\n")


def convert(folder: Path, path: Path) -> None:
    """From bf16 safetensors. Q and K keep their order of rows, which changes the model's words and not its speed."""
    config, raw = json.loads((folder / "config.json").read_text()), (folder / "model.safetensors").read_bytes()
    start, w = 8 + struct.unpack_from("<Q", raw)[0], writer(path, config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in json.loads(raw[8:start]).items():
        if name != "__metadata__":
            first, last = (start + offset for offset in tensor["data_offsets"])
            values = (np.frombuffer(raw[first:last], np.uint16).astype(np.uint32) << 16).view(np.float32)
            values = values.reshape(tensor["shape"]).astype(np.float16 if len(tensor["shape"]) > 1 else np.float32)
            w.add_tensor(names.get_name(name, [".weight"]), values)
    w.write_header_to_file()
    w.write_kv_data_to_file()
    w.write_tensors_to_file()
    w.close()


def rates(folder: Path, out: Path) -> None:
    convert(folder, out / "f16.gguf")
    run("llama-quantize f16.gguf q8_0.gguf Q8_0", out)
    shuffled, tests, lines = random.Random(0), FITTED + PREDICTED, []
    for test in (test for _ in range(PASSES) for test in shuffled.sample(tests, len(tests))):
        table = run("llama-bench -m q8_0.gguf -fa 1 -r 1 -t 2 -p {} -n {} -d {}".format(*test), out).stdout.splitlines()
        lines += table[2:3] if lines else table[:3]
        (out / "runs.md").write_text("\n".join([*lines, "", table[-1], ""]))
    log, errors, doubts = kb.read(out / "runs.md"), [], []
    device = kb.calibrate(log.where(lambda row: row.test[1:] in FITTED), out / "q8_0.gguf", "host").device
    for test in PREDICTED:
        (rate,) = kb.estimate(out / "q8_0.gguf", device, None, *test)
        runs = [row.tokens_per_s for row in log if row.test[1:] == test]
        errors.append(abs(rate.tokens_per_s / np.mean(runs) - 1))
        doubts.append(np.std(runs, ddof=1) / np.mean(runs) / len(runs) ** 0.5)
        print(f"{rate.test}: measured {np.mean(runs):.2f} ± {doubts[-1]:.1%}, modelled {rate.tokens_per_s:.2f}")
    print(
        f"Mean error {np.mean(errors):.1%}, worst {max(errors):.1%}. A mean's standard error is {np.mean(doubts):.1%}."
    )


{"sizes": sizes, "rates": rates}[sys.argv[1]](*map(Path, sys.argv[2:]))
