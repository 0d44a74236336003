"""kernelbook's public interface as a set of facts, each one line of text.

A release stores its facts, and every later version must still have them all. A fact stays true when something
is added beside it, so only a removal or a change fails. `tools/store_release.py` stores them.
"""

import contextlib
import functools
import inspect
import io
import json
import re
import shlex
from unittest import mock

import click
import nbformat
import pandas as pd

import kernelbook as kb
from kernelbook import book, cli, descriptors, design, files
from kernelbook.catalogue import HARDWARE, chain_of, load_device
from kernelbook.models import presets
from kernelbook.models.options import KV_TYPES
from kernelbook.models.quants import QUANTS
from kernelbook.reports.notebooks import Notebook
from kernelbook.text import RECORD_KEY

MODULES = {"kb": kb, "book": book, "design": design, "descriptors": descriptors}

# The keys of these are a result's own findings, such as the parameters that its time is spent on.
KEYED_BY_DATA = {"shares", "busy", "peers", "spreads", "missing", "solved", "best"}
# The docs say that these attributes are there, and not what is in them.
OPAQUE = {*KEYED_BY_DATA, "device", "figures", "matrices", "op", "parts", "plans", "best"}
# The default is this machine's number of cores.
SET_BY_THE_MACHINE = {"--jobs"}
# What the guide lists for the classes that a body is given.
MEMBERS = {
    design.Kernel: "refusal solve blocks layout body memories resident defaults batched "
    "declines why remarks check compulsory_bytes MAY_OVERFLOW",
    design.Block: "buffer ring rounds barrier softmax steady launched_with in_the_background",
    design.Ring: "next release released",
    design.Operand: "masked where uncached reshape shape known",
    design.Engine: "wait copy compute fill reduce step",
}


def signature_facts(name, function):
    parameters = [one for one in inspect.signature(function).parameters.values() if one.name != "self"]
    required = []
    for position, parameter in enumerate(parameters):
        if parameter.kind == parameter.VAR_POSITIONAL:
            yield f"{name} takes any arguments from position {position}"
            continue
        if parameter.kind == parameter.VAR_KEYWORD:
            yield f"{name} takes any keywords"
            continue
        if parameter.kind != parameter.KEYWORD_ONLY:
            yield f"{name} takes {parameter.name} at position {position}"
        if parameter.default is parameter.empty:
            required.append(parameter.name)
        else:
            yield f"{name} takes {parameter.name}={parameter.default!r}"
    # A call that gives the next arguments as well works too, so one that was required may become optional.
    optional = [one.name for one in parameters if one.kind == one.POSITIONAL_OR_KEYWORD and one.name not in required]
    for count in range(len(optional) + 1):
        yield f"{name} requires ({', '.join(required + optional[:count])})"


def name_facts():
    """What can be imported, and how it is called."""
    for prefix, module in (MODULES | {"book.plots": book.plots}).items():
        for name in module.__all__:
            value = getattr(module, name)
            yield f"{prefix}.{name} exists"
            if inspect.isclass(value) and issubclass(value, Exception):
                yield from (f"{prefix}.{name} is a {base.__name__}" for base in value.__mro__[1:])
            elif callable(value):
                yield from signature_facts(f"{prefix}.{name}", value)
            elif isinstance(value, dict):
                yield from (f"{prefix}.{name} has {key!r}" for key in value)


def member_facts():
    for cls, names in MEMBERS.items():
        for name in filter(functools.partial(hasattr, cls), names.split()):
            yield f"design.{cls.__name__}.{name} exists"
            if inspect.isfunction(getattr(cls, name)):
                yield from signature_facts(f"design.{cls.__name__}.{name}", getattr(cls, name))


def flag_facts():
    """The commands, with their arguments and options."""
    for name, command in cli.app.commands.items():
        arguments = [one for one in command.params if isinstance(one, click.Argument)]
        for position, argument in enumerate(arguments):
            count = "any number of values" if argument.nargs < 0 else "a value"
            yield f"kernelbook {name} takes {count} at position {position}"
        for option in (one for one in command.params if isinstance(one, click.Option)):
            yield from option_facts(f"kernelbook {name}", option)
        required = [one.opts[-1] for one in command.params if one.required]
        yield f"kernelbook {name} requires ({', '.join(required)})"
    for option in cli.app.params:
        yield from option_facts("kernelbook", option)


def option_facts(command, option):
    default = option.to_info_dict()["default"]
    if isinstance(default, list | tuple):
        default = ",".join(map(str, default))
    for flag in option.opts:
        yield f"{command} {flag} takes {0 if option.is_flag else option.nargs} value(s)"
        if option.multiple:
            yield f"{command} {flag} may be repeated"
        if flag not in SET_BY_THE_MACHINE:
            yield f"{command} {flag} defaults to {default or 'nothing'}"


