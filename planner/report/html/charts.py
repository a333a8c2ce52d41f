"""What the pages have in common: axes, bars and the templates. Positions are percentages, so text keeps its size."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from math import ceil, floor, log10
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from planner import __version__
from planner.report import text

GRID = 4000  # columns across a strip
SERIES_COLOURS = 8


class Tick(NamedTuple):
    at: float
    label: str


class Scale(NamedTuple):
    low: float
    high: float
    values: list[float]  # to be marked
    logarithmic: bool = False

    def at(self, value: float) -> float:
        warp: Callable[[float], float] = log10 if self.logarithmic else float
        return round(100 * (warp(value) - warp(self.low)) / (warp(self.high) - warp(self.low)), 2)

    def ticks(self, label: Callable[[float], str]) -> list[Tick]:
        return [Tick(self.at(value), label(value)) for value in self.values]


def round_values(low: float, high: float, most: int = 6) -> list[float]:
    """Multiples of 1, 2 or 5 times a power of ten, between the two."""
    power = 10.0 ** floor(log10((high - low) / most))
    step = next(factor * power for factor in (1, 2, 5, 10) if (high - low) / (factor * power) <= most)
    return [index * step for index in range(ceil(low / step), floor(high / step) + 1)]


def linear_scale(low: float, high: float, room: float = 0.06) -> Scale:
    """With a little room at both ends, but none below zero."""
    room *= max(high - low, high / 10) or 1
    low, high = max(0, low - room), high + room
    return Scale(low, high, round_values(low, high))


def log_scale(low: float, high: float, room: float = 0.06) -> Scale:
    if high < 4 * low:
        return linear_scale(low, high, room)
    room = (high / low) ** room
    low, high = low / room, high * room
    powers = range(floor(log10(low)), ceil(log10(high)))
    factors = (1, 2, 5) if high < 300 * low else (1,)
    return Scale(low, high, [v for p in powers for f in factors if low <= (v := f * 10.0**p) <= high], True)


def short(value: float) -> str:
    """To three digits: 1.5M."""
    value = float(f"{value:.3g}")
    scales = {"T": 1e12, "B": 1e9, "M": 1e6, "k": 1e3}
    suffix, scale = next((each for each in scales.items() if value >= each[1]), ("", 1))
    return f"{value / scale:,g}{suffix}"


class Part(NamedTuple):
    kind: str  # a class of the style sheet
    start: float
    width: float
    tip: str


def stacked(values: Mapping[str, float], whole: float, tip: Callable[[str, float], str]) -> list[Part]:
    parts, start = [], 0.0
    for kind, value in values.items():
        if value > 0:
            parts.append(Part(kind, round(start, 2), round(100 * value / whole, 2), tip(kind, value)))
            start += 100 * value / whole
    return parts


def strip_path(spans: Iterable[tuple[float, float]], y: float, gap: int = 0) -> str:
    """Strokes at one height for spans from 0 to 1. What the grid cannot tell apart is joined, which bounds the size."""
    runs: list[list[int]] = []
    for start, end in sorted(spans):
        left, right = round(GRID * max(0, start)), round(GRID * end)
        right = max(left + 2, right - gap * (right - left >= 7 * gap))
        if runs and left < runs[-1][1] + 3:
            runs[-1][1] = max(runs[-1][1], right)
        else:
            runs.append([left, right])
    return "".join(f"M{left} {y:g}H{right}" for left, right in runs)


def render(template: str, **values: Any) -> str:
    pages = Environment(
        loader=PackageLoader("planner.report.html"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    pages.filters |= {"seconds": text.seconds, "size": text.size, "figure": text.figure}
    pages.filters |= {"percent": "{:.1%}".format}
    page = pages.get_template(template).render(version=__version__, grid=GRID, **values)
    return page.encode(errors="replace").decode()  # JSON can spell half a surrogate pair, and UTF-8 cannot
