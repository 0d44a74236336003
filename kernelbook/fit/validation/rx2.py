"""The pull request's four rates beside the model. Nothing is fitted to them, and they are too few to validate it."""

from functools import cache

import pandas as pd

from kernelbook.catalogue import load_device
from kernelbook.chips.hexagon_rx2.design import DESIGN
from kernelbook.device.builds import OF_THE_PULL_REQUESTS, in_build
from kernelbook.fit.validation.scoring import Validation, measurements
from kernelbook.models.options import Options
from kernelbook.models.passes import ops_of
from kernelbook.models.pricing import workload
from kernelbook.models.setup import Setup
from kernelbook.models.sources import load_model

DEVICE = "8gen2"
MODEL = "llama-3.2-1b"
PROMPT = 512
UBATCH = 512
_DESIGN = "hexagon-rx2"


@cache
def validate() -> Validation:
    """The prompt is taken as llama.cpp's usual 512 tokens, and decode as following it."""
    device = in_build(load_device(DEVICE), OF_THE_PULL_REQUESTS)  # the build of the device's own parameters
    model = load_model(MODEL, "Q4_0")
    cells = measurements(_DESIGN)
    rows = []
    for test, variant, rate in cells[["test", "variant", "tokens_per_s"]].to_numpy():
        tokens, depth = (PROMPT, 0) if test == "pp" else (1, PROMPT)
        setup = Setup(model, device, _DESIGN, variant, Options(UBATCH))
        roofline = DESIGN.hardware.roofline(device).total_seconds(ops_of(setup.nodes(tokens, 0, depth)))
        rows.append((tokens / rate, workload(setup.ops(tokens, 0, depth)).seconds(device), roofline))
    cells = cells.join(pd.DataFrame(rows, columns=["published", "left_out", "roofline"]))
    other_side = cells.groupby("test")["published"].transform(lambda pair: pair.to_numpy()[::-1])
    return Validation([], 0, cells.assign(study="hexagon-rx2", naive=other_side, naive_rule="no change"))
