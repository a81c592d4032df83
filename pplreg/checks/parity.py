"""The case agrees with its twins. That needs no baseline, so it also sees a fault in one."""

from dataclasses import replace
from functools import partial
from typing import get_args

from pplreg.checks import float32
from pplreg.checks.auditing import audit
from pplreg.checks.trial import Trial
from pplreg.checks.twins import twin_of
from pplreg.checks.widening import compare_widening, trusted_floor
from pplreg.core.audit import QUICK
from pplreg.core.case import TwinKind
from pplreg.core.findings import (
    Finding,
    Interrupted,
    Kind,
    Nonfinite,
    NotApplicable,
    TwinCompared,
    WrongOp,
)
from pplreg.core.records import Tolerance
from pplreg.core.runs import Run, RunFailure
from pplreg.core.trace import Trace
from pplreg.judge import floor as floors
from pplreg.judge.compare import OTHER_KERNELS, compare, scatter_between


def _twin_on_against(trial: Trial, kind: TwinKind) -> Trace | None:
    """None unless the --against engine ran both the case and that twin."""
    if not (trial.against and trial.lookup.baseline and (found := twin_of(trial.against, kind))):
        return None
    run = trial.executor.run(found[1])
    return run.trace if isinstance(run, Run) and not run.trace.first_nonfinite() else None


def _untouched(trial: Trial, kind: TwinKind, trace: Trace) -> bool:
    """Both sides have the --against engine's bits, so only a gross fault is worth a calibration."""
    prepared, baseline, own = trial.prepared, trial.lookup.baseline, trial.run.trace
    if not (trial.against and baseline and baseline.trace.digests == own.digests) or trial.calibrate:
        return False
    model = prepared.model
    usual = floors.usual(
        prepared.engine.platform, model.facts.tensor_types, prepared.case.settings, model.heavy_tails
    )
    theirs = _twin_on_against(trial, kind) if scatter_between(own, trace) <= usual else None
    return theirs is not None and theirs.digests == trace.digests


def check_twin(trial: Trial, kind: TwinKind) -> list[Finding]:
    if not (found := twin_of(trial, kind)):
        return []
    twin, request = found
    run, own = trial.executor.run(request), trial.run.trace
    if isinstance(run, RunFailure):
        return [Interrupted(run, twin=twin)]
    if run.trace.first_nonfinite():
        return [Nonfinite("twin", twin=twin)]
    if run.trace.digests == own.digests or _untouched(trial, kind, run.trace):
        return [TwinCompared(run.trace, None, twin=twin)]
    tolerance = trial.prepared.case.tolerance
    limits = trial.limits(OTHER_KERNELS, Tolerance(scatter=tolerance.scatter, floor=tolerance.floor))
    compared, findings = compare_widening(
        trial,
        partial(compare, own, run.trace, limits=limits, reverse=True),
        trusted_floor(trial, twin),
        {trial.prepared.request(): None, request: twin},
        start_from_trusted=not trial.calibrate,  # a baseline that is being replaced may be stale
    )
    if compared is None:
        return findings
    if not (compared.failed and trial.diagnose):
        return [TwinCompared(run.trace, compared, twin=twin), *findings]
    control, audited = (
        float32.case_and_twin(trial, run.trace, compared.floor, limits),
        audit(trial, request, QUICK),
    )
    wrong = [each for each in audited if isinstance(each, WrongOp)]
    deaths = [replace(each, twin=twin) for each in audited if each.kind in (Kind.CRASH, Kind.HANG)]
    return [TwinCompared(run.trace, compared, control, wrong, twin=twin), *findings, *deaths]


def check(trial: Trial) -> list[Finding]:
    if trial.is_settled:
        return [NotApplicable()]
    kinds = get_args(TwinKind) if trial.lookup.twins_must_do else trial.prepared.case.parity
    findings = [finding for kind in dict.fromkeys(kinds) for finding in check_twin(trial, kind)]
    return findings or [NotApplicable()]
