"""A model in a named mix of types: one of llama-quantize's, or one that others publish."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from kernelbook.errors import choose
from kernelbook.models.layers.recurrent import DeltaNet
from kernelbook.models.matrix import Matrix
from kernelbook.models.mixes import CONVERTED, MIXES, Mix, Place, Rules, like_mixtral, mix_for
from kernelbook.models.model import Model
from kernelbook.shapes import BLOCKS, is_quantised

_ALIASES = {"FP8": "F8_E4M3", "MXFP4_MOE": "MXFP4", "Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}
_EXPERTS_IN_MXFP4 = "MXFP4+F16"  # and all else in F16, as gpt-oss is first converted
# Unsloth's dynamic files, by the mix that each is nearest to.
_DYNAMIC = {
    **{f"UD-{name}": name for name in MIXES if is_quantised(MIXES[name].usual)},
    **{f"UD-Q{bits}_K_XL": f"Q{bits}_K_M" for bits in (3, 4, 5)},
    "UD-Q2_K_XL": "Q2_K",
    "UD-Q6_K_XL": "Q6_K",
    "UD-Q8_K_XL": "Q8_0",
    "UD-IQ4_NL_XL": "IQ4_NL",
    "UD-TQ1_0": "IQ1_S",  # the name is borrowed: these hold no ternary type
}
QUANTS = (*MIXES, *CONVERTED, _EXPERTS_IN_MXFP4, *_DYNAMIC)

_NEVER_QUANTISED = ("ffn_gate_inp", "ffn_gate_inp_shexp", "per_layer_model_proj")
_FOR_SHORT_ROWS = {
    **dict.fromkeys(["iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s", "iq4_xs"], "iq4_nl"),
    **dict.fromkeys(["q2_0", "q2_k", "q3_k", "tq1_0", "tq2_0"], "q4_0"),
    "q4_k": "q5_0",
    "q5_k": "q5_1",
    "q6_k": "q8_0",
}
_VALUES = ("attn_v", "attn_qkv", "attn_qkv_gate", "attn_kv_b")
_LAYER = re.compile(r"blk\.(\d+)\.")


def mix_name(quant: str) -> str:
    spelt = str(quant).strip().upper()
    if spelt in _DYNAMIC:
        return spelt
    hint = "Unsloth's, such as UD-Q4_K_XL, work too."
    return choose("quant", _ALIASES.get(spelt, quant), [*MIXES, *CONVERTED, _EXPERTS_IN_MXFP4], hint)


def is_dynamic(name: str) -> bool:
    return name in _DYNAMIC


def nearest_mix(dynamic: str) -> str:
    return _DYNAMIC[dynamic]


def is_quantisable(matrix: Matrix) -> bool:
    return matrix.role not in _NEVER_QUANTISED and matrix.rows > 1


def fitting_type(type: str, k: int) -> str:
    """The type, or what llama-quantize takes for rows that are no whole number of its blocks."""
    for candidate in (type, _FOR_SHORT_ROWS.get(type, "f16")):
        block, _ = BLOCKS[candidate]
        if k % block == 0:
            return candidate
    return "f16"


def bits(type: str) -> float:
    values, size = BLOCKS[type]
    return 8 * size / values


def _layer_number(matrix: Matrix) -> int:
    found = _LAYER.match(matrix.name)
    return int(found[1]) if found else -1


def _kind(matrix: Matrix) -> str:
    """What llama-quantize counts it among."""
    if matrix.role in _VALUES:
        return "value"
    return next((kind for kind in ("ffn_up", "ffn_gate", "ffn_down") if matrix.role.startswith(kind)), matrix.role)


def _group(model: Model) -> int:
    """llama-quantize looks at the first layer alone. A delta net's file states the heads of its attention."""
    first = model.layers[0]
    if any(isinstance(mixer, DeltaNet) for mixer in first.mixers):
        first = next((layer for layer in model.layers if layer.attention), first)
    return first.attention.heads // first.attention.kv_heads if first.attention else 0


