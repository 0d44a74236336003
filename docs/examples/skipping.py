"""A change to a bundled kernel: Hexagon's HMX attention, with three buffers for K and V.

It skips the blocks of keys that the mask hides. It is timed on a causal mask, and run on the real one.
"""

import numpy as np

import kernelbook as kb
from kernelbook.design import bundled, verify


class Skipping(bundled("hexagon-vtcm", "hmx-pipe")):
    kv_copies = 3

    def key_blocks(self, tokens, mask):
        blocks = super().key_blocks(tokens, mask)
        return [keys for keys in blocks if (mask.known[..., tokens, keys] > -np.inf).any()]


if __name__ == "__main__":
    op = "FLASH_ATTN_EXT(hsk=128,nh=8,nr23=[4,1],kv=1024,nb=1024)"
    assert kb.explain(kb.plan(op, "s25+", Skipping)).speedup.value > 1.1
    assert verify(Skipping, "s25+", ["FLASH_ATTN_EXT(hsk=64,nh=2,kv=300,nb=300)"], block_tokens=96, block_keys=64)
    print(kb.estimate("llama-3.2-1b", "s25+", "Q4_0", n_prompt=1024, n_gen=0, ubatch=1024, design=Skipping))
