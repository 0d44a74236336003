"""A device is a chip and a backend: the chip's datasheet, and the shares of its peaks that llama.cpp gets."""
