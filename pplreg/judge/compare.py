"""Judges a trace against a reference: a change must be both significant and large to fail."""

import math
from dataclasses import dataclass, field, replace
from statistics import NormalDist

import numpy as np

from pplreg.core.findings import Compared
from pplreg.core.records import NoiseFloor, Tolerance
from pplreg.core.result import Measure
from pplreg.core.trace import Array, Differences, Trace
from pplreg.judge.differences import differences
from pplreg.judge.floor import LEAST_CORRELATION

FALSE_ALARM_RATE = 1e-3  # for a whole suite
_TESTS_PER_CASE = 24  # six measures, against the baseline and up to three twins
_LEAST_SUITE_SIZE = 100  # so that a case has the same limits in every suite of up to this size

# How large a change must be, however significant. Harmless changes round a little more or less than the
# calibration does, and carry a small real bias.
_LARGE_SCATTER = 1.5  # times the floor: the new kernels would have to round nearly twice as much
_LEAST_ADDED_SCATTER = 1.5e-3  # nats: what a few more half-precision roundings add to a very low floor
_LARGE_BIAS = 0.25  # of the noise of one token
_LARGE_WINDOW = 2.5  # times the worst window in calibration
_LARGE_TOKEN = 5.0  # times the worst token in calibration
_LEAST_TOKEN_PEAK = 3.0  # times the floor; a short calibration sees little of the tail
_HEAVY_TAIL_SHARE = 0.1  # of tokens that may have been sent to another expert
_SURE_SCATTER = 1.25  # from simulation

# Other kernels round on other grids. Part of that error is systematic: no perturbation rounds it anew, and no
# number of tokens averages it out. So every limit is widened, and a bias must exceed the noise of one token.
OTHER_KERNELS = 2.5
OTHER_MACHINE = 3.0
_LARGE_BIAS_OF_OTHER_KERNELS = 1.25
# Of scatter, in nats. Beyond it, the probability of every likely token could move sevenfold and still pass.
WIDEST_LIMIT = 2.0


@dataclass(frozen=True)
class Limits:
    suite_size: int = 1
    slack: float = 1.0
    tolerance: Tolerance = field(default_factory=Tolerance)

    def z(self, tests: int = 1) -> float:
        """The standard errors that keep the suite's false alarms, on both sides, under the rate."""
        count = max(self.suite_size, _LEAST_SUITE_SIZE) * _TESTS_PER_CASE * tests
        return -NormalDist().inv_cdf(FALSE_ALARM_RATE / count / 2)


def _standard_error(correlation: float, chunks: int, tokens: int) -> float:
    """Of a mean, in units of one token's noise."""
    return math.sqrt((correlation + (1 - correlation) / tokens) / chunks)


def _tamed(values: Array, floor: NoiseFloor) -> Array:
    if not floor.heavy_tails:
        return values
    bound = np.quantile(np.abs(values), 1 - _HEAVY_TAIL_SHARE)
    return np.asarray(values.clip(-bound, bound))


def _measures(change: Differences, floor: NoiseFloor, limits: Limits) -> list[Measure]:
    chunks, tokens = change.nll.shape
    explicit, slack = limits.tolerance, limits.slack

    def bias_limit(noise: float, correlation: float, over: int) -> float:
        significant = limits.z(chunks // over) * _standard_error(correlation, over, tokens)
        large = _LARGE_BIAS if limits.slack == 1 else _LARGE_BIAS_OF_OTHER_KERNELS
        return slack * noise * max(large, significant)

    def nll_measure(name: str, percent: float | None, over: int) -> Measure:
        nll = change.nll if percent else _tamed(change.nll, floor)
        means = nll.reshape(chunks // over, -1).mean(axis=1)
        value = float(means[np.abs(means).argmax()])
        limit = math.log1p(percent / 100) if percent else bias_limit(floor.nll, floor.nll_correlation, over)
        return Measure.model_validate({"name": name, "value": value, "limit": limit})

    uncertainty = math.hypot(_standard_error(LEAST_CORRELATION, chunks, tokens), floor.samples**-0.5)
    large = max(_LARGE_SCATTER, math.hypot(1, _LEAST_ADDED_SCATTER / floor.scatter))
    scatter_limit = explicit.scatter or slack * max(large, 1 + limits.z() * floor.spread * uncertainty)
    # A suite that allows more scatter allows its outliers and its chance bias to grow in step.
    slack = max(slack, (explicit.scatter or 0) / _LARGE_SCATTER)
    scatter = float(_tamed(change.distance, floor).mean()) / floor.scatter
    sharpness = float(_tamed(change.entropy, floor).mean())
    measures = [
        Measure(name="scatter", value=scatter, limit=scatter_limit),
        nll_measure("total", explicit.total, chunks),
        Measure(
            name="sharpness",
            value=sharpness,
            limit=bias_limit(floor.entropy, floor.entropy_correlation, chunks),
        ),
        nll_measure("chunk", explicit.chunk or (explicit.total if chunks == 1 else None), 1),
    ]
    if floor.heavy_tails:
        return measures
    window_limit = slack * _LARGE_WINDOW * floor.window_peak / floor.scatter
    token_limit = slack * _LARGE_TOKEN * max(floor.token_peak / floor.scatter, _LEAST_TOKEN_PEAK)
    return [
        *measures,
        Measure(name="window", value=float(change.windows.max()) / floor.scatter, limit=window_limit),
        Measure(name="token", value=float(change.distance.max()) / floor.scatter, limit=token_limit),
    ]


def onset(change: Differences, floor: NoiseFloor, limit: float) -> int:
    """The position from which the distance stays, on balance, over the limit."""
    excess = np.log(change.distance.mean(axis=0) / (floor.scatter * limit) + 0.1)
    balance = np.concatenate([[0], excess.cumsum()])
    return change.first_position + min(int(balance.argmin()), excess.size - 1)


def _would_catch(measures: list[Measure], change: Differences, floor: NoiseFloor) -> tuple[float, float]:
    """A fault that just reaches a limit is caught half the time at best, as the noise may go either way."""
    scatter, total = measures[:2]
    noise = floor.nll * _standard_error(floor.nll_correlation, *change.nll.shape)
    added = floor.scatter * math.sqrt(max(scatter.limit**2 - min(scatter.value, 1) ** 2, 0))
    return total.limit + max(abs(total.value), 2 * noise), _SURE_SCATTER * added


def compare(
    reference: Trace, trace: Trace, floor: NoiseFloor, limits: Limits, reverse: bool = False
) -> Compared:
    """`reverse` gives changes as from the trace to the reference, still over the reference's top tokens."""
    change = differences(reference, trace)
    if reverse:
        change = replace(change, nll=-change.nll, entropy=-change.entropy)
    measures = _measures(change, floor, limits)
    declared = limits.tolerance.floor or limits.tolerance.scatter
    meaningless = not declared and measures[0].limit * floor.scatter > WIDEST_LIMIT
    same_bits = trace.digests == reference.digests
    return Compared(measures, change, floor, same_bits, meaningless, _would_catch(measures, change, floor))


def scatter_between(reference: Trace, trace: Trace) -> float:
    return float(differences(reference, trace).distance.mean())