def choice_facts():
    """The names that arguments take as their values."""
    for name in HARDWARE:
        yield from (f"design {name} has the kernel {kernel}" for kernel in chain_of(name).kernel_names)
        yield f"design {name} takes kernel=None"
        for override, choice in chain_of(name).choices.items():
            yield f"design {name} takes {override}={choice.default!r}"
    for name in files.bundled("data/devices", ".toml"):
        for parameter, figure in load_device(name).figures.items():
            yield f"device {name} has {parameter} in {figure.unit}"
    yield from (f"model {name} is a preset" for name in presets.paths())
    yield from (f"quant takes {name}" for name in QUANTS)
    yield from (f"kv_type takes {name}" for name in KV_TYPES)
    for name, path in files.bundled("notebooks", ".ipynb").items():
        for parameter, default in Notebook.read(path).defaults.items():
            yield f"notebook {name} takes {parameter}={default!r}"


def declared_facts():
    """All that can be learnt without running anything."""
    return {*name_facts(), *member_facts(), *flag_facts(), *choice_facts()}


def result_facts(name, value, public):
    """A result's columns and keys, and those of its attributes that are named in `public`."""
    if isinstance(value, pd.DataFrame):
        yield from (f"{name} has the column {column!r}" for column in value.columns)
        yield from (f"{name} is indexed by {level!r}" for level in value.index.names if level)
    elif isinstance(value, dict):
        for key, item in value.items():
            if isinstance(key, str):
                yield f"{name} has the key {key!r}"
                if key not in KEYED_BY_DATA:
                    yield from result_facts(f"{name}[{key!r}]", item, public)
    elif type(value) is tuple:
        for position, item in enumerate(value):
            yield from result_facts(f"{name}[{position}]", item, public)
    elif isinstance(value, list):
        for item in value:
            yield from result_facts(f"{name}[i]", item, public)
    if type(value).__module__.startswith("kernelbook."):
        yield from attribute_facts(name, value, public)


def attribute_facts(name, value, public):
    for attribute in sorted(public.intersection(dir(value))):
        member = getattr(value, attribute)
        yield f"{name}.{attribute} exists"
        if inspect.ismethod(member):
            yield from signature_facts(f"{name}.{attribute}", member)
        elif attribute not in OPAQUE or isinstance(member, list):
            yield from result_facts(f"{name}.{attribute}", member, public)


def attributes_in(facts):
    """The attributes that stored facts speak of."""
    return set(re.findall(r"\.(\w+) exists$", "\n".join(facts), re.MULTILINE))


def call_facts(call, public):
    """Of a command that prints JSON or CSV, or of a Python expression. Both run in the root of the checkout."""
    with contextlib.chdir(files.ROOT):
        if not call.startswith("kernelbook "):
            return set(result_facts("result", eval(call, dict(MODULES)), public))
        with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
            cli.app.main(shlex.split(call)[1:], standalone_mode=False)
    printed.seek(0)
    result = pd.read_csv(printed) if "--csv" in call else json.load(printed)
    return set(result_facts("result", result, public))


def notebook_facts(path, public):
    """Run a notebook's code. Gives what the functions of `book` returned to it, and the fields of its report."""
    facts = set()

    def watched(name, function):
        @functools.wraps(function)
        def call(*arguments, **options):
            result = function(*arguments, **options)
            facts.update(result_facts(f"{name}()", result, public))
            return result

        return call

    def display(*shown, metadata=None, **options):
        facts.update(result_facts("report", (metadata or {}).get(RECORD_KEY), public))

    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch("kernelbook.book.page.display", display))
        for prefix, module in {"book": book, "plots": book.plots}.items():
            for name in module.__all__:
                if inspect.isfunction(getattr(module, name)):
                    function = watched(f"{prefix}.{name}", getattr(module, name))
                    patches.enter_context(mock.patch.object(module, name, function))
        exec(compile(path.read_text(encoding="utf-8"), path, "exec"), {"__name__": "__main__"})
    return facts


def report_facts(name):
    """The fields of a bundled notebook's report, from its stored outputs. nbval holds those to what it gives."""
    cells = nbformat.read(files.bundled("notebooks", ".ipynb")[name], 4).cells
    outputs = (output for cell in cells for output in cell.get("outputs", ()))
    recorded = (output.get("metadata", {}).get(RECORD_KEY) for output in outputs)
    return {fact for record in recorded for fact in result_facts("report", json.loads(json.dumps(record)), set())}
