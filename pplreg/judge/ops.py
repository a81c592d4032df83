"""Holds the error of an engine's ops against that of a reference engine, on the same nodes."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from pplreg.core.audit import Audit, Growth, KnownRounding, Reading, Rounding
from pplreg.core.result import OpFigures

_LARGE_GROWTH = 1.15  # harmless changes move a product's error by under 1%
_NEGLIGIBLE = 0.25  # of the usual rounding
_MOSTLY_EXPLAINED = 0.4
_CHANCE = 5  # standard errors
_CLEARLY_LESS, _SINGLE_PRECISION = 0.8, 1e-5


def _by_group(audit: Audit) -> dict[str, list[Reading]]:
    groups = defaultdict(list)
    for reading in audit.readings:
        groups[reading.group].append(reading)
    return dict(sorted(groups.items()))


def _pooled(readings: list[Reading]) -> Rounding | None:
    parts = [reading.deviation.rounding for reading in readings if reading.deviation.rounding]
    if not parts:
        return None
    freedom = sum(part.freedom for part in parts)
    size, unexplained = (
        math.sqrt(sum(part.freedom * getattr(part, name) ** 2 for part in parts) / freedom)
        for name in ("size", "unexplained")
    )
    return Rounding(
        size, unexplained, max(parts, key=lambda part: part.freedom * part.size**2).method, freedom
    )


def roundings(audit: Audit) -> dict[str, KnownRounding]:
    """How each group of products rounds, as a baseline keeps it."""
    pooled = {group: _pooled(readings) for group, readings in _by_group(audit).items()}
    return {
        group: KnownRounding(round(found.size, 2), found.method) for group, found in pooled.items() if found
    }


def _clearly_over(size: float, other: float, freedom: float) -> bool:
    return size > max(_LARGE_GROWTH * other, _NEGLIGIBLE) * (1 + _CHANCE / math.sqrt(2 * freedom))


def changes(
    audit: Audit, before: Mapping[str, KnownRounding], slack: float
) -> tuple[list[Growth], dict[str, tuple[str, str]]]:
    """The groups whose error grew in no known way, and those that took another known method."""
    grown, methods = [], {}
    for group, readings in _by_group(audit).items():
        if not (now := _pooled(readings)) or not (then := before.get(group)):
            continue
        if now.unexplained > _MOSTLY_EXPLAINED * now.size > _MOSTLY_EXPLAINED * _NEGLIGIBLE:
            if _clearly_over(now.size / slack, then.size, now.freedom):
                worst = max(readings, key=lambda r: r.deviation.rounding.size if r.deviation.rounding else 0)
                grown.append(Growth(worst, then.size, now.size))
        elif now.method != then.method and _clearly_over(
            max(now.size, then.size), min(now.size, then.size), now.freedom
        ):
            methods[group] = (then.method, now.method)
    return grown, methods


def rms(values: Sequence[float]) -> float:
    return math.hypot(*values) / math.sqrt(len(values))


def errors(audit: Audit) -> dict[str, float]:
    """The relative error of each group."""
    return {group: rms([each.deviation.error for each in some]) for group, some in _by_group(audit).items()}


def figures(audit: Audit, before: Mapping[str, float]) -> dict[str, OpFigures]:
    shapes = {group: {each.nodes[-1].sizes for each in some} for group, some in _by_group(audit).items()}
    return {
        group: OpFigures(error=error, before=before.get(group), shapes=sorted(map(list, shapes[group])))
        for group, error in errors(audit).items()
        if math.isfinite(error + before.get(group, 0))
    }


def more_exact(audit: Audit, before: Audit) -> dict[str, tuple[float, float]]:
    """The groups whose error fell clearly, with their relative error before and now."""
    then, now = errors(before), errors(audit)
    return {
        group: (then[group], error)
        for group, error in now.items()
        if max(error, _SINGLE_PRECISION) < _CLEARLY_LESS * then.get(group, 0)
    }
