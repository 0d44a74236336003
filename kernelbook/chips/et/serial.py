"""The ET-SoC-1's f32 GEMM, before the pull request that rewrote it (notebook 01). It ran decode too, by mistake.

Hart 0 loads a 16 x 16 tile of each operand, waits, multiplies, and waits again. The load unit transposes the weight's
tile, a panel, on its way in. Hart 1 does nothing, and each tile of 16 tokens loads the whole weight for itself.
"""

from kernelbook.chips.et.gemm import L1, Gemm, MatrixHart, Round, tensor_work, transposed
from kernelbook.chips.et.hardware import REGISTERS, TILE, TILE_BYTES, minions
from kernelbook.design.block import Block
from kernelbook.design.kernel import choice
from kernelbook.shapes import ceil_div
from kernelbook.sim.buffers import Buffer, Memory, Part
from kernelbook.sim.operands import Operand


class Serial(Gemm):
    HARTS = 1

    def solve(self) -> None:
        self.group = 1
        self.split_k(most=ceil_div(minions(self.device), self.units))

    def memories(self) -> list[Memory]:
        return [Memory(L1, self.device.size("l1_scratchpad")), Memory(REGISTERS, TILE_BYTES)]

    def layout(self) -> list[Buffer]:
        return [
            Buffer("sums", TILE, memory=REGISTERS),
            Buffer("activation", TILE, copies=1, memory=L1),
            Buffer("panel", TILE, memory=L1),
        ]

    def body(self, block: Block, w: Operand, x: Operand, y: Operand) -> None:
        self.charge_activations_and_peak(block)
        hart0 = Hart0(block, self.k_split)
        activation, panel = block.buffer("activation 0"), block.buffer("panel")
        rounds = self.rounds()
        for round in block.steady(rounds):
            unit = self.unit(block, round, w, x, y)
            hart0.clear()
            for number in block.steady(self.panels, looks_back=0):
                loaded = hart0.load_tiles(
                    unit.activation(0, number), unit.panel(number), rounds[round], activation, panel
                )
                hart0.wait(loaded)
                hart0.multiply(activation, panel, tensor_work(rounds[round].tokens))
            hart0.finish(into=unit.result(0))

    # The new kernel is slower at 100 tokens (0.88x, published). This keeps the old one for up to so many tokens.
    serial_max_tokens: int = choice(0, least=0, for_dispatch=True)

    @property
    def is_kept(self) -> bool:
        return self.threshold < self.op.tokens <= self.serial_max_tokens

    def declines(self) -> str | None:
        return None if self.variant == "before" or self.is_kept else "the pipelined kernel has replaced it"

    def why(self) -> str:
        return (
            f"the serial matrix kernel takes up to {self.serial_max_tokens} tokens" if self.is_kept else super().why()
        )


class Hart0(MatrixHart):
    def load_tiles(self, x: Operand, w: Operand, round: Round, activation: Part, panel: Part) -> int:
        """Nothing keeps the minions in step, so those that need the same panel each load it."""
        traffic = {"dram_bandwidth": round.from_dram, "l3_bandwidth": round.from_l3}
        traffic |= {"tile_bandwidth": round.first_reads, "reread_bandwidth": round.rereads}
        self.load_unit.wait(self.last)
        return self.load_unit.step(
            "load tiles",
            {"tile_load_dram" if round.from_dram else "tile_load_l3": 1},
            traffic=traffic,
            does=lambda x, w: (x, transposed(w)),
            reads=[x, w],
            writes=[activation, panel],
        )
