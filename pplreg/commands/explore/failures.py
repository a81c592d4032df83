"""Which outcomes of a drawn case are worth following up, and when two of them are one failure."""

from typing import get_args

from pplreg.core.findings import Findings, Interrupted, each_finding
from pplreg.core.outcomes import FailureKind, Outcome
from pplreg.judge.decide import outcomes_of

_MOST_TELLING_FIRST = get_args(FailureKind)


def is_refusal(findings: Findings) -> bool:
    """The engine says that it cannot run the draw, and nothing shows that it should."""
    own = findings["scoring"][0]
    if not isinstance(own, Interrupted):
        return False
    excused = own.standing in ("skipped", "inherited")
    return (own.failure.lack in ("setting", "op") and not own.standing) or (
        excused and own.failure.may_be_refusal
    )


def failures(findings: Findings) -> list[Outcome]:
    """Those that the registry lacks come first. Noise is left out: a model of odd sizes may be chaotic."""
    telling = [each for each in each_finding(findings) if not each.is_noise]
    failed = [
        each
        for each in outcomes_of(telling)
        if each.standing == "lost" or (each.state == "failed" and each.standing in (None, "known"))
    ]
    return sorted(
        failed,
        key=lambda each: (
            each.standing == "known",
            _MOST_TELLING_FIRST.index(each.signature.kind) if each.signature else -1,
        ),
    )


def origin(outcome: Outcome) -> object:
    """What stays the same while a failing case is shrunk."""
    signature = outcome.signature
    twin = outcome.twin if signature and signature.kind == "disagreement" else None
    return signature and signature.without_size, outcome.lack, twin


def _may_be_damaged_memory(outcome: Outcome) -> bool:
    signature = outcome.signature
    wordless = signature is not None and signature.signal and not signature.assertion
    return bool(wordless or (signature and signature.kind in ("nonfinite", "variance")))


def is_like(one: Outcome, other: Outcome) -> bool:
    """Damaged memory shows in another way from one process to the next."""
    return origin(one) == origin(other) or (_may_be_damaged_memory(one) and _may_be_damaged_memory(other))
