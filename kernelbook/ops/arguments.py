"""Checks that the ops' entry points share."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kernelbook.errors import InputError


def as_array(name: str, value: Any) -> Any:
    """`value` as a NumPy or JAX array of real numbers."""
    try:
        array = value if isinstance(value, jax.Array) else np.asarray(value)
    except ValueError as error:
        raise InputError(f"{name} is not an array: {error}") from None
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool_)):
        raise InputError(f"{name} must hold real numbers, not {array.dtype}")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())
