"""Ratios of speed, in words."""

from collections import Counter
from collections.abc import Sequence

from pplreg.core.result import exit_code
from pplreg.core.speed import Speed

COLUMNS = ("model", "work", "t/s before", "t/s now", "speed", "interval (95%)", "finding")
LEGEND = "Speed is this build's over the other's, so over 1 is faster."
_SAME = "no measurable change"


def _direction(speed: Speed) -> str:
    return "faster" if speed.low > 1 else "slower" if speed.high < 1 else _SAME


def finding(speed: Speed) -> str:
    direction, size = _direction(speed), max(speed.ratio, 1 / speed.ratio) - 1
    told = direction if direction == _SAME else f"{size:.1%} {direction}"
    return (
        told
        + {0: "", 1: ", beyond --max-slowdown", 125: ", but it may be beyond --max-slowdown"}[
            exit_code(speed)
        ]
    )


def cells(speed: Speed) -> list[str]:
    """In the order of COLUMNS."""
    work = speed.regime + (f" of {speed.tokens}" if speed.regime != "generation" else "")
    work += f" at depth {speed.depth}" * bool(speed.depth)
    work += f", {speed.op} alone ({speed.share:.1%} of the time)" if speed.op else ""
    rates = (speed.against_tokens_per_second, speed.tokens_per_second)
    return [
        speed.workload,
        work,
        *("-" if speed.op else f"{rate:,.1f}" for rate in rates),
        f"{speed.ratio:.3f}",
        f"{speed.low:.3f} to {speed.high:.3f}",
        finding(speed),
    ]


def line(speed: Speed) -> str:
    return "{0}, {1}: {4} ({5}), {6}".format(*cells(speed))


def summary(speeds: Sequence[Speed]) -> str:
    counts = Counter(map(_direction, speeds))
    if set(counts) == {_SAME}:
        return f"{_SAME} in speed"
    return ", ".join(
        f"{name} in {counts[name]} of {len(speeds)} timings" for name in ("slower", "faster") if counts[name]
    )


def undecided(speeds: Sequence[Speed]) -> str | None:
    if not any(exit_code(speed) == 125 for speed in speeds):
        return None
    return "an interval holds the limit of --max-slowdown. Raise --duration, or time on a quieter machine."
