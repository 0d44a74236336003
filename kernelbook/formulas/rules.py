"""Which of its kernels a GPU backend gives an op to.

The thresholds are those of llama.cpp f5e6915c2, unless a build is named. `data/backends/limits.toml` has those that
depend on the chip and the type.
"""

from functools import cache, lru_cache
from typing import ClassVar, Literal, NamedTuple

from kernelbook.device import builds
from kernelbook.device.backends import FOLDER, architecture_of, common
from kernelbook.device.device import Chip, Device
from kernelbook.formulas.roofline import FEW_TOKENS
from kernelbook.formulas.work import Costs
from kernelbook.shapes import FLOATS, FlashAttn, MulMat, MulMatId, ceil_div, is_quantised, round_up
from kernelbook.structured import read_toml

DP4A_TOKENS = 64  # without integer matrix units, MMQ wins only below this
_MANY_EXPERTS = 64  # a call of hipBLAS for each would then cost more than MMQ loses
_WITHOUT_MMQ = ("iq1_m", "tq1_0", "tq2_0")
_NEVER = range(0)
Product = MulMat | MulMatId
ProductKernel = Literal["vector", "few-row", "tile", "library"]


def _from_to(fewest: int, most: int) -> range:
    return range(fewest, most + 1)


@cache
def _limits() -> dict[str, dict[str, dict[str, int]]]:
    return read_toml(FOLDER / "limits.toml")


class Rules:
    TOKENS_IN_A_PASS: ClassVar[int] = FEW_TOKENS  # of the vector kernel
    FEW_ATTENDING: ClassVar[int] = 2  # up to so many tokens, attention has a vector kernel
    CONVERTS: ClassVar[bool] = False  # kernels of their own quantise activations, and dequantise a cache for prefill
    CALL: ClassVar[float] = 1  # what a call of its library costs, beside hipBLAS's

    def __init__(self, device: Device) -> None:
        chip = device.chip or Chip()
        self.build = builds.build_of(device)
        self.chip = chip.id
        self.architecture = chip.architecture
        self.facts = architecture_of(chip)
        self._names = chip.id, chip.architecture, self.facts.fitted_as, device.backend

    def limit(self, table: str, op: Product, usual: int) -> int:
        tables = _limits()[table]
        by_type = next((tables[name] for name in self._names if name in tables), {})
        return by_type.get(op.weight_type, by_type.get("else", usual))

    def kernel_for(self, op: Product) -> ProductKernel:
        if op.tokens in self.few_rows(op):
            return "few-row"
        if op.tokens <= self.most_for_the_vector_kernel(op):
            return "vector"
        return "tile" if self.has_tiles_for(op) else "library"

    def few_rows(self, op: Product) -> range:
        """The tokens that it gives to a kernel which streams the weight into the matrix units."""
        return _NEVER

    def most_for_the_vector_kernel(self, op: Product) -> int:
        return FEW_TOKENS

    def has_tiles_for(self, op: Product) -> bool:
        return True

    def tile_tokens(self, op: Product) -> int:
        return 32

    def splits_k(self) -> bool:
        """Whether its tiles are cut along k, to keep every compute unit busy."""
        return False

    def gain(self, op: Product | FlashAttn) -> float:
        """How many times faster than usual, for this matrix peak, the units are that the op runs on."""
        return 1

    def has_matrix_units_for(self, type: str) -> bool:
        return type != "f32"

    def skips_masked_tiles(self) -> bool:
        return self.build >= builds.SKIPPED_MASKED_TILES

    def attention_rate(self, op: FlashAttn) -> str:
        """The parameter of the kernel for many tokens."""
        return "attention_rate"

    def heads_in_a_block(self, op: FlashAttn) -> int:
        """Those that share one reading of their keys and values."""
        return 1


