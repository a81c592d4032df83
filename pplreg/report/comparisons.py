"""A comparison of two traces, in words."""

import math

import numpy as np

from pplreg.core.findings import Compared
from pplreg.core.records import NoiseFloor
from pplreg.core.result import Comparison, Measure
from pplreg.core.trace import WINDOW, Differences
from pplreg.judge.compare import WIDEST_LIMIT, onset

SAME_BITS = "every logit has the same bits"
MEASURES = {
    "scatter": "scatter",
    "total": "perplexity",
    "sharpness": "entropy",
    "chunk": "worst chunk",
    "window": f"worst {WINDOW} tokens",
    "token": "worst token",
}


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
    told = ", ".join(f"{at + 1} ({percent(change.nll[at].mean())})" for at in order)
    return f"the chunks with most scatter, and their change in perplexity: {told}"


def _failures(compared: Compared) -> list[str]:
    failed = [measure for measure in compared.measures if measure.failed]
    if (scatter := compared.measure("scatter")).failed:
        # It explains the outliers, and makes the bias limits too tight to mean much.
        failed = [scatter, *(measure for measure in failed if measure.name == "total")]
    elif compared.measure("total").failed and len(compared.change.nll) == 1:
        failed = [measure for measure in failed if measure.name != "chunk"]
    return [_describe(measure, compared.change, compared.floor) for measure in failed]


def _evidence(compared: Compared) -> list[str]:
    floor, scatter = compared.floor.scatter, compared.measure("scatter")
    advice = "If the model is just that noisy, set tolerance.floor for the case."
    if compared.untrusted_floor is not None:
        return [
            *_failures(compared),
            f"it would pass only under this engine's own noise floor of {compared.untrusted_floor:.2g} nats, "
            f"but no more than {floor:.2g} is trusted: a fault must not set its own tolerance. {advice}",
        ]
    if compared.failed:
        return _failures(compared)
    if compared.meaningless:
        return [
            f"the limit would be {scatter.limit * floor:.2g} nats of scatter, "
            f"and one over {WIDEST_LIMIT:g} is too wide to mean anything. {advice}"
        ]
    total, added = compared.would_catch
    return [
        f"scatter is {_times(scatter.value)} times the noise floor; it would have caught a change of "
        f"{percent(total, False)} in perplexity, "
        f"or added scatter of {added:.2g} nats"
    ]


def comparison_record(compared: Compared | None, unmeasured: str = SAME_BITS) -> Comparison:
    """`unmeasured` says why no figures were needed."""
    chunk_limit = compared.measure("chunk").limit if compared else 0
    if compared is None or compared.same_bits:
        return Comparison(measures=[], evidence=[unmeasured], chunk_limit=chunk_limit)
    return Comparison(measures=list(compared.measures), evidence=_evidence(compared), chunk_limit=chunk_limit)
