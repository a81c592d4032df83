"""Judges a trace against a reference: a change must be both significant and large to fail."""

import math
from dataclasses import dataclass, field, replace
from statistics import NormalDist

import numpy as np

from pplreg.core.records import NoiseFloor, Tolerance
from pplreg.core.result import Comparison, Measure
from pplreg.core.trace import Array, Trace
from pplreg.judge.differences import WINDOW, Differences, differences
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

# Other kernels round on other grids. Part of that error is systematic: no perturbation rounds it anew, and no
# number of tokens averages it out. So every limit is widened, and a bias must exceed the noise of one token.
OTHER_KERNELS = 2.5
OTHER_MACHINE = 3.0
_LARGE_BIAS_OF_OTHER_KERNELS = 1.25


@dataclass(frozen=True)
class Policy:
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


def _measures(change: Differences, floor: NoiseFloor, policy: Policy) -> list[Measure]:
    chunks, tokens = change.nll.shape
    explicit, slack = policy.tolerance, policy.slack

    def bias_limit(noise: float, correlation: float, over: int) -> float:
        significant = policy.z(chunks // over) * _standard_error(correlation, over, tokens)
        large = _LARGE_BIAS if policy.slack == 1 else _LARGE_BIAS_OF_OTHER_KERNELS
        return slack * noise * max(large, significant)

    def nll_measure(name: str, percent: float | None, over: int) -> Measure:
        nll = change.nll if percent else _tamed(change.nll, floor)
        means = nll.reshape(chunks // over, -1).mean(axis=1)
        value = float(means[np.abs(means).argmax()])
        limit = math.log1p(percent / 100) if percent else bias_limit(floor.nll, floor.nll_correlation, over)
        return Measure.model_validate({"name": name, "value": value, "limit": limit})

    uncertainty = math.hypot(_standard_error(LEAST_CORRELATION, chunks, tokens), floor.samples**-0.5)
    large = max(_LARGE_SCATTER, math.hypot(1, _LEAST_ADDED_SCATTER / floor.scatter))
    scatter_limit = explicit.scatter or slack * max(large, 1 + policy.z() * floor.spread * uncertainty)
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


def percent(log_ratio: float, signed: bool = True) -> str:
    value = 100 * math.expm1(min(log_ratio, 50))
    digits = 0 if abs(value) >= 100 else 2 if abs(value) >= 0.1 else 4
    return f"{value:{'+' if signed else ''},.{digits}f}%"


def _times(ratio: float) -> str:
    return f"{ratio:,.0f}" if ratio >= 10 else f"{ratio:.1f}" if ratio >= 0.1 else f"{ratio:.1g}"


def _describe(measure: Measure, change: Differences, floor: NoiseFloor) -> str:
    size = f"{_times(measure.value)} times the noise floor"
    limit = f"(limit {_times(measure.limit)})"
    if measure.name == "scatter":
        start = onset(change, floor, measure.limit)
        late = start - change.first_position
        # Late only if the tokens before it agree; a weak fault crosses the limit at random places.
        if late and change.distance[:, :late].mean() < floor.scatter * min(measure.limit, measure.value / 3):
            return f"scatter is {size} {limit}, from position {start} on; earlier positions agree"
        return f"scatter is {size} {limit}, from position {change.first_position} on (the first scored)"
    if measure.name == "sharpness":
        direction = "flatter" if measure.value > 0 else "sharper"
        return (
            f"predictions are {direction}: entropy moved {measure.value:+.2g} nats (limit "
            f"{measure.limit:.2g})"
        )
    if measure.name in ("total", "chunk"):
        chunk = int(np.abs(change.nll.mean(axis=1)).argmax()) + 1
        subject = "perplexity" if measure.name == "total" else f"the perplexity of chunk {chunk}"
        return f"{subject} moved {percent(measure.value)} (limit {percent(measure.limit, False)})"
    values = change.windows if measure.name == "window" else change.distance
    row, column = np.unravel_index(values.argmax(), values.shape)
    start = change.first_position + int(column)
    last = start + min(WINDOW, change.distance.shape[1]) - 1
    place = f"positions {start}-{last} of chunk {row + 1} are" if measure.name == "window" else ""
    return f"{place or f'position {start} of chunk {row + 1} is'} off by {size} {limit}"


def worst_chunks(change: Differences) -> str:
    order = np.argsort(-change.distance.mean(axis=1), kind="stable")[:3]
    return "worst chunks: " + ", ".join(f"{at + 1} ({percent(change.nll[at].mean())})" for at in order)


def compare(
    reference: Trace, trace: Trace, floor: NoiseFloor, policy: Policy, reverse: bool = False
) -> Comparison:
    """`reverse` gives changes as from the trace to the reference, still over the reference's top tokens."""
    change = differences(reference, trace)
    if reverse:
        change = replace(change, nll=-change.nll, entropy=-change.entropy)
    measures = _measures(change, floor, policy)
    by_name = {measure.name: measure for measure in measures}
    scatter, chunk_limit = by_name["scatter"], by_name["chunk"].limit
    if trace.digests == reference.digests:
        return Comparison(measures=[], evidence=["every logit has the same bits"], chunk_limit=chunk_limit)
    failed = [measure for measure in measures if measure.failed]
    if scatter.failed:  # it explains the outliers, and makes the bias limits too tight to mean much
        failed = [scatter, *(measure for measure in failed if measure.name == "total")]
    elif by_name["total"].failed and len(trace.digests) == 1:
        failed = [measure for measure in failed if measure.name != "chunk"]
    evidence = [_describe(measure, change, floor) for measure in failed]
    if not failed:
        added = floor.scatter * math.sqrt(max(scatter.limit**2 - 1, min(scatter.limit, 1) ** 2))
        evidence = [
            f"scatter is {_times(scatter.value)} times the noise floor; it would have caught a change of "
            f"{percent(by_name['total'].limit, False)} in perplexity, or added scatter of {added:.2g} nats"
        ]
    return Comparison(measures=measures, evidence=evidence, chunk_limit=chunk_limit)


def scatter_between(reference: Trace, trace: Trace) -> float:
    return float(differences(reference, trace).distance.mean())
