"""f32 MUL_MAT in llama.cpp's HIP backend on RDNA3.5, before and after its tall-skinny kernel."""
