"""The checks that a case gets, in the order that they run."""

from collections.abc import Callable, Collection, Mapping

from pplreg.checks import (
    baseline,
    calibration,
    offload,
    ops,
    parity,
    reference,
    rerun,
    sanitizing,
    scoring,
    variables,
)
from pplreg.checks.trial import Trial
from pplreg.core.errors import PplregError
from pplreg.core.findings import Finding, Findings, Interrupted, Kind, each_finding
from pplreg.engine.supervisor import failure_of
from pplreg.judge.decide import outcomes_of

Step = Callable[[Trial], list[Finding]]
CHECKS: Mapping[str, Step] = {
    "scoring": scoring.check,
    "offload": offload.check,
    "variables": variables.check,
    "sanitizer": sanitizing.check,  # before the rerun, so that a race which strikes gets its kernel's name
    "rerun": rerun.check,
    "ops": ops.check,
    "baseline": baseline.check,
    "calibration": calibration.check,
    "parity": parity.check,
}
# These outrank all that a later check could find, and leave it nothing steady to look at.
_FINAL = (Kind.CRASH, Kind.HANG, Kind.NONFINITE, Kind.VARIANCE)


def examine(trial: Trial, checks: Mapping[str, Step] = CHECKS, spared: Collection[str] = ()) -> Findings:
    """The `spared` checks run only if the others find something, or have no sound baseline to go by."""
    if spared:
        first = examine(trial, {name: check for name, check in checks.items() if name not in spared})
        if all(each.state == "sound" for each in outcomes_of(each_finding(first))) and trial.sound_baseline:
            return first
    findings: dict[str, list[Finding]] = {}
    for name, check in checks.items():
        try:
            findings[name] = check(trial)
        except (PplregError, OSError) as error:
            findings[name] = [Interrupted(failure_of(error))]
        if not trial.is_finite or any(finding.kind in _FINAL for finding in findings[name]):
            break
    return reference.hold(trial, findings)
