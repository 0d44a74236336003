"""The neighbouring ops that a GPU backend runs as one, in a build of llama.cpp."""

from typing import NamedTuple

from kernelbook.design.graph import Node
from kernelbook.device import builds
from kernelbook.device.device import Device
from kernelbook.formulas.roofline import FEW_TOKENS
from kernelbook.formulas.rules import rules_of
from kernelbook.shapes import MulMat, MulMatId

# By an op and the next, the fusion that runs the second within the first.
_OF_SMALL_OPS = {
    ("rms_norm", "mul"): "norm's weight",
    ("mul", "add"): "norm's sum",
    ("mul", "rope"): "norm's rope",
    ("rope", "set_rows"): "rope's store",
    ("add", "add"): "sums",
    ("soft_max", "argsort"): "router",
    ("argsort", "div"): "router",
}
_JOINED_IN_TILES = ("q4_k", "q5_k", "q6_k", "q8_0", "iq4_xs", "nvfp4")
_TYPICAL = MulMat(4096, 4096, 1, "q4_k")


class Fusions(NamedTuple):
    names: frozenset[str]  # as in `builds.FUSED`
    few_tokens: int  # up to so many, another kernel than the tiles takes a product

    def joins(self, op: MulMat) -> bool:
        if op.parts != (op.rows // 2,) * 2:
            return False
        if op.tokens == 1:
            return "gate and up" in self.names
        is_in_tiles = op.tokens > self.few_tokens and op.weight_type in _JOINED_IN_TILES
        return is_in_tiles and "tiles of gate and up" in self.names

    def takes_in(self, first: Node, second: Node) -> bool:
        (name,) = second.names
        if not isinstance(first.op, MulMat | MulMatId):
            return _OF_SMALL_OPS.get((first.last_name, name)) in self.names
        if name == "glu":
            return len(first.names) == 2
        is_a_sum = name == "add_id" or (name == "add" and not first.takes_in)
        return is_a_sum and first.op.tokens == 1 and "product's sum" in self.names


def fusions_of(device: Device) -> Fusions:
    build = builds.build_of(device)
    names = frozenset(name for name, since in builds.FUSED[str(device.backend)].items() if build >= since)
    return Fusions(names, max(rules_of(device).few_rows(_TYPICAL), default=FEW_TOKENS))
