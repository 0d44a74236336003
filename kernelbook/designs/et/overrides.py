"""The choices in an ET plan that a user can change. `docs/et.md` describes each."""

from typing import Annotated, ClassVar

from pydantic import Field, NonNegativeInt, PositiveInt

from kernelbook.designs.base import BaseOverrides
from kernelbook.designs.et.hardware import TILE_BYTES


class Overrides(BaseOverrides):
    KERNELS = ("chunked", "striped", "serial", "pipelined")
    DISPATCH: ClassVar = {"kernel", "gemv_max_tokens", "serial_max_tokens", "slip"}

    gemv_max_tokens: NonNegativeInt | None = None
    serial_max_tokens: NonNegativeInt = 0
    slip: bool | None = None

    prefetch: bool = True
    stage: bool | None = None
    atomic_store: bool = True
    wait_staged: bool = True

    k_split: PositiveInt | None = None
    window: PositiveInt | None = None
    buffer_depth: Annotated[int, Field(ge=1, le=64)] = 2
    reuse: PositiveInt = 32
    window_stride: Annotated[int, Field(ge=0, multiple_of=TILE_BYTES)] | None = None
    wait_ready: bool = True
    wait_consumed: bool = True
