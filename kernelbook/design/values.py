"""Values as a device's memories hold them: plain numbers, or a block format's rows of bytes."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from kernelbook.errors import InputError
from kernelbook.formats import FORMATS, BlockFormat
from kernelbook.ops import blocks
from kernelbook.sim.buffers import is_in_blocks

DTYPES = {"f32": np.float32, "f16": np.float16, "bf16": jnp.bfloat16, "i32": np.int32, "i16": np.int16, "i8": np.int8}
TYPE_NAMES = {np.dtype(dtype): name for name, dtype in DTYPES.items()}


def can_be_run(type: str) -> bool:
    return type in DTYPES or type in FORMATS


def format_of(type: str) -> BlockFormat:
    if type not in FORMATS:
        raise InputError(f"{type} can be costed but not run")
    return FORMATS[type]


def _fields(stored: Any, format: BlockFormat) -> blocks.Fields:
    return blocks.split(stored.reshape(*stored.shape[:-1], -1, format.bytes), format)


def decoded(stored: Any, type: str) -> Any:
    if not is_in_blocks(type):
        return stored
    format = format_of(type)
    return blocks.decoded(_fields(jnp.asarray(stored), format), format).reshape(*stored.shape[:-1], -1)


def coded(stored: Any, type: str) -> blocks.Coded:
    format = format_of(type)
    return blocks.coded(_fields(stored, format), format)


def encoded(values: Any, type: str) -> np.ndarray:
    """Rounded to the type."""
    if not is_in_blocks(type):
        with np.errstate(over="ignore", invalid="ignore"):
            return np.asarray(values).astype(DTYPES[type])
    format = format_of(type)
    values = np.asarray(values, np.float32)
    in_blocks = values.reshape(-1, format.values)
    stored = blocks.joined(blocks.encoded(np.nan_to_num(in_blocks), format), format)
    stored[~np.isfinite(in_blocks).all(axis=1)] = 0xFF  # a scale that is not finite, so that the fault still shows
    return stored.reshape(*values.shape[:-1], -1)
