"""`kb.compare`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from kernelbook.errors import InputError
from kernelbook.logs.comparison import Comparison, speedups
from kernelbook.logs.rows import Log
from kernelbook.logs.source import Source

if TYPE_CHECKING:
    from kernelbook.catalogue import DeviceLike
    from kernelbook.models.sources import ModelLike


def compare(
    before: Source | Log,
    after: Source | Log | None = None,
    device: "DeviceLike | None" = None,
    model: "ModelLike | None" = None,
    *,
    quant: str | None = None,
    repetitions: int = 5,
    noise: float | None = None,
    by: str | None = None,
    sides: Sequence[str] | None = None,
    join: bool = False,
) -> Comparison:
    """The speedup of each test, from two logs or from two runs in one. `docs/logs.md` has the options."""
    if (model is not None and device is None) or (quant is not None and model is None):
        raise InputError("--model needs --device, and --quant needs --model")
    result = speedups(before, after, repetitions, noise, by, sides, join)
    if device is not None:
        from kernelbook.logs.limits import add_limits  # needs JAX, which the speedups do not

        add_limits(result, device, model, quant)
    return result
