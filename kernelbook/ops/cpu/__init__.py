"""Tuned CPU kernels: Numba code that XLA calls from inside `jit`."""
