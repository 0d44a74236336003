"""Models from their sizes, as in a preset. Each `[[run]]` changes those for the layers that it picks."""

from pathlib import Path
from typing import Any

from kernelbook.models.shapes import Layer, Matrix, Model, context_length
from kernelbook.shapes import F32
from kernelbook.structured import read_toml

_Shapes = dict[str, tuple[int, int]]


def read_preset(path: Path) -> Model:
    return from_sizes(path.stem, read_toml(path))


def from_sizes(name: str, preset: dict[str, Any]) -> Model:
    layers = []
    for number in range(preset["layers"]):
        sizes = dict(preset)
        for run in preset.get("run", []):
            picked = number >= run.get("from", 0) and (number + 1) % run.get("every", 1) == 0
            if picked and number in run.get("only", [number]):
                sizes |= run
        layers.append(_layer(number, sizes))
    words, width = preset["vocabulary"], preset["width"]
    tables = {} if preset["tied"] else {"token_embd": width}
    if extra := preset.get("per_layer_input"):
        tables["per_layer_token_embd"] = extra * len(layers)
    return Model(
        name,
        tuple(layers),
        Matrix("output.weight", words, width, preset["head_type"]),
        assumptions=tuple(preset.get("assumptions", ())),
        tables=tuple(Matrix(f"{role}.weight", words, k, preset["type"]) for role, k in tables.items()),
        vector_bytes=(2 * len(layers) + 1) * width * F32,
        context=context_length(preset.get("context")),
    )


def _attention(s: dict[str, Any]) -> _Shapes:
    width, q, kv = s["width"], s["heads"] * s["head_size"], s["kv_heads"] * s["head_size"]
    if s.get("convolution"):
        return {"shortconv.in_proj": (3 * width, width), "shortconv.out_proj": (width, width)}
    if s.get("linear"):
        return {"attn_qkv": (q + 2 * kv, width), "attn_gate": (q, width), "ssm_out": (width, q)}
    own = [] if s.get("shared_kv") else ["attn_k"] if s.get("k_is_v") else ["attn_k", "attn_v"]
    query = q * (2 if s.get("gated_output") else 1)
    return {"attn_q": (query, width), **dict.fromkeys(own, (kv, width)), "attn_output": (width, q)}


def _feed_forward(width: int, hidden: int, suffix: str = "") -> _Shapes:
    shapes = {"ffn_gate": (hidden, width), "ffn_up": (hidden, width), "ffn_down": (width, hidden)}
    return {role + suffix: shape for role, shape in shapes.items() if hidden}


def _layer(number: int, s: dict[str, Any]) -> Layer:
    def matrices(shapes: _Shapes, type: str, *experts: int) -> list[Matrix]:
        return [Matrix(f"blk.{number}.{role}.weight", *shape, type, *experts) for role, shape in shapes.items()]

    width = s["width"]
    found = matrices(_attention(s) | _feed_forward(width, s.get("feed_forward", 0)), s["type"])
    if s.get("linear"):  # one decay and one step size for each head
        found += matrices(dict.fromkeys(["ssm_alpha", "ssm_beta"], (s["heads"], width)), s.get("decay_type", s["type"]))
    if s.get("shared_gate"):
        found += matrices({"ffn_gate_inp_shexp": (1, width)}, "f32")
    if experts := s.get("experts"):
        found += matrices({"ffn_gate_inp": (experts, width)}, "f32")
        shapes = _feed_forward(width, s["expert_feed_forward"], "_exps")
        found += matrices(shapes, s.get("expert_type", s["type"]), experts, s["experts_used"])
    if extra := s.get("per_layer_input"):
        found += matrices({"inp_gate": (extra, width), "proj": (width, extra)}, s["type"])
        if number == 0:  # one product makes the inputs of all the layers
            found += matrices({"per_layer_model_proj": (extra * s["layers"], width)}, s["type"])
    flags = {name: s[name] for name in Layer._field_defaults if name in s}
    return Layer(tuple(found), s["heads"], s["kv_heads"], s["head_size"], s["head_size"], **flags)
