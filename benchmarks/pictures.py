"""The pictures in the docs, from the folders that `acclimate bench` wrote.

python benchmarks/pictures.py streams RESULTS docs/gauntlet.png
python benchmarks/pictures.py learn-every RESULTS docs/learn-every.png
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from acclimate.bench.figures import colours, styled
from acclimate.bench.results import Results
from acclimate.bench.summary import Outcome, Section, summarise


def streams(axes: Axes, section: Section) -> None:
    rows = sorted(section.rows, key=lambda row: (row == "auto", row != "source"))
    shades, width = colours(rows[::-1]), 0.84 / len(rows)
    for number, row in enumerate(rows):
        errors = [section.figure(row, column, Outcome.error).mean for column in section.columns]
        places = np.arange(len(errors) + 1) + (number - (len(rows) - 1) / 2) * width
        label = "no adaptation" if row == "source" else row
        bars = axes.bar(places, [*errors, np.mean(errors)], 0.92 * width, color=shades[row], label=label)
        axes.bar_label(bars, fmt="%.0f", fontsize=7)
    names = [
        section.column_name(column).replace("_", "\n").replace(", ", ",\n") for column in section.columns
    ]
    axes.set_xticks(range(len(names) + 1), [*names, "mean"])


def learn_every(axes: Axes, section: Section) -> None:
    (column,) = section.columns
    lines: dict[str, list[tuple[int, float]]] = {}
    for row in section.rows:
        method, _, every = row.partition(" learn_every=")
        lines.setdefault(method, []).append(
            (int(every or 1), section.figure(row, column, Outcome.error).mean)
        )
    shades = colours(sorted(lines))
    for method, points in lines.items():
        if len(points) == 1:
            axes.axhline(points[0][1], color=shades[method], linestyle="--", label=method)
        else:
            axes.plot(*zip(*sorted(points), strict=True), "o-", color=shades[method], label=method)
    ticks = sorted({every for points in lines.values() for every, _ in points})
    axes.set_xscale("log", base=2)
    axes.set_xticks(ticks, map(str, ticks))
    axes.set_xlabel("learn_every")


PICTURES = {"streams": (streams, 9), "learn-every": (learn_every, 5)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("picture", choices=PICTURES)
    parser.add_argument("results", type=Path)
    parser.add_argument("output", type=Path)
    args = parser.parse_args()
    (section,), (draw, width) = summarise(Results(args.results)), PICTURES[args.picture]
    with styled():
        figure = Figure(figsize=(width, 3))
        draw(figure.add_subplot(ylabel="Error (%)"), section)
        figure.legend(loc="outside upper center", ncols=len(section.rows), frameon=False)
        figure.savefig(args.output, dpi=130)


if __name__ == "__main__":
    main()
