"""The ops that a log's row stands for."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from kernelbook.catalogue import DesignLike
from kernelbook.device.backends import in_build
from kernelbook.device.device import Device
from kernelbook.errors import InputError
from kernelbook.logs import naming
from kernelbook.logs.rows import Call, Row, one_of_each
from kernelbook.logs.settings import about_builds, require_modelled
from kernelbook.models.mixes import CONVERTED
from kernelbook.models.model import Model
from kernelbook.models.notes import past_context
from kernelbook.models.quants import QUANTS, is_dynamic
from kernelbook.models.setup import Setup
from kernelbook.models.sizing import is_a_known_form, size_in_bytes
from kernelbook.models.sources import ModelLike, load_model
from kernelbook.shapes import AnyOp
from kernelbook.spelling import kind_of, parse_op
from kernelbook.text import Kind, Note, noted

_ROUNDING = 0.01  # of a file's size: a smaller difference is not made up for
_SAME_SIZE = 0.1
_FURTHEST_DYNAMIC = 0.35  # of Unsloth's files, from the mix that it is named after


def _sizes(rows: Sequence[Row]) -> list[int]:
    """Of the rows' model files."""
    sizes = []
    for size in dict.fromkeys(str(row.details.get("size")) for row in rows):
        with suppress(InputError):
            sizes.append(size_in_bytes(size))
    return sizes


def _about_size(rows: Sequence[Row], model: Model, mixes: list[str]) -> list[str]:
    """`mixes` are those that the log names. Where they differ from the model's, its size settles who is right."""
    is_another_mix = bool(model.quant and mixes) and model.quant not in mixes and all(mix in QUANTS for mix in mixes)
    notes = []
    for size in _sizes(rows):
        sizes = f"{size / 2**30:.3g} GiB, and {model.name} has {model.bytes / 2**30:.3g}"
        differs = abs(size / model.bytes - 1) > _SAME_SIZE
        if (differs and is_another_mix) or not 1 / naming.FAR < size / model.bytes < naming.FAR:
            raise InputError(f"the log's model has {sizes}: give the GGUF file that ran, or its --quant")
        if differs:
            notes.append(f"The log's model has {sizes}: is it the same model, with the same quant?")
    return notes


def _at_the_logged_size(rows: Sequence[Row], name: ModelLike, model: Model) -> Model:
    """llama-bench calls a file with a mix of its own by the usual one's name, and only its size tells."""
    sizes = _sizes(rows)
    if model.is_file or not model.quant or len(sizes) != 1:
        return model
    difference = abs(sizes[0] / model.bytes - 1)
    is_near = difference < (_FURTHEST_DYNAMIC if is_dynamic(model.quant) else _SAME_SIZE) or model.quant in CONVERTED
    if difference > _ROUNDING:
        with suppress(InputError):  # no mix has that size
            sized = load_model(name, model.quant, sizes[0])
            # Experts that are published in MXFP4 stay so, whatever the file is called.
            keeps_experts = sized.has_mxfp4_experts and not model.has_mxfp4_experts
            if is_near or keeps_experts or is_a_known_form(model, sizes[0]):
                return sized
    return model


def _model_for(rows: Sequence[Row], name: ModelLike, quant: str | None) -> tuple[Model, list[str]]:
    """The model, in the log's quantisation unless it is a GGUF file or `quant` says. With notes on that."""
    model = load_model(name, quant)
    naming.require_one_model(rows)
    naming.require_of_the_model(rows, model)
    mixes = list(dict.fromkeys(mix for row in one_of_each(rows) for mix in naming.mixes_of(row)))
    notes = []
    if quant:
        taken = model.quant or quant
        if mixes and taken not in mixes:
            notes.append(f"The log's {' and '.join(mixes)} is ignored: the model is taken as {taken}.")
    elif mixes and not model.is_file:
        if len(mixes) > 1:
            raise InputError(f"the log names {' and '.join(mixes)} for one run: say which it is with --quant")
        if mixes[0] not in QUANTS:
            raise InputError(
                f"the log's model is {mixes[0]}, a mix that is not listed: give its GGUF file, or the nearest --quant"
            )
        model = load_model(name, mixes[0])
        notes.append(f"The model is taken as {mixes[0]}, as the log says.")
    elif not (model.is_file or model.quant) and any(row.level == "model" for row in rows):
        own = model.matrices[0].type.upper()
        notes.append(f"The log names no quant, so the model is taken as {own}, its own type. Give --quant for another.")
    model = _at_the_logged_size(rows, name, model)
    return model, [*notes, *_about_size(rows, model, mixes), *model.assumptions]


class _Parsed(NamedTuple):
    op: AnyOp | None
    left_out: tuple[str, ...] = ()  # the parameters that are not modelled, each in a sentence


@lru_cache(maxsize=4096)
def _parsed(call: Call) -> _Parsed:
    if not call.flops_per_run:
        return _Parsed(None)
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            op = parse_op(f"{kind_of(call.op)}({call.params})")
    except InputError:
        return _Parsed(None)
    return _Parsed(op, tuple(str(warning.message) for warning in caught))


def op_of(call: Call) -> AnyOp | None:
    """None for an op that is not modelled. Of a fused op, only the products count."""
    return _parsed(call).op


def ignored_parameters(rows: Sequence[Row]) -> list[Note]:
    """A note for each parameter of an op, such as a permutation, that is costed as if it were not there."""
    first_lines: dict[str, int] = {}
    for row in rows:
        if isinstance(row.test, Call):
            for sentence in _parsed(row.test).left_out:
                first_lines.setdefault(sentence, row.line)
    return [Note(f"From line {line}, {sentence}.", Kind.IGNORED) for sentence, line in first_lines.items()]


def prompts_in(log: Sequence[Row]) -> dict[int, int | None]:
    """By line."""
    return {row.line: row.n_prompt for row in log if row.kind == "pp"}


def counts_of(row: Row, prompts: Mapping[int, int | None]) -> tuple[int, int, int] | None:
    """n_prompt, n_gen and depth. llama-cli gives no depth, but generates after the prompt that it has just timed."""
    if row.n_prompt is None or row.n_gen is None or row.unit != "t/s":
        return None
    depth = row.depth
    if depth is None and row.kind == "tg":
        depth = prompts.get(row.line - 1) or prompts.get(row.line - 2)
    elif row.format == "ollama" and row.kind == "tg":
        depth = prompts.get(row.line - 3)
    return row.n_prompt, row.n_gen, depth or 0


def setup_of_the_log(
    rows: Sequence[Row],
    name: ModelLike,
    quant: str | None,
    device: Device,
    design: DesignLike = None,
    variant: str = "after",
) -> tuple[Setup, list[Note]]:
    """With notes on what is assumed. Settings that are not modelled are refused, and `setup_for` adds the others."""
    model, notes = _model_for(rows, name, quant)
    setup = Setup(model, in_build(device), design, variant)
    require_modelled(rows, setup)
    prompts = prompts_in(rows)
    notes += past_context(model, {str(row.test): sum(counts_of(row, prompts) or ()) for row in rows})
    return setup, noted(Kind.CAVEAT, notes + about_builds(rows, setup))
