"""The study of the batched GEMV on AMD's NPUs."""
