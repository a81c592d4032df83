"""Each op is as near to exact arithmetic as sound kernels are, and as its baseline's was."""

from dataclasses import replace

from pplreg.checks.auditing import audit
from pplreg.checks.trial import Trial
from pplreg.core.audit import QUICK, THOROUGH
from pplreg.core.findings import Audited, Finding, NotApplicable, NotAudited
from pplreg.judge import ops


def beside_baseline(trial: Trial) -> Audited | NotAudited:
    """A reference's error is known only on its own platform."""
    lookup, found = trial.lookup, audit(trial, trial.prepared.request(), QUICK)
    if not isinstance(found, Audited) or not lookup.baseline or lookup.cross_platform:
        return found
    before = lookup.baseline.roundings
    if trial.against and isinstance(
        theirs := audit(trial.against, trial.against.prepared.request(), QUICK), Audited
    ):
        before = ops.roundings(theirs.audit)
        found = replace(found, more_exact=ops.more_exact(found.audit, theirs.audit))
    grown, methods = ops.changes(found.audit, before or {}, trial.prepared.case.tolerance.ops or 1)
    return replace(found, grown=grown, new_methods=methods)


def check(trial: Trial) -> list[Finding]:
    baseline = trial.lookup.baseline
    if trial.calibrate:
        return [beside_baseline(trial)]
    # Whoever names one model asks whether it is sound.
    if baseline is None and trial.suite_size == 1 and trial.diagnose:
        return [audit(trial, trial.prepared.request(), THOROUGH)]
    unchanged = baseline and baseline.trace.digests == trial.run.trace.digests
    return [NotApplicable() if unchanged else beside_baseline(trial)]
