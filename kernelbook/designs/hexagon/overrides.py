"""The choices in a Hexagon plan that a user can change. `docs/hexagon.md` describes each."""

from typing import Annotated, Self

from pydantic import Field, PositiveInt

from kernelbook.designs.base import BaseOverrides
from kernelbook.designs.hexagon.hardware import SIDE

_Tiles = Annotated[int, Field(gt=0, multiple_of=SIDE)]
_POLLING_ARCH = 81
CHANGES = ("new_layout", "early_fetch", "q_by_dma", "hold_lock", "workers_poll", "hmx_polls")


class Overrides(BaseOverrides):
    KERNELS = ("hmx-tiled", "hvx-tiled", "hvx-flat", "hmx-pipe", "hmx-seq", "hvx", "cpu")

    # The pull request's changes, one by one.
    new_layout: bool | None = None
    early_fetch: bool | None = None
    q_by_dma: bool | None = None
    hold_lock: bool | None = None
    workers_poll: bool | None = None
    hmx_polls: bool | None = None

    chunk_tokens: _Tiles | None = None
    chunk_rows: _Tiles | None = None
    prep_threads: PositiveInt | None = None
    pipelined: bool | None = None
    depth: Annotated[int, Field(ge=1, le=256)] | None = None
    block_tokens: PositiveInt | None = None
    block_keys: Annotated[int, Field(gt=0, multiple_of=2 * SIDE)] | None = None
    compact_diagonal: bool = False

    place: str | None = None
    wait_dma: bool = True
    wait_hmx: bool = True

    def filled(self, variant: str, arch: int) -> Self:
        """With each of the pull request's changes that was left open as `variant` has it."""
        after, polls = variant == "after", variant == "after" and arch >= _POLLING_ARCH
        stock = dict.fromkeys(CHANGES, after) | {"workers_poll": polls, "hmx_polls": polls or not after}
        return self.model_copy(update={name: value for name, value in stock.items() if getattr(self, name) is None})
