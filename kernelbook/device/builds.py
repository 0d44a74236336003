"""What changed in llama.cpp, and at which build. A device's `build` says which one runs.

A number that is named after a change is the first build that is taken to have it.
"""

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:  # reading a log needs the numbers, and no device
    from kernelbook.device.device import Device

NEWEST = 12_000  # f5e6915c2, of 23 November 2026
OF_THE_PULL_REQUESTS = 9900  # about: their chips' parameters are fitted to its graph
OF_THE_FIRST_RELEASE = 9900  # the only one that kernelbook 074e93e modelled, so its files name none
AUTO_FLASH_ATTN = 9437  # llama-bench has flash attention by default (pull request 23714)
UNDATED = 7500  # a published rate with no build or date: about the middle of the scoreboards' year
ANY_BUILD = "any-build"  # starts the names of a fit's errors that allow for not knowing the build


def build_of(device: "Device") -> int:
    return device.build or NEWEST


class Change(NamedTuple):
    """To a model's graph. Each was looked for in conda-forge's builds, and in llama-cpp-python's releases.

    Those have a date and no number, so theirs is reckoned from the dates of published runs, at 14.5 builds a day
    after the last.
    """

    last_without: int
    since: int  # about half way
    first_with: int
    effect: str  # what a build that has it does

    def is_in(self, build: int) -> bool:
        return build >= self.since

    def is_unsure_in(self, build: int) -> bool:
        return self.last_without < build < self.first_with


SHORT_WINDOW_CACHE = Change(5300, 5475, 5649, "keeps a short cache for a sliding window")
EQUAL_PADDING = Change(6191, 6596, 6999, "pads unfused attention to 256 positions, and not 32")
RESTORED_DEPTH = Change(6191, 6596, 6999, "restores llama-bench's depth from a saved state")
FUSED_DELTA_NET = Change(8224, 8350, 8470, "runs a delta net as one op")
ROTATED_CACHE = Change(8606, 8627, 8646, "rotates keys and values for a quantised cache")
DROPPED_TOKENS = Change(
    11_100, 11_551, NEWEST, "drops the tokens that need no logits before the layers that share a cache"
)
CHANGES = (SHORT_WINDOW_CACHE, EQUAL_PADDING, RESTORED_DEPTH, FUSED_DELTA_NET, ROTATED_CACHE, DROPPED_TOKENS)

# The builds at which a GPU backend's published rates step. The fit gives the builds before each their own speeds.
GENERATIONS = {
    "cuda": (3200, 6500, 7700, 9500),
    "rocm": (5000, 6100, 6400, 7150, 7600, 8400, 9500),
    "vulkan": (6400, 7150, 7800, 8700, 9500),
    "metal": (5000,),
    "cpu": (),
}

# The GPUs' kernels. Most of these builds are reckoned from dates that are recalled.
MMQ_ON_TENSOR_CORES = 3200
CUDA_PACKS_HEADS = 4800  # they share one reading of their keys and values
FLOAT_VECTORS_FOR_A_FEW_TOKENS = 5701
SKIPPED_MASKED_TILES = 6001
MMF = 6115
MMF_FOR_EXPERTS = 6760
METAL_TENSORS = 6970
VULKAN_EXPERT_VECTORS = 7190  # for more than one token
NATIVE_FP4 = 7530  # on Blackwell
EXPERT_VECTORS_FOR_A_FEW_TOKENS = 7900  # up to four
EXPERT_LIMITS_BY_TYPE = 8580
TILES_FOR_THE_MEAN_EXPERT = 10_740  # and not for all the tokens

_LATELY = 11_300  # half way from August 2026 to the newest build, for what is only known to be in that
FEW_ROW_KERNELS = VECTOR_LIMITS_BY_TYPE = METAL_TENSOR_ATTENTION = TILED_K_QUANTS = _LATELY
_FUSED_IN_CUDA = {
    "norm's weight": 5972,
    "sums": 6316,
    "norm's sum": 6316,
    "router": 6585,
    "gate and up": 6851,
    "product's sum": 6851,
    "rope's store": 7045,
    "norm's rope": _LATELY,
    "tiles of gate and up": _LATELY,
}
# By backend, the ops that it runs as one, as read in the newest build.
# When they came is reckoned from dates, some recalled.
FUSED = {
    "cuda": _FUSED_IN_CUDA,
    "rocm": _FUSED_IN_CUDA,
    "vulkan": {
        "norm's weight": 5780,
        "sums": 6180,
        "router": 6800,
        "rope's store": 6880,
        "product's sum": 6920,
        "norm's rope": 6990,
        "norm's sum": 10_850,
    },
    "metal": {"norm's weight": 5930, "sums": 5930, "norm's sum": 5930, "router": 10_950},
}

# ROCm's.
ROCM_TILED_ATTENTION = 6701
ROCM_PACKS_HEADS = 6750
MMF_ON_AMD = {"rdna4": 7130, "rdna3": 7360, "cdna2": 7870, "cdna3": 7870}
MMQ_ON_MATRIX_UNITS = {"cdna2": 6000, "cdna3": 6000, "rdna4": 7150}
MMQ_ON_RDNA3 = 7290
HIPBLAS_FOR_LONG_K_QUANTS = 7600  # long batches of Q2_K and Q6_K
WMMA_ATTENTION_ON_RDNA4 = 7701
WMMA_ATTENTION = 9301

# The CPUs', also recalled.
AMX = 3940
CPU_TILED_ATTENTION = 7830
REPACKED = {
    "x86": {"q4_0": 4280, "q4_k": 4930, "iq4_nl": 6150, "mxfp4": 8170},
    "arm": {"q4_0": 4280, "iq4_nl": 4280, "q4_k": 7150, "q8_0": 7450, "q5_k": 7820, "q6_k": 7850, "mxfp4": 8170},
}

# Hexagon's periods. Earlier builds are taken as the backend of Qualcomm's runs in June 2026. Those predate the reworks
# of products (24954) and of attention (25085).
REWORKED = 9880
# About here, pull requests 25762 and 26049 changed its pipelines again.
AFTER_THE_PULL_REQUEST = 10_000
# The NPU took no further types or ops up to 21 August 2026 (ggml d99724f2), and did by November.
LAST_NARROW = 10_600
# It is taken to have done so by the rates of pull request 29199, in September, which also have delta nets on HMX.
WIDENED = 10_950
MOVED = "npu-since"  # the kernel's name, in a plan for such an op
