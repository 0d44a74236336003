"""Costs that have no steps: the roofline, and llama.cpp's stock kernels by backend.

A formula is a function from a `Request` to a `Cost`, as a `Formula` in a chain: `chips/rdna/design.py` has one.
A fusion is a pair of ops in `fusions`, by the names of `design/graph.py`, and its builds in `device.builds.FUSED`.
"""
