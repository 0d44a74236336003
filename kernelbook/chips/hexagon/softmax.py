"""What the attention kernels' running softmax has in common on HMX and on HVX."""

import jax
import jax.numpy as jnp
import numpy as np

LOG2_E = float(np.log2(np.e))
FLOOR = -10000.0  # where the running maximum starts


@jax.jit
def reciprocal(largest: jax.Array, total: jax.Array, sinks: jax.Array) -> jax.Array:
    """One over each row's sum, its sink included, in base 2. A row that saw nothing gets zero."""
    return jnp.where(total == 0, 0, 1 / (total + jnp.exp2(sinks * LOG2_E - largest)))


def mask_in_f16(mask: np.ndarray, width: int) -> np.ndarray:
    """Rows of a mask, with what lies past their keys hidden."""
    with np.errstate(over="ignore"):
        return np.pad(mask.astype(np.float16), ((0, 0), (0, width - mask.shape[1])), constant_values=-np.inf)
