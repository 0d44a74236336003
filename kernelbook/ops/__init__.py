"""The ops on arrays: entry points, float64 reference, XLA version and tuned CPU kernels."""