class Cuda(Rules):
    """MMVQ and MMVF for a token or a few, then few-row MMQ and MMF, then MMQ's integer tiles, or else cuBLAS."""

    CONVERTS = True
    CALL = 1 / 3  # assumed: no published rate has such calls
    TILE_STEP = 8  # a tile's tokens are a multiple of this
    PACKS_HEADS_FROM = builds.CUDA_PACKS_HEADS

    def few_rows(self, op: Product) -> range:
        fewest = self.limit("few_rows", op, 0)
        if not fewest:
            return _NEVER
        return self._few_row_mmq(op, fewest) if is_quantised(op.weight_type) else self._mmf(op, fewest)

    def _few_row_mmq(self, op: Product, fewest: int) -> range:
        if self.build < builds.FEW_ROW_KERNELS or op.k % 256 or (isinstance(op, MulMat) and op.k < 2048):
            return _NEVER
        if isinstance(op, MulMatId) and self.chip != "dgx-spark":
            fewest = self.most_for_the_vector_kernel(op) + 1
        return _from_to(fewest, 24)

    def _mmf(self, op: Product, fewest: int) -> range:
        if self.build < builds.MMF_ON_AMD.get(self.facts.fitted_as, builds.MMF) or op.rows % 32:
            return _NEVER
        if isinstance(op, MulMat):
            return _from_to(fewest, 8 if self.architecture == "rdna3" else 16)
        if self.build < builds.MMF_FOR_EXPERTS:
            return _NEVER
        return _from_to(self.most_for_the_vector_kernel(op) + 1, 512 if op.rows <= 1024 else 128)

    def most_for_the_vector_kernel(self, op: Product) -> int:
        if isinstance(op, MulMatId):
            return self._most_for_experts(op)
        if is_quantised(op.weight_type):
            return self.limit("vector", op, FEW_TOKENS) if self.build >= builds.VECTOR_LIMITS_BY_TYPE else FEW_TOKENS
        return self.limit("vector", op, FEW_TOKENS) if self.build >= builds.FLOAT_VECTORS_FOR_A_FEW_TOKENS else 1

    def _most_for_experts(self, op: MulMatId) -> int:
        takes_a_few = op.weight_type not in FLOATS or self.facts.maker == "amd"
        if self.build < builds.EXPERT_VECTORS_FOR_A_FEW_TOKENS or not takes_a_few:
            return 1
        return self.limit("expert_vector", op, FEW_TOKENS) if self.build >= builds.EXPERT_LIMITS_BY_TYPE else 4

    def has_tiles_for(self, op: Product) -> bool:
        return is_quantised(op.weight_type) and op.weight_type not in _WITHOUT_MMQ and self.uses_mmq(op)

    def uses_mmq(self, op: Product) -> bool:
        if self.architecture == "pascal":  # the P100 lacks dp4a
            return not self.chip.startswith("p100") or isinstance(op, MulMatId)
        if self.build < builds.MMQ_ON_TENSOR_CORES:
            return op.tokens <= DP4A_TOKENS
        return self.architecture != "volta" or op.tokens < DP4A_TOKENS or isinstance(op, MulMatId)

    def tile_tokens(self, op: Product) -> int:
        """The fewest that need no more tiles than the largest would."""
        tokens = op.tokens
        if isinstance(op, MulMatId) and self.build >= builds.TILES_FOR_THE_MEAN_EXPERT:
            tokens = ceil_div(tokens * op.used, op.experts)
        tiles = ceil_div(tokens, 64 if self.architecture in ("pascal", "gcn5") else 128)
        return round_up(ceil_div(tokens, tiles), self.TILE_STEP)

    def splits_k(self) -> bool:
        return self.architecture != "pascal"

    def gain(self, op: Product | FlashAttn) -> float:
        if isinstance(op, FlashAttn) or op.weight_type in FLOATS:
            return 1
        if op.weight_type == "f8_e4m3":
            return 2 if self.architecture in ("ada", "hopper", "blackwell", "gb100") else 1
        if self.chip.startswith("p100"):
            return 0.25  # a byte at a time, at half of its rate in f16
        is_native = self.architecture == "blackwell" and self.build >= builds.NATIVE_FP4
        return self.facts.integer_gain * (2 if is_native and op.weight_type in ("mxfp4", "nvfp4") else 1)

    def heads_in_a_block(self, op: FlashAttn) -> int:
        if self.build < self.PACKS_HEADS_FROM or (is_quantised(op.key_type) and op.tokens <= self.FEW_ATTENDING):
            return 1
        power_of_two = op.group & -op.group
        return min(power_of_two, 16 if op.dk > 512 else 8)


