"""Two models as GGUF files. Run with the path of tools/llama_logits.cpp's program, it records llama.cpp's logits."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
from huggingface_hub import hf_hub_download

from kernelbook.bench.whole_model import write_random
from kernelbook.models.sources import load_model

RECORDED = Path(__file__).parent / "examples" / "logits.json"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = 9  # tokens. Those after it are given one at a time
TOKENS = {
    "random": [5, 300, 17, 17, 2, 499, 81, 250, 7, 1, 333, 64],
    "smol": [504, 3575, 282, 4649, 314, 7042, 28, 284, 260, 3575, 282, 7158],
}
KEPT = 40  # of each position's logits: so many of the largest, and as many spread over the rest
_TINY = {"model_type": "llama", "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 3}
_TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 512, "tie_word_embeddings": True}
_ROLES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}


def random(folder):
    (folder / "config.json").write_text(json.dumps(_TINY))
    write_random(load_model(folder, "Q4_K_M"), folder / "random.gguf")
    return folder / "random.gguf"


def _safetensors(path):
    raw = np.memmap(path, np.uint8, "r")
    start = 8 + int(raw[:8].view(np.uint64)[0])
    header = json.loads(bytes(raw[8:start]))
    del header["__metadata__"]
    return {
        name: raw[start:][slice(*one["data_offsets"])].view(ml_dtypes.bfloat16).reshape(one["shape"])
        for name, one in header.items()
    }


def smol(folder):
    """In Q8_0, from its makers' weights."""
    config = json.loads(Path(hf_hub_download(SMOL, "config.json")).read_text())
    tensors = _safetensors(hf_hub_download(SMOL, "model.safetensors"))
    writer = gguf.GGUFWriter(folder / "smol.gguf", "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(512)
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("no_vocab")
    names = {"token_embd": "embed_tokens", "output_norm": "norm"}
    for layer in range(config["num_hidden_layers"]):
        names |= {f"blk.{layer}.{role}": f"layers.{layer}.{theirs}" for role, theirs in _ROLES.items()}
    half = config["hidden_size"] // config["num_attention_heads"] // 2
    for name, theirs in names.items():
        values = tensors[f"model.{theirs}.weight"].astype(np.float32)
        if name.endswith(("attn_q", "attn_k")):  # a GGUF file rotates neighbours, and not the halves of a head
            values = values.reshape(-1, 2, half, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        kind = gguf.GGMLQuantizationType["Q8_0" if values.ndim == 2 else "F32"]
        writer.add_tensor(f"{name}.weight", gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return folder / "smol.gguf"


def _recorded(program, path, tokens):
    lines = subprocess.check_output([program, path, str(PROMPT), *map(str, tokens)], text=True).splitlines()
    for logits in (np.array(line.split(), float) for line in lines):
        words = [*np.argsort(-logits)[:KEPT].tolist(), *range(0, len(logits), len(logits) // KEPT)]
        yield {"words": words, "logits": logits[words].tolist()}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        paths = {"random": random(Path(folder)), "smol": smol(Path(folder))}
        records = {name: list(_recorded(sys.argv[1], path, TOKENS[name])) for name, path in paths.items()}
    RECORDED.write_text(json.dumps(records) + "\n")
