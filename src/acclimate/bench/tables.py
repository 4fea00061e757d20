"""A section's tables, as numbers. `formats` writes them out."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from acclimate.bench.results import Score
from acclimate.bench.summary import Column, Figure, Outcome, Section, over_seeds
from acclimate.data.corruptions import CORRUPTIONS, EXTRA_CORRUPTIONS

NOT_APPLICABLE = "n/a"
MEAN = "Mean"

# The papers' abbreviations, which let 15 corruptions fit across a page.
_SHORT = (
    "gauss shot impul defoc glass motion zoom snow frost fog bright contr elast pixel jpeg "
    "speck gblur spatt satur"
)
_SHORT_NAMES = dict(zip(CORRUPTIONS + EXTRA_CORRUPTIONS, _SHORT.split(), strict=True))

Value = Figure | str | None


class Heading(NamedTuple):
    name: str
    short: str
    digits: int = 1
    ranked: bool = True  # lower is better, so the lowest is marked
    with_spread: bool = True


class Text(NamedTuple):
    """A table's cell, ready to print."""

    text: str
    spread: str = ""
    best: bool = False
    rank: float | None = None  # from 0 for the lowest value among the methods to 1 for the highest

    def __str__(self) -> str:
        return f"{self.text} ± {self.spread}" if self.spread else self.text


@dataclass(frozen=True)
class Table:
    title: str
    headings: list[Heading]
    rows: dict[str, list[Value]]
    across: str  # what the headings are

    def grid(self, transposed: bool | None = None) -> list[list[Text]]:
        """Rows of text, the header first. By default, a very wide table is turned on its side."""
        if transposed is None:
            transposed = len(self.headings) > 21
        lines = [[Text(self.across if transposed else "Method"), *map(Text, self.rows)]]
        for number, heading in enumerate(self.headings):
            values = [row[number] for row in self.rows.values()]
            lines.append([Text(heading.name if transposed else heading.short), *_texts(values, heading)])
        return lines if transposed else [list(row) for row in zip(*lines, strict=True)]


def headline(section: Section) -> Table:
    """The one table to read first."""
    return by_stream(section) if len(section.columns) > 1 else by_shift(section, next(iter(section.columns)))


def all_tables(section: Section) -> list[Table]:
    tables = [by_stream(section)] if len(section.columns) > 1 else []
    for column in section.columns:
        tables += [by_shift(section, column), *details(section, column), by_class(section, column)]
    return tables


def by_stream(section: Section) -> Table:
    rows = {}
    for row in section.rows:
        values: list[Value] = [_value(section, row, column, Outcome.error) for column in section.columns]
        errors = [
            {
                seed: outcome.error()
                for seed, outcome in section.seeds(row, column).items()
                if outcome.complete
            }
            for column in section.columns
        ]
        everywhere = [seed for seed in errors[0] if all(seed in column for column in errors)]
        mean = over_seeds(fmean(column[seed] for column in errors) for seed in everywhere)
        rows[section.row_name(row)] = [*values, NOT_APPLICABLE if NOT_APPLICABLE in values else mean]
    names = [*map(section.column_name, section.columns), MEAN]
    return Table(
        "Error (%) by stream", [Heading(name, name.replace("_", " ")) for name in names], rows, "Stream"
    )


def by_shift(section: Section, column: Column) -> Table:
    whole = MEAN if section.columns[column].shift else "Stream"
    return _breakdown(section, column, "Shift", lambda score: score.shift_errors, {whole: Outcome.error})


def by_class(section: Section, column: Column) -> Table:
    totals = {"Class mean": _mean_of("class_mean_error"), "All images": _mean_of("image_error")}
    return _breakdown(section, column, "Class", lambda score: score.class_errors, totals)


def details(section: Section, column: Column) -> list[Table]:
    """Calibration, cost and final status; and for a stream that recurs, the error in each cycle."""
    measures: dict[Heading, Callable[[Outcome], float | None]] = {
        Heading("Error (%)", "Error (%)"): Outcome.error,
        Heading("Calibration error (%)", "Calibration error (%)"): _mean_of("calibration_error"),
        _unranked("Images per second"): Outcome.rate,
        _unranked("Peak memory (MB)"): Outcome.memory,
        _unranked("Updates"): lambda outcome: outcome.count("updates"),
        _unranked("Resets"): lambda outcome: outcome.count("resets"),
        _unranked("Rollbacks"): lambda outcome: outcome.count("rollbacks"),
    }
    rows = {
        section.row_name(row): [_value(section, row, column, measure) for measure in measures.values()]
        for row in section.rows
    }
    costs = Table(f"Calibration and cost: {section.column_name(column)}", list(measures), rows, "Measure")
    cycles = _breakdown(
        section, column, "Cycle", lambda score: {str(k): v for k, v in enumerate(score.cycle_errors, 1)}, {}
    )
    return [costs, cycles] if len(cycles.headings) > 1 else [costs]


def _breakdown(
    section: Section,
    column: Column,
    across: str,
    part: Callable[[Score], Mapping[str, float]],
    totals: Mapping[str, Callable[[Outcome], float]],
) -> Table:
    # A finished shift is shown at once. Classes and cycles average over shifts, so they wait for all.
    parts = {
        row: [
            each.averaged(part)
            for each in section.seeds(row, column).values()
            if each.complete or across == "Shift"
        ]
        for row in section.rows
    }
    names = list(dict.fromkeys(name for seeds in parts.values() for values in seeds for name in values))
    short = _SHORT_NAMES if across == "Shift" and len(names) > 6 else {}
    headings = [Heading(name, short.get(name, name), with_spread=len(names) <= 6) for name in names]
    rows: dict[str, list[Value]] = {}
    for row, seeds in parts.items():
        missing = NOT_APPLICABLE if section.refusal(row, column) else None
        rows[section.row_name(row)] = [
            *(over_seeds(values.get(name) for values in seeds) or missing for name in names),
            *(_value(section, row, column, total) for total in totals.values()),
        ]
    title = f"Error (%) by {across.lower()}: {section.column_name(column)}"
    return Table(title, headings + [Heading(name, name) for name in totals], rows, across)


def _value(section: Section, row: str, column: Column, measure: Callable[[Outcome], float | None]) -> Value:
    return NOT_APPLICABLE if section.refusal(row, column) else section.figure(row, column, measure)


def _mean_of(measure: str) -> Callable[[Outcome], float]:
    return lambda outcome: fmean(getattr(score, measure) for score in outcome.scores)


def _unranked(name: str) -> Heading:
    return Heading(name, name, digits=0, ranked=False, with_spread=False)


def _texts(values: list[Value], heading: Heading) -> list[Text]:
    digits = heading.digits
    shown = [round(value.mean, digits) for value in values if isinstance(value, Figure)]
    low, high = min(shown, default=0), max(shown, default=0)
    texts = []
    for value in values:
        if not isinstance(value, Figure):
            texts.append(Text(value or "–"))
            continue
        spread = f"{value.spread:.{digits}f}" if value.spread is not None and heading.with_spread else ""
        rank = (round(value.mean, digits) - low) / (high - low) if heading.ranked and high > low else None
        texts.append(Text(f"{value.mean:,.{digits}f}", spread, rank == 0, rank))
    return texts
