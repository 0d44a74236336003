"""Costs that have no steps: the roofline, and llama.cpp's stock kernels by backend."""
