"""Whether this JAX has what the GPU kernels are written in. Ask before importing them."""

from importlib import import_module

import jax


def backend_refusal() -> str | None:
    """Why this JAX cannot so much as trace the kernels, if it cannot."""
    try:
        import_module("jax.experimental.pallas.triton")
    except ImportError:
        return (
            f"the kernels need Pallas's Triton backend, which JAX {jax.__version__} lacks and JAX 0.10.2 has. "
            'implementation="xla" runs on any GPU'
        )
    return None
