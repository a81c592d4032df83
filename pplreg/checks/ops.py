"""Each op is as near to exact arithmetic as sound kernels are, and as its baseline's was."""

from dataclasses import replace

from pplreg.checks.auditing import audit
from pplreg.checks.trial import Trial
from pplreg.core.audit import QUICK, THOROUGH
from pplreg.core.findings import Audited, ErrorGrew, Finding, Kind, NotApplicable
from pplreg.judge import ops


def beside_baseline(trial: Trial) -> list[Finding]:
    """A reference's error is known only on its own platform."""
    lookup, (found, *wrong) = trial.lookup, audit(trial, trial.prepared.request(), QUICK)
    if not isinstance(found, Audited) or not lookup.baseline or lookup.cross_platform:
        return [found, *wrong]
    before = lookup.baseline.roundings
    if trial.against:
        theirs = audit(trial.against, trial.against.prepared.request(), QUICK)[0]
        if isinstance(theirs, Audited):
            before = ops.roundings(theirs.audit)
            gains = ops.more_exact(found.audit, theirs.audit)
            found = replace(found, more_exact=gains, errors_before=ops.errors(theirs.audit))
        elif theirs.kind is Kind.ERROR:  # so a product's error was compared with nothing
            wrong.append(theirs)
    grown, methods = ops.changes(found.audit, before or {}, trial.prepared.case.tolerance.ops or 1)
    return [replace(found, new_methods=methods), *wrong, *map(ErrorGrew, grown)]


def check(trial: Trial) -> list[Finding]:
    baseline = trial.lookup.baseline
    if trial.calibrate or any(each.check == "ops" and each.signature for each in trial.lookup.outcomes):
        return beside_baseline(trial)
    # Whoever names one model asks whether it is sound.
    if baseline is None and trial.suite_size == 1 and trial.diagnose:
        return audit(trial, trial.prepared.request(), THOROUGH)
    unchanged = baseline and baseline.trace.digests == trial.run.trace.digests
    return [NotApplicable()] if unchanged else beside_baseline(trial)
