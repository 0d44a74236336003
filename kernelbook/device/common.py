"""What the GPU backends share. `data/backends/common.toml` has the values, and says what they mean."""

from functools import cache
from typing import NamedTuple

from kernelbook import files
from kernelbook.structured import read_toml

FOLDER = files.ROOT / "data" / "backends"
GPU_BACKENDS = ("cuda", "rocm", "vulkan", "metal")
BACKENDS = (*GPU_BACKENDS, "cpu", "hexagon")


class Architecture(NamedTuple):
    backends: list[str]
    fitted_as: str
    dual_issue: bool = False


class Constants(NamedTuple):
    power_exponent: float
    usual_clock_mhz: float
    further_token: float
    routing_evenness: float
    usable_cache: float
    empty_wave: float
    tile_rows: int
    attention_tile: int


class Common(NamedTuple):
    architectures: dict[str, Architecture]
    constants: Constants
    decoding: dict[str, float]
    further_tokens: dict[str, float]


@cache
def common() -> Common:
    table = read_toml(FOLDER / "common.toml")
    architectures = {
        name: Architecture(**{"fitted_as": name} | facts) for name, facts in table["architectures"].items()
    }
    return Common(architectures, Constants(**table["constants"]), table["decoding"], table["further_tokens"])
