"""The operations in a traced function."""

from collections.abc import Iterator
from math import prod

from jax.extend import core

from kernelbook.errors import InputError

# These only say where values are, which a compiler folds into the addresses of the operations around them.
_FREE = {
    "broadcast_in_dim", "concatenate", "copy", "dynamic_slice", "iota", "reshape", "rev", "slice", "split", "squeeze",
    "stop_gradient", "transpose",
}  # fmt: skip


def count_operations(jaxpr: core.Jaxpr) -> int:
    """Two for each multiply-add of a matmul, and one for each value that anything else gives or sums."""
    total = 0
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        sizes = [prod(getattr(variable.aval, "shape", ())) for variable in (*equation.invars, *equation.outvars)]
        inner = [count_operations(called) for called in core.jaxprs_in_params(equation.params)]
        if name == "while":
            raise InputError(
                "the rounds of a while loop cannot be counted: use a fixed length, or in a compute give flops="
            )
        if name.startswith(("scatter", "dynamic_update")):
            total += sizes[2 if name.startswith("scatter") else 1]
        elif inner:
            total += max(inner) * equation.params.get("length", 1)
        elif name == "dot_general":
            (summed, _), _ = equation.params["dimension_numbers"]
            shape = getattr(equation.invars[0].aval, "shape", ())
            total += 2 * sizes[-1] * prod(shape[axis] for axis in summed)
        elif name.startswith(("reduce", "arg", "cum", "top_k")):
            total += sizes[0]
        elif name not in _FREE:
            total += sizes[-1]
    return total


def equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    """With those of the functions that it calls."""
    for equation in jaxpr.eqns:
        yield equation
        for called in core.jaxprs_in_params(equation.params):
            yield from equations(called)
