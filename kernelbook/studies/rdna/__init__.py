"""The study of the tall-skinny GEMM on RDNA3.5."""
