"""Tuned CPU kernels: Numba code that XLA calls from inside `jit`.

On Arm they use NEON's dot product, and i8mm.
"""

import os

from llvmlite import binding

# LLVM 22 aborts on the kernels when it schedules for the Snapdragon X, which has all of the M2's instructions.
if binding.get_host_cpu_name() == "oryon-1":
    os.environ.setdefault("NUMBA_CPU_NAME", "apple-m2")
