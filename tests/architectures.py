"""How far each architecture agrees with llama.cpp. Run as a script, it rewrites its part of docs/estimates.md."""

import re
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import oracle

from kernelbook import InputError
from kernelbook.models.config import read_config
from kernelbook.models.converter import from_config
from kernelbook.models.gguf_model import from_gguf
from kernelbook.models.quants import quantised

PAGE = Path(__file__).parents[1] / "docs" / "estimates.md"
START, END = "<!-- tests/architectures.py -->", "<!-- end -->"


class Errors(NamedTuple):
    """The worst of each kind, as a share of llama.cpp's figure."""

    flops: float = 0
    shapes: float = 0  # the FLOPs in matmuls of a shape that only one side has
    attention: float = 0  # the calls whose shape or features differ
    cache: float = 0
    size: float = 0

    @property
    def are_small(self):
        return max(self.flops, self.shapes, self.attention) <= 0.005 and max(self.cache, self.size) <= 0.01


def worst(errors):
    return Errors(*map(max, zip(Errors(), *errors, strict=True)))


def _relative(ours, theirs):
    return abs(ours - theirs) / max(theirs, 1)


def _unmatched(ours, theirs, weight):
    """The share of two counts of calls that only one of them has."""
    ours, theirs = Counter(ours), Counter(theirs)
    extra, lacking = (sum(weight(op) * calls for op, calls in one.items()) for one in (ours - theirs, theirs - ours))
    return max(extra, lacking) / max(sum(weight(op) * calls for op, calls in theirs.items()), 1)


def _flops(shape):
    rows, k, columns = map(int, shape.split("x"))
    return 2 * rows * k * columns


def _run_errors(model, scenario, recorded):
    modelled = oracle.modelled(model, oracle.SCENARIOS[scenario])
    yield Errors(cache=_relative(modelled["cache"], recorded["cache"]))
    for phase in ("prompt", "decode"):
        ours, theirs = modelled[phase], recorded[phase]
        yield Errors(flops=_relative(ours["flops"], theirs["flops"]))
        yield Errors(attention=_unmatched(ours["attention"], theirs["attention"], lambda _: 1))
        if "matmuls" in theirs:
            yield Errors(shapes=_unmatched(ours["matmuls"], theirs["matmuls"], _flops))


def errors_of(model, record):
    errors = [one for scenario, run in record["runs"].items() for one in _run_errors(model, scenario, run)]
    errors += [Errors(size=_relative(quantised(model, mix).bytes, size)) for mix, size in record["sizes"].items()]
    return worst(errors)


def read(record, variant=None):
    return from_gguf(Path(record["name"]), oracle.header(record, variant))


class Verdict(NamedTuple):
    architecture: str
    refusal: str = ""
    is_warned: bool = False
    errors: Errors = Errors()


@cache
def verdict(kind, name):
    """On the header of one record, with all its variants."""
    record = oracle.records(kind)[name]
    architecture = record["keys"]["general.architecture"]
    try:
        model = read(record)
    except InputError as error:
        return Verdict(architecture, refusal=str(error))
    errors = [errors_of(model, record)]
    for variant, run in record["variants"].items():
        with suppress(InputError):  # a refusal is not silent
            errors += _run_errors(read(record, variant), "deep", run)
    return Verdict(architecture, is_warned=bool(model.assumptions), errors=worst(errors))


def as_its_converter_read_it(path):
    """The recorded files have no multi-token head, nor the keys and values of layers that share a cache."""
    model = from_config(read_config(path), path.stem)
    return replace(model, draft=(), tables=tuple(one for one in model.tables if not one.name.startswith("blk.")))


def verdicts():
    return [verdict(kind, name) for kind in ("tiny", "real") for name in oracle.records(kind)]


def _status(own):
    """Of an architecture, from the verdicts on its headers."""
    read = [one for one in own if not one.refusal]
    if not read:
        return "Refused"
    if any(one.is_warned for one in read):
        agrees = all(one.errors.are_small for one in read)
        return "Warned of, though its tiny model agrees" if agrees else "Warned of, and differs"
    architecture = own[0].architecture
    is_read_from_a_config = any(one["keys"]["general.architecture"] == architecture for one in _real_records())
    return "Agrees, from a GGUF file or a config" if is_read_from_a_config else "Agrees, from a GGUF file"


def _real_records():
    return oracle.records("real").values()


def by_status():
    by_architecture = defaultdict(list)
    for one in verdicts():
        by_architecture[one.architecture].append(one)
    names = defaultdict(list)
    for architecture, own in sorted(by_architecture.items()):
        names[_status(own)].append(architecture)
    return {status: names[status] for status in sorted(names, key=lambda one: ("AWR".index(one[0]), -len(one)))}


def markdown():
    agreeing = [one.errors for one in verdicts() if not (one.refusal or one.is_warned)]
    errors = worst(agreeing)
    summary = (
        f"On {len(agreeing)} headers that get no warning, the worst errors are {errors.flops:.2%} in matmul FLOPs, "
        f"{errors.shapes:.2%} in their shapes, {errors.attention:.2%} in attention calls, {errors.cache:.2%} in cache "
        f"and {errors.size:.2%} in file size (measured here)."
    )
    lists = [f"- **{status}:** {', '.join(names)}." for status, names in by_status().items()]
    return "\n\n".join([START, summary, "\n".join(lists), END])


if __name__ == "__main__":
    PAGE.write_text(re.sub(f"{START}.*{END}", markdown(), PAGE.read_text(), flags=re.DOTALL))
