"""Flash decoding: each block attends to a share of the keys, and a second pass combines the shares."""

import jax.numpy as jnp

import kernelbook as kb
from kernelbook.design import Buffer, Engine, FlashAttn, Kernel, Pass, ceil_div, verify

LOWEST = -1e30  # a maximum that starts at minus infinity would give NaN where the mask hides every key


def attend(sums, top, total, q, k, v, mask, keys_left, scale):
    scores = scale * q @ k.astype(jnp.float32).T + mask
    scores = jnp.where(jnp.arange(len(k)) < keys_left, scores, -jnp.inf)
    new_top = jnp.maximum(top, scores.max(axis=1))
    weights, fade = jnp.exp(scores - new_top[:, None]), jnp.exp(top - new_top)
    return sums * fade[:, None] + weights @ v.astype(jnp.float32), new_top, total * fade + weights.sum(axis=1)


def combined(sums, tops, totals, sink):
    top = jnp.maximum(tops.max(), sink)
    fades = jnp.exp(tops - top)
    return fades @ sums / jnp.maximum(fades @ totals + jnp.exp(sink - top), 1e-30)


class FlashDecoding(Kernel):
    op: FlashAttn
    splits: int = 32
    tile_keys: int = 32

    def refusal(self):
        if self.op.tokens > 1 or self.op.max_bias or self.op.logit_softcap:
            return "it takes one token, with no ALiBi or softcap"

    def workspace(self):
        shares = self.op.sequences, self.op.heads, self.splits
        return [Buffer("sums", (*shares, self.op.dv)), Buffer("tops", shares), Buffer("totals", shares)]

    def passes(self):
        op = self.op
        shapes = {"sums": (op.group, op.dv), "top": (op.group,), "total": (op.group,)}
        state = [Buffer(name, shape, memory="registers") for name, shape in shapes.items()]
        split = Pass(self.split, blocks=(op.sequences, op.kv_heads, self.splits), layout=state, threads=128)
        return [split, Pass(self.combine, blocks=(op.sequences, op.heads), threads=128)]

    def split(self, block, q, k, v, mask, sums, tops, totals):
        sequence, head, split = block.index
        heads = slice(head * self.op.group, (head + 1) * self.op.group)
        warps, state = Engine(block, "warps"), tuple(map(block.buffer, ["sums", "top", "total"]))
        turns = ceil_div(self.op.kv, self.splits * self.tile_keys)
        warps.compute(lambda: (0.0, LOWEST, 0.0), into=state, kind="clear")
        for turn in block.rounds(turns):
            first = (split * turns + turn) * self.tile_keys
            keys = slice(first, first + self.tile_keys)
            cache = k[sequence, head, keys].masked(), v[sequence, head, keys].masked()
            tiles = q[sequence, heads, 0], *cache, mask[sequence, heads, 0, keys].masked()
            warps.compute(attend, *state, *tiles, self.op.kv - first, block.softmax.scale, into=state)
        for own, shared in zip(state, (sums, tops, totals), strict=True):
            warps.copy(own, into=shared[sequence, heads, split])

    def combine(self, block, sinks, sums, tops, totals, y):
        sequence, head = block.index
        shares = (one[sequence, head] for one in (sums, tops, totals))
        Engine(block, "warps").compute(combined, *shares, sinks[head], into=y[sequence, 0, head])


if __name__ == "__main__":
    op = "FLASH_ATTN_EXT(hsk=128,nh=8,nr23=[4,1],kv=16384,nb=1)"
    print(verify(FlashDecoding, "rtx-4090", splits=3))
    print(kb.explain(kb.plan(op, "rtx-4090", FlashDecoding)))
    print(kb.tune(op, "rtx-4090", FlashDecoding, splits=[1, 8, 32, 128], tile_keys=[32, 64]))
    print(kb.estimate("llama-3-8b", "rtx-4090", "Q4_0", n_prompt=0, depth=16384, design=FlashDecoding))
