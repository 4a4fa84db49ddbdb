"""A finished picture, and the themed matplotlib figure that it starts from."""

import base64
import html
import io
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import matplotlib.style
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogFormatterMathtext, NullFormatter
from PIL import Image

from streamschool.draw import theme

SHARPNESS = 2  # image pixels per CSS pixel


@dataclass(frozen=True)
class Picture:
    """A PNG that shows itself in a notebook."""

    png: bytes = field(repr=False)
    alt: str
    figure: Figure = field(repr=False, compare=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        Path(path).write_bytes(self.png)

    def html(self) -> str:
        """A self-contained `<img>` tag."""
        return (
            f'<img src="data:image/png;base64,{self._base64()}" alt="{html.escape(self.alt)}" '
            f'width="{theme.WIDTH}" style="max-width:100%;height:auto">'
        )

    def _repr_mimebundle_(self, **_: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        data = {"image/png": self._base64(), "text/plain": self.alt}
        return data, {"image/png": {"width": theme.WIDTH, "alt": self.alt}}

    def _base64(self) -> str:
        return base64.b64encode(self.png).decode()


@contextmanager
def themed() -> Iterator[None]:
    """The course's style, whatever the user's own matplotlib settings are. Also works as a decorator."""
    with matplotlib.style.context(["default", theme.RC]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # drawn as a box; the alt text has it
        yield


@contextmanager
def figure(title: str, label: object, height: float = 300) -> Iterator[Figure]:
    """A figure with its header drawn and `height` pixels beneath for axes. Call `render` inside the block."""
    from streamschool.draw.sheet import Sheet  # a sheet renders to a Picture

    with themed():
        fig = Sheet(title, label, height).figure
        body = height / (fig.get_figheight() * 72)
        fig.set_layout_engine("constrained", rect=(0.012, 0.015, 0.976, body - 0.015))
        yield fig


def render(fig: Figure, alt: str) -> Picture:
    """Draw `fig` into a PNG of 256 colours, which is a third of the size of a full-colour one."""
    for axis in (axis for ax in fig.axes for axis in (ax.xaxis, ax.yaxis)):
        if isinstance(axis.get_major_formatter(), LogFormatterMathtext):  # mathtext is off
            axis.set_major_formatter(FuncFormatter(lambda value, _: theme.format_number(value)))
        if isinstance(axis.get_minor_formatter(), LogFormatterMathtext):
            axis.set_minor_formatter(NullFormatter())
    canvas = FigureCanvasAgg(fig)
    canvas.draw()
    pixels = Image.frombuffer("RGBA", canvas.get_width_height(), canvas.buffer_rgba(), "raw", "RGBA", 0, 1)
    png = io.BytesIO()
    pixels.convert("RGB").quantize(method=Image.Quantize.FASTOCTREE).save(png, "PNG")
    return Picture(png.getvalue(), f"{fig.get_label()} {alt}".strip(), fig)
