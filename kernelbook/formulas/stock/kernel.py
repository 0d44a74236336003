"""What the stock kernels share. Each is one step, whose time is the sum of its costs."""

from functools import cached_property, lru_cache
from typing import Any, NoReturn

from kernelbook.design import Block, Engine, Kernel, Memory
from kernelbook.design.plan import FALLBACK
from kernelbook.device import assumed
from kernelbook.device.common import Constants, common
from kernelbook.device.device import Device
from kernelbook.errors import InputError
from kernelbook.formulas.stock.cuda import Cuda
from kernelbook.formulas.stock.metal import Metal
from kernelbook.formulas.stock.rocm import Rocm
from kernelbook.formulas.stock.rules import Rules
from kernelbook.formulas.stock.vulkan import Vulkan

RULES: dict[str, type[Rules]] = {"cuda": Cuda, "rocm": Rocm, "vulkan": Vulkan, "metal": Metal}

Costs = dict[str, float]  # amounts of work, by parameter


@lru_cache(maxsize=256)
def rules_of(device: Device) -> Rules:
    return RULES[str(device.backend)](device)


def launches(count: float) -> Costs:
    """Of further kernels, which an op runs beside its own."""
    return {"enqueue": count}


class StockKernel(Kernel):
    batched = True
    ROUGH = "a sum of costs that are fitted to whole models' rates"
    LABEL = ""  # its name in the backend. As a plan it is called "roofline", like any that no design models

    def solve(self) -> None:
        """A design's reason for not modelling the op becomes this plan's own."""
        causes = [reason for kernel, reason in self.refused if kernel != FALLBACK]
        self._cause = causes[-1] if causes else ""
        self.refused = ()

    def __init_subclass__(cls) -> None:
        cls.name = FALLBACK
        super().__init_subclass__()

    def why(self) -> str:
        return "; ".join(
            filter(None, [self._cause, f"the {self.device.backend} backend picks its {self.LABEL} kernel"])
        )

    def backend_kernel(self) -> str:
        return self.LABEL

    def memories(self) -> list[Memory]:
        return [Memory("no memory", 0)]

    def costs(self) -> Costs:
        """Its work, by parameter, whatever the speed of this build's kernels."""
        raise NotImplementedError

    def least_traffic(self) -> Costs:
        """No fitted parameter can take it past the chip's peaks."""
        return {}

    def body(self, block: Block, *operands: Any) -> None:
        Engine(block, "chip").step("op", self.costs(), traffic=self.least_traffic(), does=self._refuse_to_run)

    def _refuse_to_run(self) -> NoReturn:
        raise InputError(f"there is no device kernel to run: {self.reason}")

    @cached_property
    def rules(self) -> Rules:
        return rules_of(self.device)

    @property
    def constants(self) -> Constants:
        return common().constants

    def size(self, name: str) -> int:
        """`workers` or `cache_size`, which a device may have under another name or leave out."""
        if name in self.device.figures:
            return self.device.size(name)
        known: Any = self.request.hardware.equivalents(self.device).get(name)
        return known or int(assumed.for_engines(self.device, ())[name].base)

    def missed(self, size: int) -> float:
        """Of an operand that is read again, the share that the cache has lost."""
        return max(1 - self.constants.usable_cache * self.size("cache_size") / size, 0)

    def streamed(self, size: int) -> Costs:
        """Of activations, which the op before left in the cache in so far as they fit."""
        hits = min(size, self.size("cache_size"))
        return {"hit_bandwidth": hits, "small_op_bandwidth": size - hits}


def added(*costs: Costs) -> Costs:
    total: Costs = {}
    for one in costs:
        for name, amount in one.items():
            total[name] = total.get(name, 0) + amount
    return total
