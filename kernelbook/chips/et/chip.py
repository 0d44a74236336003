"""What all four ET kernels share: the rule that picks a GEMV or a GEMM, and where the weight comes from."""

from kernelbook.chips.et.hardware import LINE
from kernelbook.design.block import Block
from kernelbook.design.kernel import Kernel, choice
from kernelbook.formulas.roofline import f32_refusal
from kernelbook.shapes import MulMat
from kernelbook.sim.steps import Work


class EtKernel(Kernel):
    MAY_OVERFLOW = True

    op: MulMat
    gemv_max_tokens: int | None = choice(least=0, for_dispatch=True)
    slip: bool | None = choice(for_dispatch=True)  # test the wrong dimension, as the backend did before

    def refusal(self) -> str | None:
        return f32_refusal(self.op, "ET")

    @property
    def threshold(self) -> int:
        """The most tokens for which the GEMV is meant."""
        if self.gemv_max_tokens is not None:
            return self.gemv_max_tokens
        return 1 if self.variant == "before" else 2

    @property
    def fits_tiles(self) -> bool:
        return self.op.rows % LINE == 0 and self.op.k % LINE == 0

    def takes_gemv(self) -> bool:
        """The backend's rule. It used to test ne[0], which is k, where it meant ne[1], the tokens."""
        slips = self.variant == "before" if self.slip is None else self.slip
        tested = self.op.k if slips else self.op.tokens
        return tested <= self.threshold or not self.fits_tiles

    def why(self) -> str:
        if not self.fits_tiles:
            return f"the matrix engine needs rows and k in multiples of {LINE}"
        if self.takes_gemv():
            return f"the GEMV takes up to {self.threshold} token(s)"
        if self.op.tokens <= self.threshold:
            return f"the check for decode reads ne[0], which is k={self.op.k}, and not the tokens"
        return f"the matrix engine takes more than {self.threshold} token(s)"

    def resident(self) -> int:
        """Each hart or minion loops over its own work, so there is only one wave."""
        return self.blocks()

    def blocks(self) -> int:
        raise NotImplementedError

    def charge_activations_and_peak(self, block: Block) -> None:
        """The steps carry only the weight's traffic. The other operands and the peak still bound the time."""
        block.in_the_background({"dram_bandwidth": self.op.bytes - self.op.weight_bytes, "peak_rate": self.op.flops})

    def missing_l3(self, first: int, count: int, pieces: int) -> float:
        """How many come from DRAM, of `count` pieces of the weight that are read at once from number `first` on.

        The weight has `pieces` pieces, and is swept again and again. It starts cold, and after the first sweep L3 holds
        as much of it as fits. That is the most that any cache could do; `docs/accuracy.md` gives the evidence.
        """
        distinct = min(count, pieces)
        cold = min(distinct, max(pieces - first, 0))
        return cold + (distinct - cold) * max(1 - self.device.size("l3_size") / self.op.weight_bytes, 0)


def row_traffic(from_dram: float, from_l3: float) -> Work:
    """Of reading along the weight's rows. DRAM gives each pattern of access its own rate, up to its peak."""
    return {"dram_bandwidth": from_dram, "row_bandwidth": from_dram, "l3_bandwidth": from_l3}
