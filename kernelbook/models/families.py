"""What is particular to each family of models. `data/families.toml` has the facts, and says what they mean."""

import re
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal

from kernelbook import files
from kernelbook.structured import read_toml


@dataclass(frozen=True)
class Window:
    period: int = 0
    full_first: bool = False
    size: int = 0
    fixed: bool = False
    chunked: bool = False
    only_if_stated: bool = False
    only_with_layers: int = 0

    def size_for(self, stated: int | None, layers: int) -> int:
        """In a model of so many layers whose source states this size, or None. It is 0 if there is no window."""
        if self.only_with_layers not in (0, layers) or stated == 0 or (stated is None and self.only_if_stated):
            return 0
        return self.size if stated is None or self.fixed else stated

    def covers(self, layer: int, period: int | None = None) -> bool:
        """Whether a layer has the window. The source may state another `period` than the family's."""
        period = self.period if period is None else period
        if not period:
            return True
        return layer % period != (0 if self.full_first else period - 1)


@dataclass(frozen=True)
class Family:
    architecture: str
    is_checked: bool = True  # against llama.cpp's graph
    window: Window | None = None
    gelu: bool = False
    softcap: float = 0.0
    alibi: Literal["always", "stated"] | None = None
    partial_layers: bool = False
    dense_beside_experts: bool = False
    finishes_every_token: bool = False
    layers_of_70b: int = 0
    kept_in_q8_0: frozenset[str] = frozenset()
    recurrent: Literal["delta net", "mamba", "convolution"] | None = None
    traits: frozenset[str] = frozenset()
    configs: dict[str, dict[str, Any]] = field(default_factory=dict, compare=False, repr=False)


def _family(architecture: str, facts: dict[str, Any]) -> Family:
    window = Window(**facts["window"]) if "window" in facts else None
    sets = {name: frozenset(facts.get(name, ())) for name in ("kept_in_q8_0", "traits")}
    fields: dict[str, Any] = facts | sets | {"window": window}
    return Family(architecture, **fields)


@cache
def _table() -> dict[str, Any]:
    return read_toml(files.ROOT / "data" / "families.toml")


@cache
def families() -> dict[str, Family]:
    """By llama.cpp's name for the architecture."""
    table: dict[str, Any] = {architecture: {} for architecture in _table()["plain"]} | _table()
    lists = ("plain", "unchecked", "refused", "other_names")
    return {
        architecture: _family(architecture, facts) for architecture, facts in table.items() if architecture not in lists
    }


def family_of(architecture: str) -> Family:
    """One that is not in the table is taken to have all that its tensors suggest."""
    unchecked = Family(architecture, is_checked=False, dense_beside_experts=True)
    return families().get(architecture, unchecked)


@cache
def model_types() -> dict[str, Family]:
    """By the `model_type` of a config."""
    return {model_type: family for family in families().values() for model_type in family.configs}


def defaults_of(model_type: str) -> dict[str, Any]:
    own = model_types()[model_type].configs[model_type]
    return defaults_of(own["like"]) | own if "like" in own else own


@cache
def refusals() -> dict[str, str]:
    """Why an architecture's files are refused."""
    return {architecture: reason for reason, listed in _table()["refused"].items() for architecture in listed}


def _stem(name: str) -> str:
    """What Qwen3_5ForCausalLM and qwen3_5_text have in common."""
    without_task = re.split(r"For[A-Z]|(?:With)?LMHead|Model", name.rpartition(".")[2])[0]
    return re.sub(r"[^a-z\d]", "", without_task.lower()).removesuffix("text")


@cache
def _by_stem() -> dict[str, str]:
    own = {_stem(name): name for name in (*families(), *_table()["unchecked"], *refusals(), *model_types())}
    return own | {_stem(other): name for name, others in _table()["other_names"].items() for other in others}


def known_as(name: str) -> str | None:
    """The model type that a config means by a name or, if none of them is read, llama.cpp's architecture."""
    return _by_stem().get(_stem(name))
