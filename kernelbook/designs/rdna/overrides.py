"""The choices in an RDNA plan that a user can change. `docs/rdna.md` describes each."""

from typing import Annotated

from pydantic import Field, PositiveInt

from kernelbook.designs.base import BaseOverrides


class Overrides(BaseOverrides):
    KERNELS = ("mmvf", "tall-skinny", "hipblas")
    DISPATCH = frozenset({"kernel", "any_shape"})

    any_shape: bool = False
    hot_weights: bool = False
    hot_activations: bool = True

    tile_tokens: Annotated[int, Field(ge=1, le=64)] | None = None
    depth: Annotated[int, Field(ge=0, le=16)] | None = None
    grid: PositiveInt | None = None
    double_buffered: bool | None = None
    butterfly: bool = False
    generous: bool = False

    wait_staged: bool = True
    wait_consumed: bool = True
