"""The mix of types that llama-quantize gives a model, without an importance matrix."""

from dataclasses import replace

from kernelbook.errors import choose
from kernelbook.models.shapes import Matrix, Model
from kernelbook.shapes import BLOCKS

# The type of most matrices, by the name of the mix.
QUANTS = {name: name.lower() for name in ("F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "MXFP4", "Q6_K")}
QUANTS |= {"Q4_K_M": "q4_k", "Q5_K_M": "q5_k"}
_SHORT_ROWS = {"q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"}  # where k is no multiple of 256
_KEPT = ("ffn_gate_inp", "ffn_gate_inp_shexp", "ssm_conv1d", "conv")


def _favoured(place: int, count: int) -> bool:
    """The first and last eighths, and every third between them."""
    eighth = count // 8
    return not eighth <= place < 7 * count // 8 or (place - eighth) % 3 == 2


def mix_name(quant: str) -> str:
    return choose("quant", str(quant).lower().removesuffix("_moe"), QUANTS)


def quantised(model: Model, quant: str) -> Model:
    name = mix_name(quant)
    usual, mixed = QUANTS[name], name.endswith("_M")
    values = [matrix for matrix in model.matrices if matrix.role in ("attn_v", "attn_qkv")]
    richer = {matrix.name for place, matrix in enumerate(values) if _favoured(place, len(values))}
    for place, layer in enumerate(model.layers):
        richer |= {
            m.name for m in layer.matrices if m.role.startswith("ffn_down") and _favoured(place, len(model.layers))
        }
    eight_experts = any(matrix.experts == 8 for matrix in model.matrices)
    first = model.layers[0]
    like_70b = len(model.layers) == 80 and first.heads != first.kv_heads

    def wanted(matrix: Matrix) -> str:
        role = matrix.role
        if BLOCKS[usual][0] == 1:
            return usual
        if name == "MXFP4":
            return usual if matrix.experts else "q8_0"
        if matrix == model.head:
            return "q8_0" if usual == "q8_0" else "q6_k"
        if eight_experts and role in ("attn_k", "attn_v"):
            return "q8_0"
        if mixed and matrix.name in richer:
            return "q6_k"
        if usual == "q4_k" and ((eight_experts and role == "attn_output") or (like_70b and role == "attn_v")):
            return "q5_k"
        return usual

    def type_of(matrix: Matrix) -> str:
        type = "f32" if matrix.role in _KEPT else wanted(matrix)
        if matrix.k % BLOCKS[type][0]:
            type = _SHORT_ROWS.get(type, "f16")
        return "f16" if matrix.k % BLOCKS[type][0] else type

    dense = name == "MXFP4" and not any(matrix.experts for matrix in model.matrices)
    said = ("llama-quantize keeps MXFP4 for experts. This model has none, so it is all Q8_0.",) * dense
    return replace(model.retyped(type_of), assumptions=model.assumptions + said)
