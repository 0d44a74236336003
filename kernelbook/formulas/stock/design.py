"""A GPU backend's kernels, under those of a design."""

from functools import lru_cache

from kernelbook.design import MulMat
from kernelbook.design.dispatch import Backend, Habits
from kernelbook.device.device import Device
from kernelbook.formulas.stock.attention import TileAttention, VectorAttention
from kernelbook.formulas.stock.kernel import rules_of
from kernelbook.formulas.stock.others import Gaps, Scan, Small
from kernelbook.formulas.stock.products import Library, Tile, Vector

_KERNELS = [Vector, Tile, Library, VectorAttention, TileAttention, Small, Scan, Gaps]


def _is_gate_and_up(op: MulMat) -> bool:
    return op.tokens == 1 and op.parts == (op.rows // 2,) * 2


@lru_cache(maxsize=16)
def _under(design: Backend, fuses: bool) -> Backend:
    habits = Habits(host_work=True, captures=True)
    if fuses:
        habits = habits._replace(joins=_is_gate_and_up)
    own = [kernel for kernel in design.kernels if not kernel.is_fallback()]
    return Backend(design.name, [*own, *_KERNELS], design.hardware, habits)


def under(design: Backend, device: Device) -> Backend:
    """The design, with the device's backend in place of its plain roofline."""
    return _under(design, rules_of(device).fuses_gate_and_up())
