"""The choices in an AIE plan that a user can change. `docs/aie.md` describes each."""

from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from kernelbook.designs.base import BaseOverrides


class Overrides(BaseOverrides):
    KERNELS = ("unrolled", "coalesced")
    DISPATCH = frozenset({"kernel", "rule"})

    rule: Literal["pr", "hardware"] = "pr"
    columns: PositiveInt | None = None
    tile_in: PositiveInt | None = None
    tile_out: PositiveInt | None = None
    depth: Annotated[int, Field(ge=1, le=16)] = 2
    charge_descriptors: bool = False

    locks: bool = True
    batch_stride: PositiveInt | None = None
