"""Choosing between a tuned kernel and XLA, and lending the kernel XLA's derivatives."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from kernelbook.errors import InputError, choose


def implementation_of(op: str, name: str, has_gpu: bool = False) -> str:
    """The implementation that `name` spells, if `op` has it."""
    name = choose("implementation", name, ["auto", "xla", "cpu", "gpu"])
    if name == "gpu" and not has_gpu:
        raise InputError(f'{op} has no "gpu" kernel; implementation="xla" runs on a GPU')
    return name


def cpu_kernels(implementation: str, refusal: str | None = None) -> ModuleType | None:
    """The tuned ops, if they are to run. `refusal` is why they cannot take this input, if they cannot."""
    if implementation == "xla":
        return None
    from kernelbook.ops.cpu import bridge, dispatch  # Numba is slow to import

    refusal = refusal or bridge.refusal()
    if refusal and implementation == "cpu":
        raise InputError(f'implementation="cpu" cannot run here: {refusal}')
    return None if refusal else dispatch


def differentiable(tuned: Callable[..., jax.Array], plain: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """`tuned`, with the derivatives of `plain`, which computes the same."""
    function = jax.custom_jvp(tuned)

    def derivative(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
        (leaves, tree), changes = jax.tree.flatten(primals), jax.tree.leaves(tangents)
        moving = [number for number, change in enumerate(changes) if not isinstance(change, SymbolicZero)]

        def of_moving(*values: jax.Array) -> jax.Array:
            merged = dict(enumerate(leaves)) | dict(zip(moving, values, strict=True))
            return plain(*jax.tree.unflatten(tree, merged.values()))

        return function(*primals), jax.jvp(of_moving, [leaves[n] for n in moving], [changes[n] for n in moving])[1]

    function.defjvp(derivative, symbolic_zeros=True)
    return function
