"""The speed of one build beside another's."""

from typing import Literal

from pplreg.core.records import Record, later

Regime = Literal["prompt", "small batches", "generation"]


class Speed(Record):
    """Ratios are of the tested build's speed to the other's, so over 1 is faster."""

    workload: str
    regime: Regime
    tokens: int  # in one call
    ratio: float
    low: float  # all the intervals of a result hold together, at 95% confidence
    high: float
    rounds: int
    tokens_per_second: float
    against_tokens_per_second: float
    least: float | None = None  # the ratio that --max-slowdown allows
    depth: int | None = later()  # the tokens that were already in the cache
    op: str | None = later()  # where only its nodes were timed
    share: float | None = later()  # of the whole work's time, that this op takes
