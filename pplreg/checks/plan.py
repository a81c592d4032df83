"""The checks that a case gets, in the order that they run."""

from collections.abc import Callable, Mapping

from pplreg.checks import baseline, calibration, offload, older, ops, parity, rerun, scoring, variables
from pplreg.checks.trial import Trial
from pplreg.core.errors import PplregError
from pplreg.core.findings import Finding, Findings, Interrupted, Kind
from pplreg.engine.supervisor import failure_of

Check = Callable[[Trial], list[Finding]]
CHECKS: Mapping[str, Check] = {
    "scoring": scoring.check,
    "offload": offload.check,
    "variables": variables.check,
    "rerun": rerun.check,
    "ops": ops.check,
    "baseline": baseline.check,
    "calibration": calibration.check,
    "parity": parity.check,
}
# These outrank all that a later check could find, and leave it nothing steady to look at.
_FINAL = (Kind.CRASH, Kind.HANG, Kind.NONFINITE, Kind.VARIANCE)


def examine(trial: Trial, checks: Mapping[str, Check] = CHECKS) -> Findings:
    findings: dict[str, list[Finding]] = {
        name: [] for name in checks if name != "calibration" or trial.calibrate
    }
    for name in findings:
        try:
            findings[name] = checks[name](trial)
        except (PplregError, OSError) as error:
            findings[name] = [Interrupted(failure_of(error))]
        kinds = {finding.kind for finding in findings[name]}
        if kinds.intersection(_FINAL) or (name == "scoring" and Kind.ERROR in kinds):
            break
    return older.mark(trial, trial.against, findings) if trial.against else findings
