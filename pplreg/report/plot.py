"""The geometry of a chart: from data to the coordinates that the page's SVG draws."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

_TICKS = 7
_LABEL_HEIGHT, _LETTER_WIDTH = 13, 7


@dataclass(frozen=True)
class Axis:
    title: str
    low: float
    high: float
    ticks: list[tuple[float, str]]
    logarithmic: bool = False

    def share(self, value: float) -> float:
        """How far along the axis the value is. One beyond an end is drawn at that end."""
        scale = math.log if self.logarithmic else float
        value = min(max(value, self.low), self.high)
        return (scale(value) - scale(self.low)) / (scale(self.high) - scale(self.low))


def linear_axis(
    title: str, low: float, high: float, label: Callable[[float], str] = "{:,g}".format, least_step: float = 0
) -> Axis:
    high = high if high > low else low + 1
    rough = max((high - low) / _TICKS, least_step)
    unit = 10.0 ** math.floor(math.log10(rough))
    step = unit * next((factor for factor in (1, 2, 5) if factor * unit >= rough), 10)
    values = (count * step for count in range(math.ceil(low / step), math.floor(high / step) + 1))
    return Axis(title, low, high, [(value, label(value)) for value in values])


def log_axis(title: str, values: Iterable[float]) -> Axis:
    """Whole decades around the values, of which one at least must be finite and over 0."""
    powers = [math.log10(value) for value in values if 0 < value < math.inf]
    low, high = math.floor(min(powers) - 0.1), math.ceil(max(powers) + 0.1)
    ticks = [(10.0**power, f"{10.0**power:g}") for power in range(low, high + 1, math.ceil((high - low) / 6))]
    return Axis(title, 10.0**low, 10.0**high, ticks, logarithmic=True)


class Mark(NamedTuple):
    style: str  # a class of the style sheet
    path: str


class Dot(NamedTuple):
    x: int
    y: int
    label: str
    label_y: int


@dataclass
class Plot:
    """Coordinates are whole pixels, which keeps a page of many charts small."""

    title: str
    across: Axis
    up: Axis
    width: int = 520
    height: int = 220
    caption: str = ""
    marks: list[Mark] = field(default_factory=list)
    dots: list[Dot] = field(default_factory=list)
    legend: dict[str, str] = field(default_factory=dict)  # by style

    left, top = 62, 24

    @property
    def right(self) -> int:
        return self.width - 16

    @property
    def bottom(self) -> int:
        return self.height - 38

    def x(self, value: float) -> int:
        return round(self.left + self.across.share(value) * (self.right - self.left))

    def y(self, value: float) -> int:
        return round(self.bottom - self.up.share(value) * (self.bottom - self.top))

    def _add(self, style: str, meaning: str, path: str) -> None:
        if path:
            self.marks.append(Mark(style, path))
            self.legend |= {style: meaning} if meaning else {}

    def rule(self, style: str, meaning: str, level: float) -> None:
        self._add(style, meaning, f"M{self.left} {self.y(level)}H{self.right}")

    def boxes(self, style: str, meaning: str, boxes: Iterable[tuple[float, float, float, float]]) -> None:
        """Each is left, right, low and high, and stays visible however small it is."""
        corners = ((self.x(x0), self.x(x1), self.y(y0), self.y(y1)) for x0, x1, y0, y1 in boxes)
        paths = (f"M{x0} {y0}V{min(y1, y0 - 1)}H{max(x1, x0 + 1)}V{y0}z" for x0, x1, y0, y1 in corners)
        self._add(style, meaning, "".join(paths))

    def line(self, style: str, meaning: str, points: Iterable[tuple[float, float]]) -> None:
        """It breaks off at a value that is not finite."""
        runs: list[list[str]] = [[]]
        for x, y in points:
            if math.isfinite(y):
                runs[-1].append(f"{self.x(x)} {self.y(y)}")
            else:
                runs.append([])
        self._add(
            style, meaning, "".join(f"M{' '.join(run)}h0" for run in runs if run)
        )  # h0 shows a lone point

    def dot(self, x: float, y: float, label: str) -> None:
        """Its label moves down until it is clear of the others."""
        left, top = self.x(x), self.y(y)
        label_y = top + 4
        for other in sorted(self.dots, key=lambda dot: dot.label_y):
            reach = _LETTER_WIDTH * (2 + len(label if left < other.x else other.label))
            if abs(other.x - left) < reach and abs(other.label_y - label_y) < _LABEL_HEIGHT:
                label_y = other.label_y + _LABEL_HEIGHT
        self.dots.append(Dot(left, top, label, label_y))
