"""Data classes of the page, and text formatting. All text is unescaped; the templates escape it."""

import base64
from dataclasses import dataclass, field
from functools import cached_property

import pandas as pd

type Legend = tuple[tuple[str, str], ...]  # color and label of each category


@dataclass(frozen=True)
class MapFigure:
    """A rasterized map with either a color bar or a categorical legend."""

    file_stem: str
    title: str
    png: bytes
    width: int
    height: int
    sample_labels: tuple[tuple[float, float, str], ...]  # left and top as fractions of the map, and the sample name
    color_bar: tuple[tuple[str, ...], str, str] | None = None  # colormap, minimum label, maximum label
    legend: Legend = ()
    caption: str = ""  # replaces the title on the page, where the card has a heading

    @cached_property
    def data_uri(self) -> str:
        """The PNG as a base64 data URI."""
        return "data:image/png;base64," + base64.b64encode(self.png).decode()


@dataclass(frozen=True)
class LineChart:
    """A line over evenly spaced x labels. Heights are fractions of the y axis."""

    file_stem: str
    title: str
    x_label: str
    y_label: str
    points: list[tuple[str, float, bool]]  # x label, height, and whether the point is selected
    y_ticks: list[tuple[str, float]]  # label and height


@dataclass(frozen=True)
class ReportTable:
    """A table of formatted cells."""

    title: str
    header: list[str]
    is_numeric: list[bool]
    rows: list[list[str]]


@dataclass(frozen=True)
class StackedBars:
    """The composition of several groups, as one horizontal bar each."""

    legend: Legend  # one entry per type
    rows: list[tuple[str, str, list[float]]]  # group name, note, and the proportion of each entry of `legend`


@dataclass(frozen=True)
class Card:
    """A framed group of figures and notes."""

    maps: list[MapFigure] = field(default_factory=list)
    title: str = ""
    notes: list[str] = field(default_factory=list)
    chart: LineChart | None = None


@dataclass
class ReportSection:
    """A heading, a paragraph, cards and tables. Tables without rows are not rendered."""

    anchor: str
    title: str
    sentences: list[str]
    cards: list[Card] = field(default_factory=list)
    tables: list[ReportTable] = field(default_factory=list)
    bars: StackedBars | None = None


@dataclass(frozen=True)
class Finding:
    """An entry of the summary, with the anchor of the section that supports it."""

    text: str
    anchor: str
    is_warning: bool = False


def build_table(
    title: str, frame: pd.DataFrame, columns: dict[str, tuple[str, str]], max_rows: int | None = None
) -> ReportTable:
    """Format `frame`. `columns` maps a column name to its heading and format spec; absent columns are omitted."""
    if max_rows is not None and len(frame) > max_rows:
        title, frame = f"{title} ({max_rows} of {len(frame):,})", frame.head(max_rows)
    names = [name for name in columns if name in frame]
    headings, format_specs = zip(*(columns[name] for name in names), strict=True)
    rows = [list(map(_format_cell, row, format_specs, strict=True)) for row in frame[names].itertuples(index=False)]
    return ReportTable(title, list(headings), list(map(bool, format_specs)), rows)


def _format_cell(value: object, format_spec: str) -> str:
    if pd.isna(value):
        return "–"
    return ("yes" if value else "no") if isinstance(value, bool) else format(value, format_spec)


def format_enumeration(names: list[str], max_count: int = 4) -> str:
    """Join `names` as in "a, b and c", abbreviating those beyond `max_count` as "and N more"."""
    if len(names) > max_count:
        return f"{', '.join(names[:max_count])} and {len(names) - max_count} more"
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by the singular or plural of `noun`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
