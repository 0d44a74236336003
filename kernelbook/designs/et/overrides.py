"""The choices in an ET plan that a user can change. `docs/et.md` describes each."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, ValidationInfo, field_validator

from kernelbook.designs.et.hardware import TILE_BYTES
from kernelbook.errors import choose

KERNELS = ("chunked", "striped", "serial", "pipelined")


class Overrides(BaseModel):
    """None leaves a choice to the backend's own rule."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    kernel: Literal["chunked", "striped", "serial", "pipelined"] | None = None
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

    @field_validator("*", mode="before")
    @classmethod
    def _read(cls, value: Any, field: ValidationInfo) -> Any:
        name = str(field.field_name)
        if isinstance(value, bool) and cls.model_fields[name].annotation not in (bool, bool | None):
            raise ValueError(f"is not a switch, so it cannot be {value}")
        return choose("kernel", value, KERNELS) if name == "kernel" and value is not None else value

    def unused(self, used: set[str]) -> tuple[str, ...]:
        dispatch = {"kernel", "gemv_max_tokens", "serial_max_tokens", "slip"}
        return tuple(sorted(self.model_fields_set - dispatch - used))
