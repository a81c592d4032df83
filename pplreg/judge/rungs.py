"""Judges the sides of a comparison, such as the rungs of a precision ladder, against the reference."""

import math
from collections.abc import Sequence

import numpy as np

from pplreg.core.divergence import PERCENTILES, Divergence, Spread
from pplreg.core.result import Rung
from pplreg.core.trace import Array, Trace

_COLLAPSED_DIVERGENCE = 2.0  # nats
_COLLAPSED_AGREEMENT = 0.3
_IMPLAUSIBLE_GAIN = -0.1  # losing precision does not take a tenth off perplexity
_BLOCK = 64  # neighbouring tokens err together, so the interval is over blocks of them


def _interval(change: Array) -> tuple[float, float]:
    """At 95% confidence, for the mean of paired changes in NLL."""
    blocks = change if len(change) >= 16 else np.array_split(change.ravel(), max(4, change.size // _BLOCK))
    means = np.array([block.mean() for block in blocks if block.size])
    freedom = max(means.size - 1, 1)
    student = 1.96 + 2.4 / freedom + 3.8 / freedom**2  # within 2% of Student's t from three degrees on
    margin = student * float(means.std()) / math.sqrt(freedom)
    return float(change.mean()) - margin, float(change.mean()) + margin


def fill(rung: Rung, reference: Trace, trace: Trace, divergence: Array) -> None:
    if place := trace.first_nonfinite():
        rung.problem = f"not finite, from position {place[1]} of chunk {place[0] + 1}"
        return
    if not np.isfinite(divergence).all():
        rung.problem = "it rules out a token that the reference expects"
        return
    change = trace.nll.astype(np.float64) - reference.nll
    low, high = (math.expm1(min(bound, 700)) for bound in _interval(change))
    rung.change, rung.change_interval = math.expm1(min(float(change.mean()), 700)), (low, high)
    rung.kl_divergence = max(float(divergence.mean(dtype=np.float64)), 0.0)
    rung.top_token_agreement = float((trace.top_ids[..., 0] == reference.top_ids[..., 0]).mean())
    if rung.kl_divergence > _COLLAPSED_DIVERGENCE or rung.top_token_agreement < _COLLAPSED_AGREEMENT:
        rung.problem = "collapsed: it no longer predicts like the reference"
    elif high < _IMPLAUSIBLE_GAIN or (trace.ppl < 1.01 and reference.ppl > 1.1):
        rung.problem = "implausibly good: it or the reference is computed wrongly"


def _spread(values: Array) -> Spread:
    values = values.astype(np.float64)
    ranked = dict(zip(PERCENTILES, np.percentile(values, list(PERCENTILES.values())), strict=True))
    return Spread(mean=values.mean(), rms=np.sqrt(np.square(values).mean()), **ranked)


def divergence(rung: Rung, reference: Trace, trace: Trace, kl: Array) -> Divergence:
    """Of a rung that has been filled."""
    assert rung.change is not None and rung.top_token_agreement is not None
    return Divergence(
        name=rung.type,
        ppl_ratio=1 + rung.change,
        kl=_spread(np.maximum(kl, 0)),
        probability_change=_spread(np.exp(-trace.nll) - np.exp(-reference.nll)),
        same_top=rung.top_token_agreement,
    )


def rank(rungs: Sequence[Rung]) -> None:
    sound = [rung for rung in rungs if rung.problem is None and rung.kl_divergence is not None]
    for place, rung in enumerate(sorted(sound, key=lambda r: (not r.reference, r.kl_divergence)), 1):
        rung.rank = place
