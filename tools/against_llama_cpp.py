"""Check calibration against llama.cpp's own programs, which must be on the PATH. Run nothing else meanwhile.

    python tools/against_llama_cpp.py FOLDER OUT

It runs llama-bench on the Llama in a Hugging Face FOLDER, fits some rows, and predicts the rest.
"""

import json
import random
import struct
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np

import kernelbook as kb

PASSES = 12  # over all the tests, each time in another order, since a shared machine drifts
# Prompt, generation and depth.
FITTED = [(32, 0, 0), (512, 0, 0), (0, 32, 0), (128, 0, 1024), (0, 32, 1024)]
PREDICTED = [(64, 0, 0), (256, 0, 0), (1024, 0, 0), (0, 64, 0)]
PREDICTED += [(*test, depth) for depth in (512, 2048) for test in [(64, 0), (512, 0), (0, 32)]]


def writer(path: Path, c: dict) -> gguf.GGUFWriter:
    w = gguf.GGUFWriter(path, "llama")
    w.add_block_count(c["num_hidden_layers"])
    w.add_context_length(c["max_position_embeddings"])
    w.add_embedding_length(c["hidden_size"])
    w.add_feed_forward_length(c["intermediate_size"])
    w.add_head_count(c["num_attention_heads"])
    w.add_head_count_kv(c["num_key_value_heads"])
    w.add_layer_norm_rms_eps(1e-5)
    w.add_vocab_size(c["vocab_size"])
    w.add_tokenizer_model("none")  # llama-bench needs no words
    return w


def run(command: str, folder: Path) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command.split(), cwd=folder, check=True, capture_output=True, text=True, errors="replace")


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


rates(*map(Path, sys.argv[1:]))
