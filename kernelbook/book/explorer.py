"""A picture with a slider for each of its arguments."""

import base64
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
_LIVE = ".kernelbook-sliders:not(.jupyter-widgets-disconnected)"
# Three outputs: this, the widget and a still picture. A widget dies with its kernel, and leaves an error or a blank.
_WIDGET_OR_STILL = f"""<style class="kernelbook-choice">
.jp-OutputArea-child:has(.kernelbook-choice) + :not(:has({_LIVE})) {{ display: none; }}
.jp-OutputArea-child:has({_LIVE}) + * {{ display: none; }}
</style>"""


class _Explorer(ipywidgets.VBox):
    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        """Where there are no widgets it shows nothing, since the still picture follows."""
        return super()._repr_mimebundle_(**options) | {"text/html": "", "text/plain": ""}


def _image(picture: Picture) -> str:
    png = base64.b64encode(picture.png(_DPI)).decode()
    return f'<img src="data:image/png;base64,{png}" alt="{html.escape(picture.alt_text())}" style="max-width: 100%">'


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
    shown = ipywidgets.HTML(_image(first))

    def redraw(change: object) -> None:
        start = perf_counter()
        try:
            image = _image(draw(**{name: slider.value for name, slider in sliders.items()}))
            shown.value = f"{image}<br><small>Drawn in {perf_counter() - start:.2f} s.</small>"
        except InputError as error:
            shown.value = html.escape(str(error))
        except Exception as error:  # JupyterLab would only log it, and leave the last picture under the new values
            shown.value = html.escape(f"{type(error).__name__}: {error}")

    for slider in sliders.values():
        slider.observe(redraw, "value")
    display({"text/html": _WIDGET_OR_STILL}, raw=True)
    display(_Explorer([*sliders.values(), shown]).add_class("kernelbook-sliders"), first)
