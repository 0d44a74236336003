"""The f32 GEMV and GEMM kernels of llama.cpp's ET-SoC-1 backend, before and after their rewrite.

The old kernels follow ggml d99724f2, and the new ones public copies of an unknown commit. `serial` has no barriers, so
minions that need the same tile are assumed to load it separately, at `reread_bandwidth`.
"""
