"""The page's figures, as SVG images. Users' text appears only in the HTML legends and as plain glyphs."""

import base64
import io
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from itertools import cycle
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas
from matplotlib.figure import SubFigure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from acclimate.bench.results import Embedding
from acclimate.bench.summary import Column, Figure, Outcome, Section
from acclimate.bench.tables import Table

_PALETTE = (
    "#2563eb #ea580c #16a34a #dc2626 #9333ea #0891b2 #ca8a04 #db2777 #78350f #111827 "
    "#93c5fd #fdba74 #86efac #fca5a5 #d8b4fe #67e8f9 #fde047 #4d7c0f #1e3a8a #0f766e"
)
_UNADAPTED = "#9ca3af"
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,
    "svg.hashsalt": "acclimate",
    "font.size": 9,
    "text.color": "#374151",
    "axes.labelcolor": "#374151",
    "axes.edgecolor": "#d1d5db",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "grid.color": "#eef0f3",
    "xtick.color": "#d1d5db",
    "ytick.color": "#d1d5db",
    "xtick.labelcolor": "#4b5563",
    "ytick.labelcolor": "#4b5563",
    "figure.constrained_layout.use": True,
}
_WIDTH = 11.5
_POINTS = 60  # along a stream
_WINDOW = 64  # images; fewer give a line that is mostly noise


def styled() -> AbstractContextManager[None]:
    return matplotlib.rc_context(_STYLE)


def colours(names: Sequence[str]) -> dict[str, str]:
    palette = cycle(_PALETTE.split())
    return {name: _UNADAPTED if name == "source" else next(palette) for name in names}


def bars(table: Table, colour: Sequence[str]) -> str:
    """A group of bars for each heading, with the spread over seeds."""
    axes = _axes(3.2)
    drawn = [
        ([(k, value) for k, value in enumerate(values) if isinstance(value, Figure)], shade)
        for values, shade in zip(table.rows.values(), colour, strict=True)
    ]
    drawn = [(figures, shade) for figures, shade in drawn if figures]
    for number, (figures, shade) in enumerate(drawn):
        width = 0.8 / len(drawn)
        places = [k - 0.4 + (number + 0.5) * width for k, _ in figures]
        spreads = [figure.spread or np.nan for _, figure in figures]
        means = [figure.mean for _, figure in figures]
        axes.bar(places, means, 0.92 * width, color=shade)
        if not np.isnan(spreads).all():
            axes.errorbar(places, means, spreads, fmt="none", ecolor="#374151", elinewidth=0.7)
    axes.set_xticks(range(len(table.headings)), [heading.short for heading in table.headings])
    axes.set_xlim(-0.6, len(table.headings) - 0.4)
    return _encoded(axes.figure)


def along_stream(section: Section, column: Column, colour: Mapping[str, str]) -> str:
    """Error in windows along the stream, averaged over seeds. Shifts that reset are laid end to end."""
    axes = _axes(3.2)
    stages: list[tuple[float, str]] = []
    for row in section.rows:
        outcomes = [outcome for outcome in section.seeds(row, column).values() if outcome.complete]
        if not outcomes:
            continue
        parts = len(outcomes[0].scores)
        points = max(2, min(max(6, _POINTS // parts), outcomes[0].costs[0].images // _WINDOW))
        for part in range(parts):
            places, errors = _coarse([outcome.scores[part].curve for outcome in outcomes], points)
            axes.plot((part + places) / parts, errors, color=colour[row], linewidth=1.4)
        scores = enumerate(outcomes[0].scores)
        stages = [((part + start) / parts, name) for part, score in scores for start, name in score.stages]
    if len(stages) > 1:
        starts = np.array([start for start, _ in stages])
        ends = np.append(starts[1:], 1)
        for start, end in zip(starts[1::2], ends[1::2], strict=True):
            axes.axvspan(start, end, color="#f5f6f8", zorder=0, linewidth=0)
        axes.set_xticks((starts + ends) / 2, [name.replace("_", "\n") for _, name in stages], fontsize=8)
    else:
        axes.set_xticks([0, 0.5, 1], ["start", "half-way", "end"])
    axes.set_xlim(0, 1)
    return _encoded(axes.figure)


def against_cost(section: Section, column: Column, colour: Mapping[str, str]) -> str:
    axes = _axes(3.2)
    points = []
    for row in section.rows:
        rate, error = (section.figure(row, column, measure) for measure in (Outcome.rate, Outcome.error))
        if rate and error:
            points.append((rate.mean, error.mean, row))
    for number, (speed, height, row) in enumerate(sorted(points)):
        axes.scatter(speed, height, s=60, color=colour[row], edgecolors="white", zorder=3)
        offset = (0, -13 if number % 2 else 7)  # neighbours' labels go on opposite sides
        axes.annotate(
            row, (speed, height), xytext=offset, textcoords="offset points", ha="center", fontsize=8
        )
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5, 7)))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_xlabel("Images per second (further right is cheaper)")
    axes.margins(0.1, 0.2)
    return _encoded(axes.figure)


def features(embedding: Embedding, colour: Sequence[str]) -> str:
    canvas = Canvas(figsize=(_WIDTH, 3.7))
    panels = {
        "Source images": embedding.source,
        "Shifted images, before adapting": embedding.before,
        "Shifted images, after adapting": embedding.after,
    }
    for axes, (title, points) in zip(
        canvas.subplots(1, 3, sharex=True, sharey=True), panels.items(), strict=True
    ):
        x, y, classes = zip(*points, strict=True)
        axes.scatter(x, y, s=9, c=[colour[k] for k in classes], linewidths=0, alpha=0.85, rasterized=True)
        axes.set(title=title, xticks=[], yticks=[])
        axes.spines[:].set_visible(True)
    return _encoded(canvas)


def _coarse(curves: Sequence[Sequence[float | None]], points: int) -> tuple[np.ndarray, np.ndarray]:
    """Places from 0 to 1 and the mean there, over at most `points` windows, without the unscored."""
    places = np.concatenate([(np.arange(len(curve)) + 0.5) / len(curve) for curve in curves])
    values = np.concatenate([np.array(curve, float) for curve in curves])
    known = ~np.isnan(values)
    windows = (places[known] * points).astype(int)
    counts = np.bincount(windows)
    used = np.flatnonzero(counts)
    return (used + 0.5) / points, np.bincount(windows, values[known])[used] / counts[used]


def _axes(height: float) -> Axes:
    return Canvas(figsize=(_WIDTH, height)).add_subplot(ylabel="Error (%)")


def _encoded(canvas: Canvas | SubFigure) -> str:
    svg = io.BytesIO()
    canvas.figure.savefig(svg, format="svg", dpi=160, metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"
