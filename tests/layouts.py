"""Known runs, laid out at random in the ways that people write them."""

from dataclasses import dataclass
from itertools import groupby, product
from random import Random

TOLD_BY_WORDS = [("master", "PR"), ("Before", "After"), ("baseline", "tile-switch"), ("old", "new"), ("b9100", "b9350")]
TOLD_BY_ORDER = [("plain", "packed"), ("scalar", "fused")]
SUBJECTS = {
    "model": ["heron 9B Q4_0", "wren 1B Q8_0"],
    "GPU": ["RTX 3090", "RTX 4090"],
    "threads": ["4 threads", "16 threads"],
}
TESTS = [["pp512", "tg128"], ["prefill", "decode"], ["tg128 @ d=8,192"], []]
FREE = ["NEON", "AVX2"]  # labels that mean nothing to the reader
STYLES = ["markdown", "no outer pipes", "tabs", "spaces", "semicolons"]


@dataclass
class Layout:
    text: str
    speedups: list[float]
    unit: str
    runs: tuple[str, str]
    is_ambiguous: bool  # the runs could lie along another axis
    lacks_direction: bool


def _table(lines, style):
    if style == "spaces":
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return ["   ".join(map(str.ljust, cells, widths)).rstrip() for cells in lines]
    if style in ("tabs", "semicolons"):
        return [("\t" if style == "tabs" else ";").join(cells) for cells in lines]
    ruled = [lines[0], ["---"] * len(lines[0]), *lines[1:]]
    return [f"| {' | '.join(cells)} |" if style == "markdown" else " | ".join(cells) for cells in ruled]


class Layouts:
    """Each axis goes to the lines, the columns or the headings. The runs may also share a cell."""

    def __init__(self, seed):
        self.random = random = Random(seed)
        self.runs = random.choice(TOLD_BY_WORDS + TOLD_BY_ORDER)
        self.axes = {name: SUBJECTS[name] for name in random.sample(list(SUBJECTS), random.randrange(3))}
        self.axes |= {"test": tests} if (tests := random.choice(TESTS)) else {}
        self.axes |= {"isa": FREE} if random.random() < 0.3 else {}
        self.axes = {name: random.sample(labels, len(labels)) for name, labels in self.axes.items()}
        self.places = {name: random.choice(["lines", "lines", "columns", "headings"]) for name in self.axes}
        self.places["kernel"] = place = random.choice(["lines", "columns", "columns", "headings", "cells"])
        if self.runs in TOLD_BY_ORDER:  # only a side's word or a test can be told from the rest of a heading
            sharing = [name for name in self.axes if self.places[name] == place == "columns" and name != "test"]
            self.places |= dict.fromkeys(sharing, "lines")
        is_reordered = self.runs in TOLD_BY_WORDS and place != "cells" and random.random() < 0.5
        self.axes["kernel"] = self.runs[::-1] if is_reordered else self.runs
        self.order = random.sample(list(self.axes), len(self.axes))
        self.unit = random.choice(["t/s", "tok/s", "ms", "us"])
        self.unit_place = random.choice(["cells", "columns", "above", "nowhere"])
        if self.unit_place == "nowhere" and "test" in self.axes:
            self.unit = "t/s"  # which a phase's name means
        self.has_speedups = place == "columns" and random.random() < 0.5
        self.spread = random.choice(["", " ± 0.31"])
        self.style, self.has_extras = random.choice(STYLES), random.random() < 0.3
        self.values = {}

    def at(self, place):
        """Each combination of the labels there."""
        names = [name for name in self.order if self.places[name] == place]
        return [dict(zip(names, labels, strict=True)) for labels in product(*(self.axes[name] for name in names))]

    def value(self, labels):
        return self.values.setdefault(frozenset(labels.items()), round(self.random.uniform(20, 900), 2))

    def speedup(self, labels):
        old, new = (self.value(labels | {"kernel": run}) for run in self.runs)
        return old / new if self.unit in ("ms", "us") else new / old

    def cell(self, labels):
        runs = [labels["kernel"]] if "kernel" in labels else self.runs
        figures = " → ".join(f"{self.value(labels | {'kernel': run}):.2f}{self.spread}" for run in runs)
        return f"{figures} {self.unit}" if self.unit_place == "cells" else figures

    def table(self, above):
        columns = self.at("columns")
        unit = f" ({self.unit})" if self.unit_place == "columns" else ""
        others = [labels for labels in columns if self.has_speedups and labels["kernel"] == self.runs[0]]
        header = [
            *(self.at("lines")[0] or ["setup"]),
            *((" ".join(one.values()) or "result") + unit for one in columns),
        ]
        lines = [header + ["speedup"] * len(others) + ["VRAM (MiB)", "notes"] * self.has_extras]
        for number, labels in enumerate(self.at("lines")):
            cells = [*(labels.values() or ["usual"]), *(self.cell(above | labels | one) for one in columns)]
            cells += [f"{self.speedup(above | labels | one):.2f}x" for one in others]
            lines.append(cells + [str(5000 + number), f"see {'abcdefghijklmnopq'[number % 17]}"] * self.has_extras)
        return [*([f"Figures in {self.unit}:", ""] if self.unit_place == "above" else []), *_table(lines, self.style)]

    def sections(self, combinations, depth=0):
        if depth == len(combinations[0]):
            return [*self.table(combinations[0]), ""]
        lines = []
        for label, own in groupby(combinations, lambda labels: list(labels.values())[depth]):
            lines += [f"{'#' * (depth + 2)} {label}", "", *self.sections(list(own), depth + 1)]
        return lines

    def layout(self):
        text = "\n".join(self.sections(self.at("headings")))
        names = [name for name in self.axes if name != "kernel"]
        pairs = [dict(zip(names, labels, strict=True)) for labels in product(*map(self.axes.get, names))]
        is_told = self.runs in TOLD_BY_WORDS or self.has_speedups or self.places["kernel"] == "cells"
        lacks_direction = self.unit_place == "nowhere" and "test" not in self.axes and not self.has_speedups
        speedups = sorted(map(self.speedup, pairs))
        return Layout(text, speedups, self.unit, self.runs, "isa" in self.axes and not is_told, lacks_direction)
