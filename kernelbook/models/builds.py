"""What changed in llama.cpp's graph, and at which build.

Each change was looked for in conda-forge's builds, and in the sources within llama-cpp-python's releases. Those have
a date and no number, so theirs is reckoned from the dates of published runs, at 14.5 builds a day after the last.
"""

from typing import NamedTuple

from kernelbook.device.device import Device

NEWEST = 12_000  # f5e6915c2, of 23 November 2026


def default_for(device: Device) -> int:
    """A calibrated device stands for the build that it was fitted with, and any other for the newest."""
    return device.build or NEWEST


class Change(NamedTuple):
    last_without: int
    first_with: int
    effect: str  # what a build that has it does

    def is_in(self, build: int) -> bool:
        return build > (self.last_without + self.first_with) // 2

    def is_unsure_in(self, build: int) -> bool:
        return self.last_without < build < self.first_with


SHORT_WINDOW_CACHE = Change(5300, 5649, "keeps a short cache for a sliding window")
EQUAL_PADDING = Change(6191, 6999, "pads unfused attention to 256 positions, and not 32")
RESTORED_DEPTH = Change(6191, 6999, "restores llama-bench's depth from a saved state")
FUSED_DELTA_NET = Change(8224, 8470, "runs a delta net as one op")
ROTATED_CACHE = Change(8606, 8646, "rotates keys and values for a quantised cache")
DROPPED_TOKENS = Change(11_100, NEWEST, "drops the tokens that need no logits before the layers that share a cache")
