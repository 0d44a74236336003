"""Pallas kernels for NVIDIA GPUs, in full f32 precision."""
