"""An interval for a ratio of speeds."""

import math
from collections.abc import Sequence

import numpy as np

_DOUBT = 0.05
# Where a library's code and a model's pages happen to lie moves a time this much, in every round alike.
_LEAST_MARGIN = 0.005


def student(freedom: int, doubt: float) -> float:
    """Student's two-sided quantile. Over the angle whose tangent it is, the density is a cosine's power."""
    angles = np.linspace(0, math.pi / 2, 20_001)
    weights = np.cos((angles[1:] + angles[:-1]) / 2) ** (freedom - 1)
    return math.sqrt(freedom) * math.tan(np.interp(1 - doubt, weights.cumsum() / weights.sum(), angles[1:]))


def ratio(rounds: Sequence[Sequence[tuple[float, float]]], among: int) -> tuple[float, float, float]:
    """With its lowest and highest value. A round holds pairs of seconds, the tested build's first.

    The pairs of one round share their two processes, and with them any bias, so each round counts once.
    """
    gains = np.array([np.median([math.log(theirs / ours) for ours, theirs in pairs]) for pairs in rounds])
    margin = student(len(gains) - 1, _DOUBT / among) * gains.std(ddof=1) / math.sqrt(len(gains))
    middle, margin = float(gains.mean()), math.hypot(margin, _LEAST_MARGIN)
    return math.exp(middle), math.exp(middle - margin), math.exp(middle + margin)
