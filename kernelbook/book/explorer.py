"""A picture with a slider for each of its arguments."""

import html
from collections.abc import Callable, Sequence
from inspect import signature
from time import perf_counter
from typing import Any

import ipywidgets
from IPython.display import display

from kernelbook.book.plots.style import Picture
from kernelbook.errors import InputError

_DPI = 104  # as wide as the static pictures are shown, and three times as fast to draw


class _Explorer(ipywidgets.VBox):
    """JupyterLab shows the widget. A report or a stored notebook has no kernel, and shows the first picture."""

    def __init__(self, children: Sequence[ipywidgets.Widget], first: Picture) -> None:
        super().__init__(children)
        self._first = first

    def _repr_mimebundle_(self, **options: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        png, metadata = self._first._repr_png_()
        still = {"image/png": png, "text/plain": repr(self._first)}
        return super()._repr_mimebundle_(**options) | still, {"image/png": metadata}


def explore(draw: Callable[..., Picture], **choices: Sequence[Any]) -> None:
    """Show `draw` at its default arguments, under a slider for each of `choices`."""
    sliders, defaults = {}, signature(draw).parameters
    for name, options in choices.items():
        start = defaults[name].default
        options = list(options) if start in options else sorted([*options, start])
        looks = {"style": {"description_width": "9em"}, "layout": {"width": "32em"}}
        sliders[name] = ipywidgets.SelectionSlider(
            options=options, value=start, description=name, continuous_update=False, **looks
        )
    first = draw()  # outside a callback, so that a fault stops a report
    image, status = (
        ipywidgets.Image(value=first.png(_DPI), layout={"max_width": "100%", "width": "890px"}),
        ipywidgets.HTML(),
    )

    def redraw(change: object) -> None:
        start = perf_counter()
        try:
            image.value = draw(**{name: slider.value for name, slider in sliders.items()}).png(_DPI)
            image.layout.visibility, status.value = (
                "visible",
                f"<small>Drawn in {perf_counter() - start:.2f} s.</small>",
            )
        except InputError as error:
            image.layout.visibility, status.value = "hidden", html.escape(str(error))

    for slider in sliders.values():
        slider.observe(redraw, "value")
    display(_Explorer([*sliders.values(), status, image], first))
