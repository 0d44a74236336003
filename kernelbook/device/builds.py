"""The periods of llama.cpp's Hexagon backend, around the pull request that the book follows (about build 9900)."""

# Earlier builds are taken as the backend of Qualcomm's runs in June 2026. Those predate the reworks of products
# (24954) and of attention (25085).
REWORKED = 9880
# About here, pull requests 25762 and 26049 changed its pipelines again.
AFTER_THE_PULL_REQUEST = 10_000
# The NPU took no further types or ops up to 21 August 2026 (ggml d99724f2), and did by November.
LAST_NARROW = 10_600
WIDENED = 11_300  # half way to the newest build that is modelled
MOVED = "npu-since"  # the kernel's name, in a plan for such an op
