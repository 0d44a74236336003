"""The ops that a log's row stands for."""

import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace

from kernelbook.cost.device import Device
from kernelbook.errors import InputError
from kernelbook.logs.rows import Call, Row
from kernelbook.logs.settings import ignored_settings
from kernelbook.models import ModelLike, load_model
from kernelbook.models.quants import QUANTS
from kernelbook.models.setup import Priced, planned
from kernelbook.models.shapes import Model
from kernelbook.shapes import MulMat, Op
from kernelbook.spelling import parse_op

_SCALES = {"MiB": 2**20, "GiB": 2**30, "": 1}
_SAME_SIZE = 0.1
_OTHER_QUANT = re.compile(r"\b(?:[IT]?Q\d_\w{1,5}|NVFP4)\b")


def model_for(rows: Sequence[Row], name: ModelLike, quant: str | None) -> tuple[Model, list[str]]:
    """The model, in the log's quantisation unless it is a GGUF file or `quant` says. With notes on that."""
    model, notes = load_model(name, quant), []
    names = {str(row.settings.get("model", "")).upper().replace(" - MEDIUM", "_M") for row in rows}
    logged = {known for known in QUANTS for text in names if re.search(rf"\b{known}\b", text)}
    if not quant and not model.path and len(logged) == 1:
        model = load_model(name, min(logged))
        notes.append(f"The model is taken as {min(logged)}, as the log says.")
    elif not quant and not model.path and (other := _OTHER_QUANT.search(" ".join(sorted(names)))) and not logged:
        raise InputError(
            f"the log's model is {other[0]}, a mix that is not listed: give its GGUF file, or the nearest --quant"
        )
    notes += ignored_settings(rows, model)
    for size in {str(row.details.get("size")) for row in rows}:
        if found := re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?([MG]iB|)", size):
            logged_bytes = float(found[1]) * _SCALES[found[2]]
            if abs(logged_bytes / model.bytes - 1) > _SAME_SIZE:
                sizes = f"{logged_bytes / 2**30:.3g} GiB, and {model.name} has {model.bytes / 2**30:.3g}"
                notes.append(f"The log's model has {sizes}: is it the same model, with the same quant?")
    return model, notes


def op_of(call: Call) -> Op | None:
    """None for an op that is not modelled. Of a fused op, only the products count."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return parse_op(f"{call.op.partition('+')[0]}({call.params})") if call.flops_per_run else None
    except InputError:
        return None


def prompts_in(log: Sequence[Row]) -> dict[int, int | None]:
    """By line."""
    return {row.line: row.n_prompt for row in log if row.kind == "pp"}


def counts_of(row: Row, prompts: Mapping[int, int | None]) -> tuple[int, int, int] | None:
    """n_prompt, n_gen and depth. llama-cli gives no depth, but generates after the prompt that it has just timed."""
    if row.n_prompt is None or row.n_gen is None:
        return None
    depth = row.depth
    if depth is None and row.kind == "tg":
        depth = prompts.get(row.line - 1) or prompts.get(row.line - 2)
    return row.n_prompt, row.n_gen, depth or 0


def priced_op(op: Op, device: Device, design: str | None, variant: str) -> list[Priced]:
    """A product that this design would not fuse is costed as one plain product."""
    try:
        plan, packed = planned(op, device, design, variant, ())
    except InputError:
        if not (isinstance(op, MulMat) and op.parts):
            raise
        plan, packed = planned(replace(op, parts=()), device, design, variant, ())
    return [Priced(plan, packed, calls=1)]
