"""Write the header that llama.cpp's converter gives the model of each config, followed by a hole for its weights.

    python convert_config.py LLAMA_CPP OUT CONFIG...

It needs torch and transformers, and nothing of kernelbook. transformers builds the model with no values, which gives
the names and shapes of its checkpoint. It builds no multi-token head, so the files have none.
"""

import json
import struct
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

LLAMA_CPP, OUT, *CONFIGS = map(Path, sys.argv[1:])
sys.path[:0] = [str(LLAMA_CPP), str(LLAMA_CPP / "gguf-py")]

import conversion  # noqa: E402

# The converter asks for these, and no shape depends on them.
UNSHAPING = {"rotary_dim": 64}
UNSHAPING_BY_TYPE = {"cohere2": {"rotary_pct": 1.0}, "minimax_m2": {"scoring_func": "sigmoid"}}


def write_checkpoint(folder: Path, model: transformers.PreTrainedModel) -> None:
    tensors = model.state_dict()
    if model.config.tie_word_embeddings:
        del tensors["lm_head.weight"]
    header, end = {}, 0
    for name, tensor in revert_weight_conversion(model, tensors).items():
        start, end = end, end + 2 * tensor.numel()
        header[name] = {"dtype": "BF16", "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + end)


def write_header(folder: Path, class_name: str, vocabulary: int, path: Path) -> None:
    converter_class = conversion.get_model_class(class_name)
    converter_class.no_mtp = True
    converter = converter_class(folder, conversion.base.gguf.LlamaFileType.MOSTLY_BF16, path)
    converter = getattr(converter, "impl", converter)  # Mistral's hands the work on
    writer = converter.gguf_writer

    def set_no_vocabulary() -> None:
        writer.add_tokenizer_model("none")
        writer.add_vocab_size(vocabulary)

    converter.set_vocab = set_no_vocabulary
    converter.prepare_tensors()
    converter.prepare_metadata(vocab_only=False)
    writer.write_header_to_file(path=path)
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    hole = sum(tensor.nbytes + writer.data_alignment for tensor in writer.tensors[0].values())
    with path.open("r+b") as file:
        file.truncate(path.stat().st_size + hole)


def convert(path: Path) -> None:
    keys = {key: value for key, value in json.loads(path.read_text()).items() if not key.startswith("_")}
    config = transformers.AutoConfig.for_model(**keys)
    class_name = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config.model_type]
    config.architectures = [class_name]
    whole = UNSHAPING | UNSHAPING_BY_TYPE.get(config.model_type, {}) | config.to_dict() | keys
    if config.model_type == "nemotron_h" and "num_experts_per_tok" not in keys:
        # The converter would take transformers' default to mean experts. With an unknown type, it reads just the file.
        whole["model_type"] = "nemotron_h_dense"
        whole = {key: value for key, value in whole.items() if "expert" not in key and not key.endswith("_group")}
    with torch.device("meta"):
        model = getattr(transformers, class_name)(config)
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(whole))
        words = {"model": {"vocab": dict.fromkeys(range(config.vocab_size), 0)}, "added_tokens": []}
        (Path(folder) / "tokenizer.json").write_text(json.dumps(words))  # Gemma's converter counts them
        write_checkpoint(Path(folder), model)
        write_header(Path(folder), class_name, config.vocab_size, OUT / f"{path.stem}.gguf")


for config_path in CONFIGS:
    convert(config_path)
