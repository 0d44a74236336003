"""What notebooks 06 and 07 need: sample logs, simulated ones, and how far to trust an estimate."""

from pathlib import Path

import numpy as np
import pandas as pd

from kernelbook import files
from kernelbook.catalogue import DeviceLike, design_of, load_device
from kernelbook.errors import choose, require_count
from kernelbook.fit import corpus, scorecard, studies

__all__ = ["SAMPLES", "corpus_cells", "equal_runs", "peaks", "sample", "whole_model_cells", "whole_model_scores"]

# The published tables in data/logs, each with the device and the model that it is about.
SAMPLES = {
    "et-soc-1": ("et-soc-1", "llama-3.2-1b"),
    "gfx1151-ops": ("gfx1151", "qwen3.6-35b-a3b"),
    "gfx1151-model": ("gfx1151", "qwen3.6-35b-a3b"),
    "hexagon": ("", ""),
}
_STUDIES = (
    scorecard.on_gpus,
    scorecard.on_hexagon_builds,
    studies.hexagon_models,
    studies.hexagon_lfm2,
    studies.et_fallback,
)


def sample(name: str) -> Path:
    """The path of a sample log in data/logs."""
    known = {path.name: path for path in (files.ROOT / "data" / "logs").iterdir()}
    return known[choose("sample", name, known)]


def peaks(device: DeviceLike) -> tuple[float, float]:
    """FLOP per second with the type that suits it best, and DRAM bytes per second."""
    device = load_device(device)
    roofline = design_of(device).hardware.roofline(device)
    return max(roofline.flops_per_s, roofline.narrow_flops_per_s), roofline.bytes_per_s


def equal_runs(rows: int, seed: int, between: float = 0, within: float = 0.02, repetitions: int = 5) -> list[str]:
    """Two llama-bench tables of one build. A process shifts a test by `between`, and a repetition by `within`."""
    require_count("seed", seed, 0)
    random = np.random.default_rng(seed)
    logs = []
    for _ in range(2):
        rates = 1000 * random.normal(1, between, (rows, 1)) * random.normal(1, within, (rows, repetitions))
        lines = [f"| pp{n} | {own.mean():.2f} ± {own.std(ddof=1):.2f} |\n" for n, own in enumerate(rates, 1)]
        logs.append("| test | t/s |\n" + "".join(lines))
    return logs


def whole_model_cells() -> pd.DataFrame:
    """For each published rate of a whole model: its study and backend, and tokens/s as published and left_out."""
    cells = pd.concat([study().cells for study in _STUDIES], ignore_index=True)
    return cells[["study", "backend", "model", "test"]].assign(
        published=cells["tokens"] / cells["published"], left_out=cells["tokens"] / cells["left_out"]
    )


def whole_model_scores() -> pd.DataFrame:
    """The rows of `kernelbook validate` for the whole models."""
    return pd.DataFrame([score for study in _STUDIES for score in study().scores()]).set_index("study")


def corpus_cells() -> pd.DataFrame:
    """For each rate that the backends are fitted to: its backend, device, model and test, and tokens/s as published
    and left_out. That is without its model, or without its chip if this has no other model."""
    cells = corpus.stored()
    seconds = cells["unseen_model"].fillna(cells["unseen_chip"])
    return cells[["backend", "device", "model", "test"]].assign(
        published=cells["tokens"] / cells["published"], left_out=cells["tokens"] / seconds
    )
