"""Products of one activation that the backend does not fuse: they run one after another, as ops of their own."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from kernelbook.cost.checker import Finding
from kernelbook.cost.steps import Pipeline, Step
from kernelbook.designs.base import Plan
from kernelbook.display import Section
from kernelbook.shapes import MulMat


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Unfused(Plan):
    """Its buffers are those of the product that needs the most."""

    op: MulMat
    products: tuple[Plan, ...]

    def sizes(self) -> dict[str, Any]:
        """The choices on which the products agree."""
        choices = [product.choices() for product in self.products]
        chosen = {name: value for own in choices for name, value in own.items()}
        return {name: value for name, value in chosen.items() if all(own.get(name, value) == value for own in choices)}

    def remarks(self) -> list[Section]:
        return [("Runs as", f"{product.op} on {product.kernel}") for product in self.products]

    def check(self) -> list[Finding]:
        return list(dict.fromkeys(finding for product in self.products for finding in product.check()))

    def add_steps(self, pipeline: Pipeline) -> None:
        """A step is `at` the number of its product, and then at its place in that."""
        pipeline.overhead = {}
        for number, product in enumerate(self.products):
            pipeline.append(product.pipeline(pipeline.whole), at=number)

    def execute(self, steps: Iterable[Step], *arrays: Any) -> Any:
        import jax.numpy as jnp  # planning does not need it

        from kernelbook.ops.weights import from_bytes, stored_rows

        w, x = arrays
        steps = list(steps)
        edges = np.cumsum([product.op.rows for product in self.products if isinstance(product.op, MulMat)])
        results = []
        for number, rows in enumerate(np.split(stored_rows(w), edges[:-1], axis=-2)):
            own = [step._replace(at=step.at[1:]) for step in steps if step.at[:1] == (number,)]
            weight = from_bytes(rows, w.type, (*rows.shape[:-1], self.op.k))
            results.append(self.products[number].execute(own, weight, x))
        return jnp.concatenate(results, axis=-1)
