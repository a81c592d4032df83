"""The case agrees with its twins. That needs no baseline, so it also sees a fault in one."""

from dataclasses import replace
from functools import partial

from pplreg.checks import float32
from pplreg.checks.auditing import audit
from pplreg.checks.trial import Trial
from pplreg.checks.twins import same_twin, twins_of
from pplreg.checks.widening import compare_widening, trusted_floor
from pplreg.core.audit import QUICK
from pplreg.core.case import USUAL_TWINS
from pplreg.core.findings import (
    BitsDiffer,
    Finding,
    Interrupted,
    Kind,
    Nonfinite,
    NotApplicable,
    Twin,
    TwinCompared,
    WrongOp,
)
from pplreg.core.records import Tolerance
from pplreg.core.runs import Run, RunFailure, RunRequest
from pplreg.core.trace import Trace
from pplreg.judge import floor as floors
from pplreg.judge.compare import OTHER_KERNELS, compare, scatter_between
from pplreg.judge.reruns import Pass, summarize


def _twin_on_against(trial: Trial, twin: Twin) -> Trace | None:
    """None unless the --against engine ran both the case and that twin."""
    if not (trial.against and trial.lookup.baseline and (found := same_twin(trial.against, twin))):
        return None
    run = trial.executor.run(found[1])
    return run.trace if isinstance(run, Run) and not run.trace.first_nonfinite() else None


def _untouched(trial: Trial, twin: Twin, trace: Trace) -> bool:
    """Both sides have the --against engine's bits, so only a gross fault is worth a calibration."""
    prepared, baseline, own = trial.prepared, trial.lookup.baseline, trial.run.trace
    if not (trial.against and baseline and baseline.trace.digests == own.digests) or trial.calibrate:
        return False
    model = prepared.model
    usual = floors.usual(
        prepared.engine.platform, model.facts.tensor_types, prepared.case.settings, model.heavy_tails
    )
    theirs = _twin_on_against(trial, twin) if scatter_between(own, trace) <= usual else None
    return theirs is not None and theirs.digests == trace.digests


def _same_bits(trial: Trial, twin: Twin, request: RunRequest, run: Run) -> Finding:
    own = trial.run.trace.select(request.chunks)
    passes = [Pass(own, 0, run.info.threads), Pass(run.trace.completed_by(own), 1, run.info.threads)]
    found = summarize(passes, request.chunks)
    return BitsDiffer(found, twin=twin) if found.differing else TwinCompared(trial.run.trace, None, twin=twin)


def check_twin(trial: Trial, twin: Twin, request: RunRequest) -> list[Finding]:
    run, own = trial.executor.run(request), trial.run.trace
    if isinstance(run, RunFailure):
        return [Interrupted(run, twin=twin)]
    if run.trace.first_nonfinite():
        return [Nonfinite("twin", twin=twin)]
    if request.job.dirty:
        return [_same_bits(trial, twin, request, run)]
    if run.trace.digests == own.digests or _untouched(trial, twin, run.trace):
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
    kinds = (*(USUAL_TWINS if trial.lookup.twins_must_do else ()), *trial.prepared.case.parity)
    findings = [finding for twin in twins_of(trial, kinds) for finding in check_twin(trial, *twin)]
    return findings or [NotApplicable()]
