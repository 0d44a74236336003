"""A model in a mix of types that is adjusted to the size of a file that is not at hand."""

import re
from collections.abc import Callable
from dataclasses import replace
from itertools import product

from kernelbook.errors import InputError
from kernelbook.models.matrix import Matrix
from kernelbook.models.mixes import CONVERTED, MIXES
from kernelbook.models.model import Model
from kernelbook.models.quants import (
    bits,
    converted,
    fitting_type,
    has_type,
    is_dynamic,
    is_quantisable,
    mix_name,
    nearest_mix,
    quantised,
    throughout,
    with_experts_in_mxfp4,
)
from kernelbook.text import binary_size

_UNITS = {"": 1, "B": 1, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40, "MB": 10**6, "GB": 10**9, "TB": 10**12}
_SIZE = re.compile(r"\s*(\d{1,15}(?:\.\d{1,15})?)\s*([A-Za-z]*)\s*")
# The types through which a matrix moves, from the fewest bits. Of two alike, the first needs whole super-blocks.
_LADDER = ("iq1_s", "iq2_xxs", "q2_k", "q3_k", "q4_k", "q4_0", "q5_k", "q5_0", "q6_k", "q8_0", "f16")
_SAME = 0.003  # llama-bench rounds a size by up to this much
_ROUNDED = 0.005  # and by this much just above 1 GiB
_CLOSE = 0.02
_MUCH_RICHER = 0.2
_SUSPECT = 0.35  # no published file is further from its mix
# Only a model that was trained for these is of use in them, and such models are published in that type throughout.
_PUBLISHED_THROUGHOUT = ("Q1_0", "Q2_0")
# What NVFP4 and FP8 checkpoints commonly quantise.
_PARTS: dict[str, Callable[[Matrix], bool]] = {
    "layers": lambda matrix: True,
    "feed-forward blocks": lambda matrix: matrix.role.startswith("ffn_"),
    "experts": lambda matrix: matrix.experts > 0,
}


def size_in_bytes(size: float | str) -> int:
    """From bytes, or from a size as llama-bench prints it."""
    found = _SIZE.fullmatch(str(size))
    if not found or found[2] not in _UNITS or float(found[1]) * _UNITS[found[2]] < 1:
        raise InputError(f"size is a number of bytes, or one with a unit as in '4.58 GiB', not {size!r}")
    return round(float(found[1]) * _UNITS[found[2]])


def _next_type(matrix: Matrix, up: bool) -> str | None:
    rungs = [type for type in _LADDER if fitting_type(type, matrix.k) == type]
    if up:
        return min((type for type in rungs if bits(type) > bits(matrix.type)), key=bits, default=None)
    return max((type for type in rungs if bits(type) < bits(matrix.type)), key=bits, default=None)


def _adjusted(model: Model, size: int) -> Model:
    """Layer after layer moves one rung, again and again. Experts go first, since they hold nearly all the bytes."""
    movable = [matrix for matrix in model.stored if is_quantisable(matrix) and matrix.type != "f32"]
    in_layers = [matrix for matrix in movable if matrix.name.startswith("blk.")]
    experts = [matrix for matrix in movable if matrix.experts]
    current = {matrix.name: matrix for matrix in model.stored}
    lacking = size - model.bytes
    up = lacking > 0
    groups = [experts or in_layers, movable]
    if experts and lacking > _MUCH_RICHER * size:  # nobody spends so much on experts before the matrices beside them
        groups.insert(0, [matrix for matrix in in_layers if not matrix.experts])
    if model.quant in CONVERTED:  # what the checkpoint quantised stays as it is, if the rest can make the size
        groups.insert(0, [matrix for matrix in movable if matrix.type.upper() != model.quant])
    for group in groups:
        for matrix in [one for _ in _LADDER for one in group]:
            old = current[matrix.name]
            new = old._replace(type=_next_type(old, up) or old.type)
            if abs(lacking - (new.bytes - old.bytes)) < abs(lacking):
                lacking -= new.bytes - old.bytes
                current[matrix.name] = new
        if abs(lacking) < _SAME * size:
            break
    return model.retyped(lambda matrix: current[matrix.name].type)


