"""f32 MUL_MAT in llama.cpp's HIP backend on RDNA3.5, before and after its tall-skinny kernel.

It follows commit 7891eb83 of AMD's fork. The Infinity Cache, between L2 and DRAM, is assumed to be as fast as L2 needs.
"""
