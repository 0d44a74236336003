"""The products within a traced function, and the arguments that their two sides are read from."""

from collections.abc import Collection, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
from jax.extend import core

from kernelbook.design.tiling import Factor, Product, Products

_KEEP_A_SUM = {
    "broadcast_in_dim", "convert_element_type", "reduce_sum", "reshape", "slice", "split", "squeeze", "transpose",
    "unstack",
}  # fmt: skip
_MOVE_VALUES = ("transpose", "rev", "cum", "sort", "gather", "scatter", "dynamic", "dot_general", "pad", "conv_")


class _Read(NamedTuple):
    """Values that are made one by one from an argument's."""

    argument: int
    axes: tuple[int | None, ...]  # of the argument, for each of theirs


class _Made(NamedTuple):
    """Values that come from a product."""

    product: int
    is_only_summed: bool


_Source = _Read | _Made | None


def _shape(variable: Any) -> tuple[int, ...]:
    return getattr(variable.aval, "shape", ())


def products_of(jaxpr: core.Jaxpr, coded: Collection[int]) -> Products:
    """An argument that is `coded` is three inputs: its codes, with their last axis cut in two, scales and minimums."""
    sources: list[_Source] = []
    inputs: list[frozenset[int]] = []
    for number in range(len(jaxpr.invars) - 2 * len(coded)):
        axes = tuple(range(len(_shape(jaxpr.invars[len(sources)]))))
        own: list[_Source] = [_Read(number, axes)]
        if number in coded:
            own = [_Read(number, (*axes[:-1], axes[-2])), None, None]
        sources += own
        inputs += [frozenset([number])] * len(own)
    finder = _Finder()
    finder.follow(jaxpr, sources, 1)
    mixed: set[int] = set()
    _follow_values(jaxpr, inputs, mixed)
    products = tuple(one for one in finder.products if one.height * one.width * one.depth * one.times)
    return Products(products, finder.folded, frozenset(mixed))


def _follow_values(jaxpr: core.Jaxpr, given: Sequence[frozenset[int]], mixed: set[int]) -> None:
    """`given` has the arguments behind each input. Those whose values leave their places are added to `mixed`."""
    known: dict[Any, frozenset[int]] = dict(zip(reversed(jaxpr.invars), reversed(given), strict=False))

    def behind(variables: Sequence[Any]) -> list[frozenset[int]]:
        return [frozenset() if isinstance(one, core.Literal) else known.get(one, frozenset()) for one in variables]

    for equation in jaxpr.eqns:
        name, inputs = equation.primitive.name, behind(equation.invars)
        called = list(core.jaxprs_in_params(equation.params))
        for inner in called:
            _follow_values(inner, inputs, mixed)
        for variable, arguments in zip(equation.invars, inputs, strict=True):
            is_elementwise = _shape(variable) == _shape(equation.outvars[0]) and not name.startswith(_MOVE_VALUES)
            if not (is_elementwise or (called and name != "scan")):
                mixed |= arguments
        known.update(dict.fromkeys(equation.outvars, frozenset().union(*inputs)))


