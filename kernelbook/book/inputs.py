"""What a notebook starts from: its own counts, a device's parameters, and a model's weights."""

import numpy as np
import pandas as pd

from kernelbook.catalogue import DesignLike, DeviceLike, design_of, load_device
from kernelbook.errors import require_count
from kernelbook.models.gguf_file import load_weight
from kernelbook.models.sources import ModelLike, load_model
from kernelbook.ops.weights import Weight, dequantize, quantize
from kernelbook.shapes import MulMat


def require_counts(least: int, /, **counts: object) -> None:
    """Refuse, by its name, any that is not a whole number of at least `least`."""
    for name, count in counts.items():
        require_count(name, count, least)


def parameters(device: DeviceLike, design: DesignLike = None) -> pd.DataFrame:
    """By name: `meaning`, `value`, `unit`, `status`, the `low` and `high` of its range, and `source`.

    `cost` is the seconds for each byte, FLOP or occurrence, if the parameter is a rate or a time.
    A device that cannot take the `design` is refused.
    """
    device = load_device(device, design)
    declared = design_of(device, design).hardware.parameters
    rows = {}
    for name, one in device.figures.items():
        meaning = declared[name].words if name in declared else ""
        low, high = one.range or (one.value, one.value)
        rows[name] = meaning, one.value, one.unit, one.status, low, high, one.source
    columns = ["meaning", "value", "unit", "status", "low", "high", "source"]
    table = pd.DataFrame.from_dict(rows, "index", columns=columns).rename_axis("parameter")
    return table.assign(cost=pd.Series(device.costs(), device.timed))


def weight(model: ModelLike, op: MulMat, seed: int = 0) -> Weight:
    """For a matmul, in its type: the first rows of a GGUF file's first such weight, or else random numbers."""
    loaded = load_model(model)
    for matrix in loaded.matrices if loaded.path else ():
        is_plain = matrix.values == matrix.rows * matrix.k  # and not one for each expert or head
        if is_plain and matrix.k == op.k and matrix.rows >= op.rows:
            return quantize(dequantize(load_weight(str(loaded.path), matrix.name), np.arange(op.rows)), op.weight_type)
    return quantize(np.random.default_rng([seed, op.rows]).standard_normal((op.rows, op.k), np.float32), op.weight_type)
