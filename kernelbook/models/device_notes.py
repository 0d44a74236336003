"""Notes on how much is known of a device, and of its backend in the build that is asked for."""

from collections.abc import Sequence

from kernelbook.device import builds
from kernelbook.device.backends import GPU_BACKENDS, shipped
from kernelbook.device.device import Chip, Device
from kernelbook.device.hardware import FALLBACK
from kernelbook.models.options import CacheTypes, Options
from kernelbook.models.rates import Rate
from kernelbook.models.setup import Setup


def about_the_chip(device: Device) -> str | None:
    """If its rates rest on a datasheet alone."""
    if device.backend not in GPU_BACKENDS or device.calibrated:
        return None
    knowledge = shipped(device.backend).knowledge(device.chip or Chip())
    if knowledge == "measured":
        return None
    others = "other chips of its architecture" if knowledge == "datasheet" else "chips of other architectures"
    return (
        f"The fit has no rate of this chip on this backend. It goes by the datasheet and by {others}, "
        "so the intervals are wide. Calibrate to a log of your own."
    )


def about_a_missing_backend(device: Device) -> list[str]:
    if device.backend or device.design.lower() != FALLBACK or device.fit.figures:
        return []
    return [
        "The device names no backend, so it gets the shares of its peaks that are assumed for a CPU. "
        'If it is a GPU, its file needs a line such as backend = "cuda", and the figure matrix_rate.'
    ]


def unvalidated_options(options: Options, device: Device) -> list[str]:
    """The GPUs' published rates have runs without flash attention, and a few with a q8_0 cache."""
    is_gpu = device.backend in GPU_BACKENDS
    unusual = []
    if options.cache != CacheTypes() and not (is_gpu and options.cache == CacheTypes("q8_0", "q8_0")):
        unusual.append(f"a {options.cache.key} cache")
    if not options.flash_attn and not is_gpu:
        unusual.append("a run without flash attention")
    if options.parallel > 1:
        unusual.append("several sequences")
    return [f"No published measurement validates {' or '.join(unusual)}."] if unusual else []


def about_hexagon(setup: Setup, rates: Sequence[Rate]) -> list[str]:
    if setup.device.backend != "hexagon":
        return []
    build = setup.build
    ops = [op for rate in rates for op in rate.ops]
    moved = ", ".join(sorted({op["op"] for op in ops if builds.MOVED in op["kernel"]}))
    left = ", ".join(sorted({op["op"] for op in ops if "cpu" in op["kernel"]}))
    notes = []
    if moved:
        notes.append(
            f"Since August 2026, llama.cpp has moved {moved} to the NPU. They are costed there by the kernels of "
            "July's pull request, and no measurement validates that. "
            f"Build {builds.LAST_NARROW} leaves them to the CPU."
        )
    elif left and build < builds.WIDENED:
        notes.append(f"Build {build} leaves {left} to the CPU. By build {builds.NEWEST}, the NPU takes more.")
    if builds.LAST_NARROW < build < builds.NEWEST:
        side = "after" if build >= builds.WIDENED else "before"
        notes.append(f"When the NPU came to take more is not known, and build {build} is taken to come {side} that.")
    if build < builds.REWORKED and setup.variant == "after":
        notes.append(
            f"Build {build} predates the design's pull request, so its variant is 'before' unless it is patched."
        )
    return notes