class _Finder:
    def __init__(self) -> None:
        self.products: list[Product] = []
        self.folded = 0.0

    def follow(self, jaxpr: core.Jaxpr, given: Sequence[_Source], times: int) -> list[_Source]:
        """From the sources of its inputs to those of its results. A branch has one input fewer than its `cond`."""
        known: dict[Any, _Source] = dict(zip(reversed(jaxpr.invars), reversed(given), strict=False))

        def source_of(variable: Any) -> _Source:
            source = None if isinstance(variable, core.Literal) else known.get(variable)
            if isinstance(source, _Read):  # a scan takes the first axis away
                return source._replace(axes=source.axes[len(source.axes) - len(_shape(variable)) :])
            return source

        for equation in jaxpr.eqns:
            sources = [source_of(variable) for variable in equation.invars]
            called = list(core.jaxprs_in_params(equation.params))
            if called:
                results = self.follow(called[-1], sources, times * equation.params.get("length", 1))
                results = [
                    _fitted(source, len(_shape(one))) for source, one in zip(results, equation.outvars, strict=False)
                ]
            else:
                results = [self._result(equation, sources, times)] * len(equation.outvars)
            known.update(zip(equation.outvars, results, strict=False))
        return [source_of(variable) for variable in jaxpr.outvars]

    def _result(self, equation: core.JaxprEqn, sources: list[_Source], times: int) -> _Source:
        name = equation.primitive.name
        shapes = [_shape(variable) for variable in equation.invars]
        size = prod(_shape(equation.outvars[0]))
        if name == "dot_general":
            summed, batch = equation.params["dimension_numbers"]
            own = [[n for n in range(len(shapes[side])) if n not in (*summed[side], *batch[side])] for side in (0, 1)]
            depth, count = (prod(shapes[0][axis] for axis in axes[0]) for axes in (summed, batch))
            found = self._found(equation, sources, own, depth, count * times)
            if isinstance(first := sources[0], _Read):
                along_k = {first.axes[axis] for axis in summed[0]} - {None}
                groups = prod(shapes[0][axis] for axis in batch[0] if first.axes[axis] in along_k)
                self.products[-1] = self.products[-1]._replace(groups=groups)
            return found
        if name == "mul" and all(isinstance(one, _Read) for one in sources) and all(shapes) and shapes[0] != shapes[1]:
            own = [[n for n, extent in enumerate(shapes[side]) if extent > shapes[1 - side][n]] for side in (0, 1)]
            return self._found(equation, sources, own, prod(map(min, *shapes)), times)
        made = next((one for one in sources if isinstance(one, _Made)), None)
        if name == "convert_element_type" and sources[0]:
            self.folded += size * times
        if made is None:
            return _moved(equation, sources)
        if name == "add" and made.is_only_summed:
            product = self.products[made.product]
            self.folded += size * times * (not product.is_kept)
            self.products[made.product] = product._replace(is_kept=True)
        return made._replace(is_only_summed=made.is_only_summed and name in _KEEP_A_SUM)

    def _found(
        self, equation: core.JaxprEqn, sources: list[_Source], own: list[list[int]], depth: int, count: int
    ) -> _Made:
        factors, extents = [], []
        for variable, source, axes in zip(equation.invars, sources, own, strict=True):
            value = np.dtype(variable.aval.dtype).itemsize  # type: ignore[attr-defined]
            extents.append(prod(_shape(variable)[axis] for axis in axes))
            if isinstance(source, _Read):
                kept = (source.axes[axis] for axis in axes)
                factors.append(Factor(source.argument, tuple(axis for axis in kept if axis is not None), value))
                continue
            factors.append(Factor(None, (), value))
            if source:
                self.products[source.product] = self.products[source.product]._replace(feeds_another=True)
        if not own[0]:  # the result's first axis is then the second side's
            factors.reverse()
            extents.reverse()
        in_f16 = equation.outvars[0].aval.dtype == np.float16  # type: ignore[attr-defined]
        self.products.append(
            Product(factors[0], factors[1], extents[0], extents[1], depth, count, in_f16, False, False)
        )
        self.folded += 2 * prod(extents) * depth * count
        return _Made(len(self.products) - 1, is_only_summed=True)


def _fitted(source: _Source, rank: int) -> _Source:
    """With so many axes. Of those that it had, only the last is taken to stay."""
    if isinstance(source, _Read) and len(source.axes) != rank:
        return source._replace(axes=((None,) * rank + source.axes[-1:])[-rank:] if rank else ())
    return source


def _moved(equation: core.JaxprEqn, sources: list[_Source]) -> _Source:
    """The source of the result of anything but a product: that of its largest input."""
    inputs = [(prod(_shape(variable)), one) for variable, one in zip(equation.invars, sources, strict=True) if one]
    if not inputs:
        return None
    _, source = max(inputs, key=lambda pair: pair[0])
    assert isinstance(source, _Read)
    rank = len(_shape(equation.outvars[0]))
    if equation.primitive.name == "transpose":
        return source._replace(axes=tuple(source.axes[axis] for axis in equation.params["permutation"]))
    if equation.primitive.name == "broadcast_in_dim":
        places = dict(zip(equation.params["broadcast_dimensions"], source.axes, strict=True))
        return source._replace(axes=tuple(map(places.get, range(rank))))
    return _fitted(source, rank)
