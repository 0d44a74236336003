"""llama.cpp's own GPU kernels, as costs. A file for each backend says which kernel takes an op."""
