"""What each analysis hands to the page: words, tables, figures, and what it lacked."""

import contextlib
import io
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import matplotlib
from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from PIL import Image

from maple_train.evaluation.benchmarks import SOURCES
from maple_train.evaluation.results import METRICS

_DPI = 144
# Okabe and Ito's palette, which survives the common kinds of colour blindness.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#b5a800")


@dataclass(frozen=True)
class Table:
    caption: str
    header: list[str]
    rows: list[list[str]]
    strong: frozenset[tuple[int, int]] = frozenset()
    """The (row, column) of cells to stress."""


@dataclass(frozen=True)
class Picture:
    name: str
    caption: str
    png: bytes
    numbers: Any
    """All that the figure shows, for its JSON file."""

    @property
    def width(self) -> int:
        """In CSS pixels, of which an inch has 96, so that small figures are not blown up."""
        return Image.open(io.BytesIO(self.png)).width * 96 // _DPI


@dataclass(frozen=True)
class Missing:
    what: str
    command: str


@dataclass(frozen=True)
class Part:
    title: str
    introduction: str
    blocks: list[Table | Picture | Missing | str] = field(default_factory=list)


def score_title(task: str, metric: str) -> str:
    return f"{SOURCES[task].title} {METRICS[metric]}" + (", %" if metric == "accuracy" else "")


def shown(metric: str, value: float) -> float:
    """A score in the unit that figures use."""
    return 100 * value if metric == "accuracy" else value


@contextlib.contextmanager
def style() -> Iterator[None]:
    cjk = sorted({font.name for font in font_manager.fontManager.ttflist if "Sans CJK" in font.name})
    settings: Any = {
        "font.family": ["DejaVu Sans", *cjk[:1]],
        "font.size": 9,
        "axes.titlesize": 10,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.formatter.useoffset": False,
        "legend.frameon": False,
        "text.parse_math": False,  # run names and tokens may hold dollar signs
    }
    with matplotlib.rc_context(settings):
        yield


def panels(rows: int, columns: int, width: float = 3.6, height: float = 2.8) -> tuple[Figure, Any]:
    """A figure and its [rows, columns] axes, each about `width` by `height` inches."""
    figure = Figure(
        figsize=(width * columns + 0.6, height * rows + 0.3), layout=ConstrainedLayoutEngine(h_pad=0.08)
    )
    return figure, figure.subplots(rows, columns, squeeze=False)


def wrapped_panels(count: int, height: float = 2.8) -> tuple[Figure, list[Any]]:
    """`count` axes, in rows of up to three."""
    columns = 2 if count == 4 else min(count, 3)
    figure, axes = panels(-(-count // columns), columns, width=4.2, height=height)
    for unused in axes.flat[count:]:
        unused.remove()
    return figure, list(axes.flat[:count])


def png(figure: Figure) -> bytes:
    stream = io.BytesIO()
    figure.savefig(stream, format="png", dpi=_DPI)
    return stream.getvalue()
