"""Products of one activation that the backend does not fuse: they run one after another, as ops of their own."""

from dataclasses import replace
from typing import Any

from kernelbook.chips.hexagon.npu import HexagonKernel
from kernelbook.chips.hexagon.support import FEW_TOKENS, joins, may_fuse
from kernelbook.design import Block, Buffer, Kernel, MulMat, Operand
from kernelbook.display import Section
from kernelbook.errors import InputError
from kernelbook.shapes import Op
from kernelbook.sim.steps import Pipeline


class NotFused(HexagonKernel):
    op: MulMat
    products: tuple[Kernel, ...]

    @classmethod
    def applies(cls, op: Op) -> bool:
        return isinstance(op, MulMat) and bool(op.parts)

    @classmethod
    def unsupported(cls, op: Op, is_named: bool) -> None:
        return None

    def solve(self) -> None:
        """Two neighbours of three may still pair up."""
        if not may_fuse(self.op):
            raise InputError(f"the backend fuses only two or three quantised products of up to {FEW_TOKENS} tokens")
        if not joins(self.op):
            self.refused = ()  # no kernel was asked to take them together
        parts = self.op.parts
        groups: list[tuple[int, ...]] = [(rows,) for rows in parts]
        for first in (0, 1) if len(parts) == 3 else ():
            pair = parts[first : first + 2]
            if not isinstance(self._planned(pair), NotFused):
                groups[first : first + 2] = [pair]
                break
        self.products = tuple(map(self._planned, groups))

    def _planned(self, parts: tuple[int, ...]) -> Kernel:
        return self.request.plan(replace(self.op, rows=sum(parts), parts=parts if len(parts) > 1 else ()))

    def why(self) -> str:
        if joins(self.op):
            return "the products do not fit in VTCM together"
        return "the backend fuses a pair, or K and V with Q, only if the two have equal rows"

    def layout(self) -> tuple[Buffer, ...]:
        """That of the product that needs the most."""
        return max(self.products, key=lambda product: product.local_bytes).buffers

    def all_buffers(self) -> list[Buffer]:
        return [buffer for product in self.products for buffer in product.buffers]

    def body(self, block: Block, w: Operand, x: Operand, y: Operand) -> None:
        block.launched_with({})
        first = 0
        for product in self.products:
            assert isinstance(product.op, MulMat)
            rows = slice(first, first + product.op.rows)
            first = rows.stop
            own = Pipeline(block.pipeline.whole, overhead={"launch": 1}, is_timed=block.pipeline.is_timed)
            product.add_steps(own, [w[:, rows], x, y[:, :, rows]], None)
            block.pipeline.append(own)

    def choices(self) -> dict[str, Any]:
        """Those on which the products agree."""
        choices = [product.choices() for product in self.products]
        chosen = {name: value for own in choices for name, value in own.items()}
        return {name: value for name, value in chosen.items() if all(own.get(name, value) == value for own in choices)}

    def identity(self) -> tuple[Any, ...]:
        return *super().identity(), *self.products

    def remarks(self) -> list[Section]:
        return [("Runs as", f"{product.op} on {product.kernel}") for product in self.products]