class Rocm(Cuda):
    """ROCm's dispatch. It has CUDA's kernels, which came to use AMD's matrix units much later."""

    CALL = 1
    TILE_STEP = 16
    PACKS_HEADS_FROM = builds.ROCM_PACKS_HEADS

    def few_rows(self, op: Product) -> range:
        """On CDNA 1 and 2, only experts get MMF in 16 bits."""
        if isinstance(op, MulMatId) and self.facts.fitted_as == "cdna2" and op.weight_type in FLOATS:
            return self._mmf(op, 1)
        return super().few_rows(op)

    def _has_matrix_mmq(self) -> bool:
        return self.build >= builds.MMQ_ON_MATRIX_UNITS.get(self.facts.fitted_as, builds.MMQ_ON_RDNA3)

    def uses_mmq(self, op: Product) -> bool:
        if self.architecture == "gcn5":
            return True
        if not self._has_matrix_mmq():
            return op.tokens < DP4A_TOKENS
        many = _MANY_EXPERTS + self.architecture.startswith("cdna")
        if isinstance(op, MulMatId) and op.experts >= many:
            return True
        has_no_limits = self.facts.fitted_as == "rdna3" and self.build < builds.HIPBLAS_FOR_LONG_K_QUANTS
        return has_no_limits or op.tokens <= (self.limit("tile", op, 0) or op.tokens)

    def splits_k(self) -> bool:
        return self.architecture.startswith("cdna")

    def gain(self, op: Product | FlashAttn) -> float:
        is_on_vectors = self.architecture == "rdna4" and not self._has_matrix_mmq()
        return 1 / super().gain(op) if is_on_vectors else super().gain(op)

    def attention_rate(self, op: FlashAttn) -> str:
        first_with_wmma = builds.WMMA_ATTENTION_ON_RDNA4 if self.architecture == "rdna4" else builds.WMMA_ATTENTION
        has_wmma = self.architecture != "gcn5" and self.build >= first_with_wmma
        if self.architecture.startswith("cdna") or (has_wmma and op.dk <= 256):
            return "attention_rate"
        return "tiled_attention_rate" if self.build >= builds.ROCM_TILED_ATTENTION else "early_attention_rate"


class Vulkan(Rules):
    """Vulkan's dispatch. It has no library: one shader's tiles take every type."""

    FEW_ATTENDING = 8

    def most_for_the_vector_kernel(self, op: Product) -> int:
        if isinstance(op, MulMat):
            return FEW_TOKENS
        if op.weight_type == "bf16":  # it has no vector kernel for such experts
            return 0
        return FEW_TOKENS if self.build >= builds.VULKAN_EXPERT_VECTORS else 1

    def tile_tokens(self, op: Product) -> int:
        if isinstance(op, MulMatId):
            return 32
        return next((tokens for tokens in (32, 64) if op.tokens <= tokens), 128)

    def has_matrix_units_for(self, type: str) -> bool:
        return type != "f32" and (type != "bf16" or self.facts.maker == "nvidia")

    def heads_in_a_block(self, op: FlashAttn) -> int:
        return op.group if op.tokens <= self.FEW_ATTENDING else 1


class Metal(Rules):
    """Metal's dispatch. It has no library. Before the M5, its matrices run on the same units as its vectors."""

    TOKENS_IN_A_PASS = 5
    FEW_ATTENDING = 19

    def few_rows(self, op: Product) -> range:
        fewest = self.limit("few_rows", op, 0)
        is_there = fewest and isinstance(op, MulMat) and self.build >= builds.FEW_ROW_KERNELS
        return _from_to(fewest, 16) if is_there else _NEVER

    def most_for_the_vector_kernel(self, op: Product) -> int:
        return 31 if isinstance(op, MulMatId) else FEW_TOKENS

    def gain(self, op: Product | FlashAttn) -> float:
        """An M5's matrix units are reached only through Metal's tensors. Its vector units have a quarter the rate."""
        if isinstance(op, FlashAttn):
            uses_tensors = self.build >= builds.METAL_TENSOR_ATTENTION
        else:
            uses_tensors = self.build >= builds.METAL_TENSORS and op.tokens not in self.few_rows(op)
        return 0.25 if self.architecture == "apple-m5" and not uses_tensors else 1

    def skips_masked_tiles(self) -> bool:
        return True


RULES: dict[str, type[Rules]] = {"cuda": Cuda, "rocm": Rocm, "vulkan": Vulkan, "metal": Metal}


@lru_cache(maxsize=256)
def rules_of(device: Device) -> Rules:
    return RULES[str(device.backend)](device)


class Gpu(NamedTuple):
    """What the formulas know of a device."""

    rules: Rules
    workers: int
    cache_size: int

    def missed(self, size: float) -> float:
        """Of an operand that is read again, the share that the cache has lost."""
        return max(1 - common().constants.usable_cache * self.cache_size / size, 0)

    def streamed(self, size: int) -> Costs:
        """Of activations, which the op before left in the cache in so far as they fit."""
        hits = min(size, self.cache_size)
        return {"hit_bandwidth": hits, "small_op_bandwidth": size - hits}


def launches(count: float) -> Costs:
    """Of further kernels, which an op runs beside its own."""
    return {"enqueue": count}
