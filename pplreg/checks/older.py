"""Marks the faults that the --against engine has too: the change did not cause them."""

from collections.abc import Iterator
from dataclasses import replace

from pplreg.checks import parity, scoring
from pplreg.checks.auditing import audit
from pplreg.checks.calibration import calibrate
from pplreg.checks.rerun import rerun
from pplreg.checks.trial import Trial
from pplreg.checks.twins import twin_of
from pplreg.core.audit import QUICK
from pplreg.core.findings import (
    Audited,
    BaselineCompared,
    Calibrated,
    Finding,
    Findings,
    Kind,
    Twin,
    TwinCompared,
)
from pplreg.core.trace import Trace
from pplreg.judge.compare import OTHER_MACHINE, compare
from pplreg.judge.decide import is_fault

_RERUNS = 8  # a race that showed once here need not show at once there
_AS_WRONG = 1.5  # other inputs alone can move a wrong op's error that much


def _twin_is_unchanged(trial: Trial, against: Trial, twin: Twin, trace: Trace) -> bool:
    """That both engines disagree with themselves is not enough: the change may have added a fault."""
    if not (found := parity.twin_on_against(trial, twin.kind)):
        return False
    request, theirs = found
    if theirs.digests == trace.digests:
        return True
    calibrated = calibrate(against, request)
    limits = trial.limits(OTHER_MACHINE if trial.lookup.cross_platform else 1)
    floor = calibrated.floor if isinstance(calibrated, Calibrated) else None
    return floor is not None and not compare(theirs, trace, floor, limits).failed


def _has_the_same_wrong_ops(against: Trial, ours: Audited) -> bool:
    twin = twin_of(against, ours.twin.kind) if ours.twin else None
    theirs = audit(against, twin[1] if twin else against.prepared.request(), QUICK)
    if not isinstance(theirs, Audited) or not ours.wrong:
        return False
    return all(
        any(
            r.group == own.group and _AS_WRONG * r.deviation.excess > own.deviation.excess
            for r in theirs.wrong
        )
        for own in ours.wrong
    )


def _their_findings(against: Trial, like: Finding) -> Iterator[Finding]:
    """From the steps that could have given such a finding, each run only when it is asked for."""
    yield (first := scoring.check(against)[0])
    if first.kind is not Kind.NOTHING_WRONG:
        return
    if like.twin:
        yield from parity.check_twin(against, like.twin.kind)
        return
    if not isinstance(like, Calibrated):
        yield from (rerun(against, None, repeat) for repeat in range(1, _RERUNS + 1))
    yield calibrate(against)


def mark(trial: Trial, against: Trial, findings: Findings) -> Findings:
    everything = [finding for found in findings.values() for finding in found]
    case_is_unchanged = any(isinstance(f, BaselineCompared) and not is_fault(f) for f in everything)

    def is_older(finding: Finding) -> bool:
        if not is_fault(finding) or isinstance(finding, BaselineCompared):
            return False
        if isinstance(finding, Audited):
            return _has_the_same_wrong_ops(against, finding)
        if isinstance(finding, TwinCompared):
            assert finding.twin is not None
            return case_is_unchanged and _twin_is_unchanged(trial, against, finding.twin, finding.trace)
        return any(theirs.kind is finding.kind for theirs in _their_findings(against, finding))

    return {check: [replace(f, older=is_older(f)) for f in found] for check, found in findings.items()}
