"""A model as llama.cpp would run it on a device: the ops of a test, their plans, and the memory that it needs."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from kernelbook.cost.device import Device
from kernelbook.design.catalogue import DesignLike, design_of
from kernelbook.design.plan import FALLBACK
from kernelbook.errors import InputError, require_count
from kernelbook.models.layers import CacheTypes, Node
from kernelbook.models.passes import BATCH, attended, generation_nodes, prompt_nodes
from kernelbook.models.pricing import Priced, planned
from kernelbook.models.shapes import Model
from kernelbook.shapes import BLOCKS, F32, row_bytes

KV_TYPES = ("f16", "bf16", "f32", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl")
ROUGH_KERNELS = (FALLBACK, "cpu")  # of the ops that no design models
MOST_TOKENS = 1 << 20
_SLIGHT = 0.1  # of the layers' weights: a type with less does not count as measured, or as unmeasured


def covers(model: Model, phase: str) -> frozenset[str]:
    """What a measurement of this model tests, as a device's fit records it."""
    values: Counter[str] = Counter()
    for matrix in model.matrices[:-1]:
        values[matrix.type] += matrix.values
    return frozenset(f"{phase} {type}" for type, count in values.items() if count > _SLIGHT * values.total())


def _require_whole_blocks(cache_type: str, head_size: int) -> None:
    block, _ = BLOCKS[cache_type]
    if head_size % block:
        raise InputError(f"a {cache_type} cache needs heads in multiples of {block}, and these have {head_size}")


@dataclass(frozen=True)
class Setup:
    model: Model
    device: Device
    design: DesignLike = None
    variant: str = "after"
    ubatch: int = 512
    cache: CacheTypes = field(default_factory=CacheTypes)
    batch: int = BATCH
    overrides: tuple[tuple[str, Any], ...] = ()
    faster: Mapping[str, float] = field(default_factory=dict)  # than its plan, by role

    def nodes(self, n_prompt: int, n_gen: int, depth: int) -> Counter[Node]:
        for name, count in {"n_prompt": n_prompt, "n_gen": n_gen, "depth": depth}.items():
            require_count(name, count, 0)
            if count > MOST_TOKENS:
                raise InputError(f"{name} may be at most {MOST_TOKENS:,}, not {count:,}")
        for layer in (*self.model.alike, self.model.layers[-1]):
            if layer.caches:
                _require_whole_blocks(self.cache.key, layer.dk)
                _require_whole_blocks(self.cache.value, layer.dv)
        options: dict[str, Any] = {"ubatch": min(self.ubatch, self.batch), "cache": self.cache}
        options["habits"] = design_of(self.device, self.design).habits
        calls = prompt_nodes(self.model, n_prompt, depth=depth, batch=self.batch, **options) if n_prompt else Counter()
        return calls + generation_nodes(self.model, n_gen, depth=depth + n_prompt, **options) if n_gen else calls

    def ops(self, n_prompt: int, n_gen: int, depth: int) -> list[Priced]:
        found = []
        for node, calls in self.nodes(n_prompt, n_gen, depth).items():
            plan, steps = planned(node.op, self.device, self.design, self.variant, self.overrides)
            for role, share in node.shares().items():
                found.append(Priced(plan, steps, calls, role, share, self.faster.get(role, 1)))
        return found

    def memory(self, context: int) -> dict[str, int]:
        """Bytes of the weights, of the KV cache or what stands in for it, and roughly of a micro-batch's tensors."""
        cache, model, ubatch = 0, self.model, min(self.ubatch, self.batch, context)
        for layer in model.layers:
            if layer.caches:
                size = row_bytes(self.cache.key, layer.dk) + row_bytes(self.cache.value, layer.dv)
                cache += attended(layer, context, ubatch) * layer.kv_heads * size
            elif "ssm_out" in layer.roles:
                cache += layer.heads * layer.dk * layer.dv * F32
        widest = max(matrix.rows * max(matrix.used, 1) for matrix in model.matrices[:-1])
        # llama.cpp reserves logits for a whole micro-batch, or else a gate, an up and their product; and a mask.
        return {
            "weights": model.bytes,
            "cache": cache,
            "compute": ubatch * F32 * (max(model.head.rows, 3 * widest) + context),
        }
