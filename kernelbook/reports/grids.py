"""A grid file: notebooks, and for each parameter a value or a list of them."""

import os
from collections.abc import Mapping
from itertools import product
from math import prod
from pathlib import Path

import yaml

from kernelbook import files
from kernelbook.errors import InputError
from kernelbook.models.hub_names import is_remote
from kernelbook.structured import too_deep

MOST_REPORTS = 1000
Axes = Mapping[str, list[str]]


def read_grid(name: str) -> tuple[list[str], Axes]:
    """The notebooks, and the values of each parameter. They stay text, so 06 is no number and `no` no switch."""
    path = files.existing_file("grid", name)
    try:
        root = yaml.compose(files.read_text(path).replace("\xa0", " ").expandtabs(2), yaml.BaseLoader)
    except RecursionError:
        raise too_deep(path) from None
    except yaml.YAMLError as error:
        raise InputError(
            f"{path} is not valid YAML: {' '.join(str(error).replace('<unicode string>', path.name).split())}"
        ) from None
    if not isinstance(root, yaml.MappingNode) or not root.value:
        raise InputError(f"{path} must have lines such as 'notebooks: 06' and 'device: [s25+, s26+]'")
    axes: dict[str, list[str]] = {}
    for key, node in root.value:
        place = f"{path}, line {key.start_mark.line + 1}"
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        if not items or not all(isinstance(item, yaml.ScalarNode) for item in (key, *items)):
            raise InputError(f"{place}: a parameter takes one value or a list of values, with nothing nested")
        parameter = "notebooks" if key.value.lower() == "notebook" else key.value.lower()
        if parameter in axes:
            raise InputError(f"{place}: {key.value} is given twice")
        axes[parameter] = list(dict.fromkeys(_beside(path, item.value) for item in items))
    return axes.pop("notebooks", []), axes


def _beside(grid: Path, value: str) -> str:
    """A path is looked for beside the grid file first. A slip in one must not pass for a Hugging Face name."""
    is_there = ("." in value or "/" in value) and os.path.exists(grid.parent / value)
    is_slip = is_remote(value) and not is_remote(value, grid.parent)
    return str(grid.parent / value) if is_there or is_slip else value


def points(axes: Axes) -> list[dict[str, str]]:
    if (count := prod(map(len, axes.values()))) > MOST_REPORTS:
        raise InputError(f"the grid has {count:,} points, and at most {MOST_REPORTS:,} are run")
    return [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]
