"""The roofline."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from kernelbook.plots.style import GREY, ORANGE, PUBLISHED, SKY, VARIANTS, WIDTH, log_log, picture


@picture
def roofline(peaks: tuple[float, float], modelled: pd.DataFrame, published: pd.DataFrame | None = None) -> Figure:
    """Arithmetic rate against FLOP per byte, under the ceilings of DRAM and of the arithmetic units.

    The tables give flops, bytes, and tokens/s before and after, by tokens.
    """
    figure = Figure((WIDTH, 4.2))
    axes, (peak, bandwidth) = figure.subplots(), np.divide(peaks, 1e9)
    intensity, ridge = modelled["flops"] / modelled["bytes"], peak / bandwidth
    left, right = min(intensity.min(), ridge) / 2, max(intensity.max(), ridge) * 4
    bottom = min((modelled["flops"] * modelled[v] / modelled.index).min() for v in VARIANTS) / 1e9 / 2
    axes.fill_between([left, ridge], bottom, [left * bandwidth, peak], color=SKY, alpha=0.12, linewidth=0)
    axes.fill_between([ridge, right], bottom, peak, color=ORANGE, alpha=0.12, linewidth=0)
    axes.plot([left, ridge, right], [left * bandwidth, peak, peak], color="black", label="roofline")
    axes.text(right, peak * 1.12, f"{peak:,.0f} GFLOP/s", ha="right")
    middle = np.sqrt(left * ridge)
    axes.text(middle, middle * bandwidth * 1.2, f"DRAM, {bandwidth:.0f} GB/s", ha="right")
    axes.text(ridge / 1.1, bottom * 1.2, "limited by memory", ha="right", color=GREY)
    axes.text(ridge * 1.1, bottom * 1.2, "by arithmetic", color=GREY)
    for provenance, table, style in (("modelled", modelled, {"marker": "."}), ("published", published, PUBLISHED)):
        if table is not None:
            for variant, colour in VARIANTS.items():
                x, y = table["flops"] / table["bytes"], table["flops"] * table[variant] / table.index / 1e9
                axes.plot(x, y, color=colour, label=f"{variant}, {provenance}", **style)
    marked = modelled.iloc[[0, -1]] if published is None else published
    for tokens, row in zip(marked.index, marked.to_dict("records"), strict=True):
        point = row["flops"] / row["bytes"], row["flops"] * min(row["before"], row["after"]) / tokens / 1e9
        axes.annotate(
            "1 token" if tokens == 1 else str(tokens), point, (4, -15), textcoords="offset points", ha="center"
        )
    log_log(axes)
    axes.set(xlim=(left, right), ylim=(bottom, peak * 2), xlabel="FLOP per byte, over one pass", ylabel="GFLOP/s")
    axes.legend(loc="upper left")
    return figure
