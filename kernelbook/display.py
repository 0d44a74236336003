"""Results that read well both in a terminal and in a notebook."""

import textwrap

from kernelbook.text import Table

Section = tuple[str, str]  # a label and its text
RECORD_KEY = "kernelbook"  # in the metadata of a cell's output: the results for the report's JSON


class Displayed:
    def sections(self) -> list[Section]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return "\n".join(
            textwrap.fill(text, 100, initial_indent=f"{label:<12}", subsequent_indent=" " * 12, break_long_words=False)
            for label, text in self.sections()
        )

    def _repr_html_(self) -> str:
        labels, texts = zip(*self.sections(), strict=True)
        return Table(labels, [texts]).sideways_html()


def duration(seconds: float) -> str:
    """Three digits, in the unit that suits them."""
    rounded = float(f"{seconds:.3g}")
    scale, unit = (1, "s") if rounded >= 1 else (1e3, "ms") if rounded >= 1e-3 else (1e6, "us")
    return f"{rounded * scale:g} {unit}"