class _Quantiser:
    def __init__(self, model: Model, mix: Mix) -> None:
        self.model = model
        self.mix = mix
        self.group = _group(model)
        self.experts = max(matrix.experts for matrix in model.matrices)
        in_order = sorted(filter(is_quantisable, model.stored), key=lambda one: (_layer_number(one), one.name))
        self.layers = max(map(_layer_number, in_order)) + 1
        self.counts: Counter[str] = Counter()
        self.indices = {}
        for matrix in in_order:
            self.indices[matrix.name] = self.counts[_kind(matrix)]
            self.counts[_kind(matrix)] += 1

    def _place(self, matrix: Matrix) -> Place:
        index = self.indices[matrix.name]
        if _kind(matrix) == "value":
            return Place(index, self.counts["value"], self.group, self.experts)
        if self.experts > 1 and not self.mix.is_tiny:
            index = _layer_number(matrix)
        return Place(index, self.layers, self.group, self.experts)

    def _is_70b(self) -> bool:
        family = self.model.family
        is_llama_65b = family.architecture == "llama" and self.group == 1
        return len(self.model.layers) == family.layers_of_70b and not is_llama_65b

    def _by_rule(self, matrix: Matrix, rules: Rules) -> str:
        place = self._place(matrix)
        return next((type for holds, type in rules if holds(place)), self.mix.usual)

    def _for_values(self, matrix: Matrix) -> str:
        type = self._by_rule(matrix, self.mix.value)
        if self.mix.is_tiny:
            return type
        if like_mixtral(self._place(matrix)):
            return "q8_0"
        return "q5_k" if self._is_70b() and type in ("q3_k", "q4_k") else type

    def _wanted(self, matrix: Matrix) -> str:
        mix = self.mix
        if not is_quantised(mix.usual):
            return mix.usual
        if mix.usual == "mxfp4":
            return mix.usual if matrix.experts else "q8_0"
        if matrix.role in self.model.family.kept_in_q8_0:
            return "q8_0"
        is_embedding = matrix.name.endswith("token_embd.weight")
        is_tied = self.model.head.name != "output.weight"
        if matrix == self.model.head or (is_embedding and is_tied):
            return mix.head if fitting_type(mix.usual, matrix.k) == mix.usual else "q8_0"
        if is_embedding:
            return mix.embedding or mix.usual
        kind = _kind(matrix)
        if kind == "value":
            return self._for_values(matrix)
        if kind == "attn_k" and like_mixtral(self._place(matrix)):
            return "q4_k" if mix.is_tiny else "q8_0"
        rules = {
            "attn_q": mix.query_and_key,
            "attn_k": mix.query_and_key,
            "attn_output": mix.attention_output,
            "ffn_gate": mix.gate_and_up,
            "ffn_up": mix.gate_and_up,
            "ffn_down": mix.down,
        }
        return self._by_rule(matrix, rules.get(kind, ()))

    def type_of(self, matrix: Matrix) -> str:
        return fitting_type(self._wanted(matrix), matrix.k) if is_quantisable(matrix) else matrix.type


def _as_llama_quantize(model: Model, name: str) -> Model:
    return model.retyped(_Quantiser(model, mix_for(name, model.family.architecture)).type_of)


def with_experts_in_mxfp4(model: Model) -> Model:
    return model.retyped(lambda matrix: fitting_type("mxfp4", matrix.k) if matrix.experts else matrix.type)


def throughout(model: Model, name: str) -> Model:
    """As with llama-quantize's --pure: the embeddings and the output too have the mix's usual type."""
    type = MIXES[name].usual if name in MIXES else name.lower()
    result = model.retyped(lambda matrix: fitting_type(type, matrix.k) if is_quantisable(matrix) else matrix.type)
    return replace(result, quant=name)


def can_be_converted(matrix: Matrix, type: str) -> bool:
    """Whether a checkpoint's type can be kept. An embedding has none, and a matrix that is cut into heads loses it."""
    is_whole = matrix.heads == 1 and "embd" not in matrix.name
    return is_whole and is_quantisable(matrix) and fitting_type(type, matrix.k) == type


def converted(model: Model, name: str, holds: Callable[[Matrix], bool], rest: str = "BF16") -> Model:
    """From a checkpoint that `holds` some of its layers' matrices in the type of this name."""

    def type_of(matrix: Matrix) -> str:
        is_kept = _layer_number(matrix) >= 0 and holds(matrix) and can_be_converted(matrix, name.lower())
        return name.lower() if is_kept else matrix.type

    return replace(throughout(model, rest).retyped(type_of), quant=name)


def has_type(model: Model, name: str) -> bool:
    return any(matrix.type == name.lower() for matrix in model.matrices)


def _dynamic(model: Model, nearest: str) -> Model:
    """Unsloth publishes no rule. Its files keep the small matrices rich, and so those beside experts."""
    plain = _as_llama_quantize(model, nearest)
    has_experts = any(matrix.experts for matrix in model.matrices)
    beside_experts = "q8_0" if bits(MIXES[nearest].usual) >= 4 else "q5_k"

    def type_of(matrix: Matrix) -> str:
        if matrix.role in ("ssm_alpha", "ssm_beta"):
            return "f32"
        if has_experts and not matrix.experts and is_quantisable(matrix):
            return max(matrix.type, fitting_type(beside_experts, matrix.k), key=bits)
        return matrix.type

    return plain.retyped(type_of)


def quantised(model: Model, quant: str) -> Model:
    name = mix_name(quant)
    if is_dynamic(name):
        result = _dynamic(model, nearest_mix(name))
    elif name in CONVERTED:
        result = model if has_type(model, name) else converted(model, name, lambda _: True)
    elif name == _EXPERTS_IN_MXFP4:
        result = with_experts_in_mxfp4(_as_llama_quantize(model, "F16"))
    else:
        result = _as_llama_quantize(model, name)
    if name.startswith("MXFP4") and not any(matrix.experts for matrix in model.matrices):
        rest = "F16" if name == _EXPERTS_IN_MXFP4 else "Q8_0"
        result = result.assuming(f"llama-quantize keeps MXFP4 for experts. This model has none, so it is all {rest}.")
    return replace(result, quant=name)
