"""Kernels as a user writes them, with public names only. Each has switches that make it wrong in one way."""

from kernelbook.design import Buffer, Engine, Kernel, ceil_div, choice


def tile(number, size):
    return slice(number * size, (number + 1) * size)


def multiply(sums, w, x):
    return sums + x @ w.T


class SplitK(Kernel):
    tile_rows: int = 16
    tile_tokens: int = 4
    tile_k: int = choice(64, least=1)
    depth: int = 2
    splits: int = 1
    waits_for_release: bool = True
    waits_for_load: bool = True
    reduces: bool = True
    masks: bool = True
    rounds_up: bool = True
    uncached: bool = False

    def refusal(self):
        if self.op.weight_type not in ("f32", "f16", "q4_0"):
            return "it takes f32, f16 or Q4_0 weights"

    def blocks(self):
        strips = ceil_div(self.op.rows, self.tile_rows) if self.rounds_up else self.op.rows // self.tile_rows
        return ceil_div(self.op.tokens, self.tile_tokens), strips, self.splits

    def layout(self):
        return [
            Buffer("w", (self.tile_rows, self.tile_k), self.op.weight_type, copies=self.depth),
            Buffer("x", (self.tile_tokens, self.tile_k), copies=self.depth),
            Buffer("sums", (self.tile_tokens, self.tile_rows)),
        ]

    def body(self, block, w, x, y):
        if self.masks:
            w, x = w.masked(), x.masked()
        group, strip, split = block.index
        tokens, rows = tile(group, self.tile_tokens), tile(strip, self.tile_rows)
        w_ring, x_ring, sums = block.ring("w"), block.ring("x"), block.buffer("sums")
        dma, core = Engine(block, "DMA"), Engine(block, "core")
        turns = ceil_div(self.op.k, self.splits * self.tile_k)
        core.fill(sums, 0)
        for turn in block.rounds(turns):
            k = tile(split * turns + turn, self.tile_k)
            w_tile, x_tile = w_ring.next(), x_ring.next()
            if self.waits_for_release:
                dma.wait(w_ring.released)
            dma.copy(w[rows, k], into=w_tile)
            loaded = dma.copy(x[tokens, k], into=x_tile)
            if self.waits_for_load:
                core.wait(loaded)
            w_ring.release(core.compute(multiply, sums, w_tile, x_tile, into=sums))
        result = y[tokens, rows].masked()
        if self.splits > 1 and self.reduces:
            core.reduce(sums, into=result)
        else:
            core.copy(sums, into=result.uncached() if self.uncached else result)