def _forms(model: Model, name: str) -> list[Model]:
    """The files that go by this name."""
    forms = [quantised(model, name)]
    if name in _PUBLISHED_THROUGHOUT:
        forms.append(throughout(model, name))
    if is_dynamic(name):  # the early files of a model with experts keep nothing beside them rich
        forms.append(replace(quantised(model, nearest_mix(name)), quant=name))
    if name.startswith("TQ"):  # as the converter writes these itself
        forms.append(converted(model, name, _PARTS["layers"], "F16"))
    if name in CONVERTED and not has_type(model, name):
        for (part, holds), rest in product(_PARTS.items(), ("BF16", "Q8_0")):
            form = converted(model, name, holds, rest)
            forms += [form.assuming(f"By its size, the file has its {part} in {name}.")] * has_type(form, name)
    if model.spare_draft:
        with_head = quantised(replace(model, draft=model.spare_draft), name)
        forms.append(
            with_head.assuming("By its size, the file holds a multi-token head too, which plain decoding does not run.")
        )
    if model.has_mxfp4_experts and not name.startswith("MXFP4"):
        forms.append(with_experts_in_mxfp4(forms[0]).assuming("By its size, the file keeps its experts in MXFP4."))
    return forms


def _with_lean_experts(model: Model, name: str) -> Model:
    """With all of them in the usual type of the mix."""
    usual = MIXES[nearest_mix(name)].usual
    return model.retyped(lambda matrix: fitting_type(usual, matrix.k) if matrix.experts else matrix.type)


def _is_pure(model: Model, name: str, size: int) -> bool:
    """Whether the size is that of the mix's usual type throughout, and not of the mix itself."""
    if name not in (*MIXES, *CONVERTED):
        return False
    pure, usual = (abs(size / form(model, name).bytes - 1) for form in (throughout, quantised))
    return pure < _ROUNDED and usual > max(pure, _SAME)


def is_a_known_form(model: Model, size: int) -> bool:
    """Whether the size is that of a file that goes by the name of the model's mix."""
    name = str(model.quant)
    return _is_pure(model, name, size) or any(abs(size / form.bytes - 1) < _ROUNDED for form in _forms(model, name))


def of_size(model: Model, quant: str | None, size: int) -> Model:
    """Without a `quant`, it starts from the mix that is nearest in size."""

    def distance(form: Model) -> float:
        return abs(size / form.bytes - 1)

    def as_published(mix: str) -> float:
        return distance(throughout(model, mix) if mix in _PUBLISHED_THROUGHOUT else quantised(model, mix))

    if not quant and model.is_file and distance(model) < _SAME:
        return model
    own = next((name for name in CONVERTED if has_type(model, name)), None)
    name = mix_name(quant) if quant else own or min(MIXES, key=as_published)
    if not quant:
        model = model.assuming(f"By its size, it is taken as {name}.")
    if _is_pure(model, name, size):
        return throughout(model, name).assuming("By its size, the file has one type throughout, as from --pure.")
    forms = _forms(model, name)
    nearest = min(forms, key=distance)
    if distance(nearest) < _SAME:
        return nearest
    nearest = min((form for form in forms if form.draft == forms[0].draft), key=distance)  # a head needs an exact size
    if (
        is_dynamic(name)
        and any(matrix.experts for matrix in model.matrices)
        and _with_lean_experts(forms[0], name).bytes <= size < forms[0].bytes
    ):
        nearest = forms[0]  # there is room to keep the other matrices rich
    result = _adjusted(nearest, size)
    sizes = f"{model.name} has {binary_size(nearest.bytes)} in {name}"
    if distance(result) > _CLOSE:
        raise InputError(f"{sizes}, and no mix of types gives it {binary_size(size)}: is that another model's size?")
    if result == nearest:
        return result
    moved = "more" if size > nearest.bytes else "fewer"
    doubt = " That is far: is it the same model, with the same quant?" if distance(nearest) > _SUSPECT else ""
    return result.assuming(f"{sizes}. Some of its matrices are given {moved} bits, to make {binary_size(size)}.{doubt}")


def of_mix(model: Model, quant: str) -> Model:
    """With a word wherever the published files of this name are not what llama-quantize would make."""
    result = quantised(model, quant)
    if is_dynamic(str(result.quant)):
        return result.assuming(f"Each file in {result.quant} has its own mix, so this is a guess: give --size.")
    if result.quant in _PUBLISHED_THROUGHOUT:
        taken = f"It is taken as {result.quant} throughout, as such models are published"
        other = f"For llama-quantize's mix, give --size '{binary_size(result.bytes)}'"
        return throughout(model, result.quant).assuming(f"{taken}. {other}.")
    if result.quant in CONVERTED and not has_type(model, result.quant):
        taken = f"Its layers are taken as {result.quant}, and its embeddings and output as BF16"
        return result.assuming(f"{taken}. Each checkpoint chooses for itself, so this is a guess: give --size.")
    if model.has_mxfp4_experts and not result.has_mxfp4_experts:
        return result.assuming(f"Its experts are taken as {result.quant}. Most files keep MXFP4: give --size.")
    return result
