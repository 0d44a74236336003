"""For tools/check_arm.sh: the kernels' results on an Arm CPU, and the instructions of their inner loops."""

import re
import sys
from collections import Counter

import numpy as np

import kernelbook as kb
from kernelbook.ops import reference
from kernelbook.ops.cpu import bridge
from kernelbook.ops.cpu.vector import INSTRUCTION_SET

wanted, *types = sys.argv[1:]
random = np.random.default_rng(0)


def busiest_loop(instruction):
    """Of the kernel that was compiled last."""
    assembly = list(bridge._compiled.values())[-1]._library.get_asm_str()
    blocks = [Counter(re.findall(r"^\t([a-z]\w*)", block, re.MULTILINE)) for block in re.split(r"\.LBB\w+:", assembly)]
    return max(blocks, key=lambda block: block[instruction])


print(INSTRUCTION_SET)
for type in types:
    w = kb.quantize(random.standard_normal((53, 512)), type)
    spoilt = kb.quantize(random.standard_normal((53, 512)) * (np.arange(512) % 32 > 0), type)
    for tokens in (9, 11, 20):  # between them, every size of tile
        x = random.standard_normal((tokens, 512), np.float32)
        assert reference.nmse(kb.mul_mat(w, x, implementation="cpu"), reference.mul_mat(kb.dequantize(w), x)) < 1e-4
        x[::2, ::32] *= 1e3  # those tokens need a second round
        assert reference.nmse(kb.mul_mat(spoilt, x), reference.mul_mat(kb.dequantize(spoilt), x)) < 1e-4
    loop = busiest_loop(wanted)
    print(f"{type}: right. Its inner loop has {loop[wanted]} {wanted} among {loop.total()}: {loop.most_common(8)}")
    assert loop[wanted] > loop.total() / 8
