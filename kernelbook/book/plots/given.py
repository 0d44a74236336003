"""What several plots take: plans by label, and tables of the two sides of a change."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from kernelbook.design.plan import Plan, require_plan
from kernelbook.errors import InputError


def plans_in(given: Any) -> Mapping[str, Plan]:
    if not isinstance(given, Mapping) or not given:
        raise InputError('give the plans as a dict by label, such as {"mine": plan}')
    for plan in given.values():
        require_plan(plan)
    return given


def is_in_seconds(sides: pd.DataFrame) -> bool:
    """Or else in tokens per second."""
    return "unit" in sides and (sides["unit"] == "s").all()
