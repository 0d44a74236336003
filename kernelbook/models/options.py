"""How llama.cpp is told to run a model."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from kernelbook.catalogue import DesignLike, design_of
from kernelbook.design.graph import Habits, Node
from kernelbook.device import builds
from kernelbook.device.device import Device
from kernelbook.errors import InputError, require_count
from kernelbook.shapes import is_quantised

BATCH = 2048  # llama.cpp cuts a prompt into batches of this first, and each of those into micro-batches
MOST_SEQUENCES = 256  # llama.cpp's own limit
KV_TYPES = ("f16", "bf16", "f32", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl")


class CacheTypes(NamedTuple):
    key: str = "f16"
    value: str = "f16"


def _unchanged(nodes: list[Node], is_a_loop: bool) -> list[Node]:
    return nodes


@dataclass(frozen=True)
class Options:
    ubatch: int = 512
    batch: int = BATCH
    cache: CacheTypes = field(default_factory=CacheTypes)
    flash_attn: bool = True
    parallel: int = 1  # sequences, which advance together and each have a cache of their own
    restores_depth: bool = False  # the cached tokens come from a saved state, as in llama-bench
    # What the device makes of the graph. `on` sets these.
    habits: Habits = field(default_factory=Habits)
    lacks: tuple[builds.Change, ...] = ()
    # From a stretch of ops, and whether it is a loop, to those with a user's own in their places.
    with_users_ops: Callable[[list[Node], bool], list[Node]] = field(default=_unchanged, compare=False)

    def __post_init__(self) -> None:
        for name in ("ubatch", "batch", "parallel"):
            require_count(name, getattr(self, name))
            object.__setattr__(self, name, int(getattr(self, name)))  # NumPy's integers do not go into JSON
        most = min(MOST_SEQUENCES, self.micro_batch)
        if self.parallel > most:
            raise InputError(f"parallel may be at most {most}, with micro-batches of {self.micro_batch:,} tokens")
        if is_quantised(self.cache.value) and not self.flash_attn:
            raise InputError(f"llama.cpp needs flash attention for a {self.cache.value} cache of values")

    @property
    def micro_batch(self) -> int:
        """The most tokens in one pass."""
        return min(self.ubatch, self.batch)

    def has(self, change: builds.Change) -> bool:
        return change not in self.lacks

    def on(self, device: Device, design: DesignLike = None) -> "Options":
        """With the graph that the device's backend makes in its build."""
        lacks = tuple(change for change in builds.CHANGES if not change.is_in(builds.build_of(device)))
        return replace(self, habits=design_of(device, design).habits, lacks=lacks, with_users_ops=_unchanged)
