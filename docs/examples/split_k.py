"""A GEMV for a GPU that is known only by its datasheet.

With few rows, it has too few blocks to fill such a chip, unless the blocks also split k among them.
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import kernelbook as kb
from kernelbook.design import Buffer, Engine, Kernel, ceil_div, verify

DATASHEET = """
[chip]
architecture = "ada"

[figures]
peak_rate = "80 TFLOP/s"
matrix_rate = "160 TFLOP/s"
dram_bandwidth = "1000 GB/s"
dram_size = "24 GiB"
workers = "128 count"
cache_size = "64 MiB"
"""


class SplitKGemv(Kernel):
    tile_rows: int = 16
    tile_k: int = 512
    splits: int = 1

    def refusal(self):
        if self.op.tokens > 1:
            return "it takes one token"

    def blocks(self):
        return ceil_div(self.op.rows, self.tile_rows), self.splits

    def layout(self):
        return [Buffer("sums", (self.tile_rows,))]

    def body(self, block, w, x, y):
        strip, split = block.index
        rows = slice(strip * self.tile_rows, (strip + 1) * self.tile_rows)
        turns = ceil_div(self.op.k, self.splits * self.tile_k)
        core, sums = Engine(block, "core"), block.buffer("sums")
        core.fill(sums, 0)
        for turn in block.rounds(turns):
            first = (split * turns + turn) * self.tile_k
            k = slice(first, first + self.tile_k)
            core.compute(lambda sums, w, x: sums + w @ x, sums, w[rows, k].masked(), x[0, k].masked(), into=sums)
        core.reduce(sums, into=y[0, rows].masked())


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        gpu = Path(folder) / "my-gpu.toml"
        gpu.write_text(DATASHEET)
        assert verify(SplitKGemv, gpu, splits=3)
        ranking = kb.tune("MUL_MAT(type_a=f16,m=512,n=1,k=14336)", gpu, SplitKGemv, splits=[1, 2, 4, 8, 16, 32])
    assert ranking.best.splits > 1
    print(ranking)
