"""The three big ops of llama.cpp's Hexagon backend, before and after its new VTCM layouts and pipelines.

It follows ggml f74b4ec9 and its parent, with two differences. It refuses f16 activations on HMX or with a quantised
weight, since the backend seems to read them as f32. And its softmax rounds the exponential to f16, where the device
evaluates an f16 polynomial.
"""
