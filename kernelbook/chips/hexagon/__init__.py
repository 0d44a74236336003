"""The three big ops of llama.cpp's Hexagon backend, before and after its new VTCM layouts and pipelines."""
