"""The report's pictures, as SVG inside data addresses."""

import base64
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from matplotlib import rc_context
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

# Text stays text, for the browser's fonts to draw, and a $ in a name is no formula.
_STYLE: dict[Any, Any] = {"svg.fonttype": "none", "svg.hashsalt": "", "text.parse_math": False, "font.size": 9}
_LOOKS = list(product("o^sD", (f"C{number}" for number in range(10))))


@dataclass(frozen=True)
class Curve:
    """One system's values by step. Its number gives it the same colour in every plot."""

    system: str
    number: int
    points: Mapping[Any, Any]


def _data_address(figure: Figure) -> str:
    image = io.BytesIO()
    figure.savefig(image, format="svg", bbox_inches="tight", dpi=150, metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()


def _legend(axes: Axes, handles: Sequence[Artist], labels: Sequence[str], columns: int) -> None:
    axes.legend(
        handles,
        labels,
        loc="upper center",
        bbox_to_anchor=(0.5, -0.14 if axes.axison else 0),
        ncols=columns,
        frameon=False,
        columnspacing=0.8,
        handletextpad=0.3,
    )


def representation_map(points: Mapping[str, Sequence[Sequence[float]]]) -> str:
    with rc_context(_STYLE):
        figure = Figure((3.4, 3.4))
        axes = figure.subplots()
        axes.set_axis_off()
        handles = []
        for number, of_language in enumerate(points.values()):
            xs, ys = zip(*of_language, strict=True)
            marker, colour = _LOOKS[number % len(_LOOKS)]
            handles.append(
                axes.scatter(xs, ys, 12, color=colour, marker=marker, alpha=0.6, linewidths=0, rasterized=True)
            )
        _legend(axes, handles, list(points), 6)
        return _data_address(figure)


def curves(lines: Sequence[Curve]) -> str:
    with rc_context(_STYLE):
        figure = Figure((3.6, 2.3))
        axes = figure.subplots()
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_xlabel("step", loc="right", labelpad=0)
        handles = []
        for line in lines:
            (_, colour), marker = _LOOKS[line.number % len(_LOOKS)], "." if len(line.points) < 10 else None
            handles += axes.plot([*line.points], [*line.points.values()], color=colour, linewidth=1.2, marker=marker)
        _legend(axes, handles, [line.system for line in lines], 4)
        return _data_address(figure)
