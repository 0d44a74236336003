"""The f32 GEMV and GEMM kernels of llama.cpp's ET-SoC-1 backend, before and after their rewrite."""
