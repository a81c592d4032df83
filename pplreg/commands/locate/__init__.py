"""Names the op behind a difference, through ggml's evaluation callback."""

import math
from contextlib import suppress
from dataclasses import replace

from pplreg.commands.check import Checker, default_finder, recent_failures
from pplreg.commands.each_case import each_case
from pplreg.commands.lab import Lab, Subject, record_failure
from pplreg.commands.locate.against_reference import OwnErrors
from pplreg.commands.locate.against_rerun import RaceHunt
from pplreg.commands.locate.probe import Budget, Probe
from pplreg.commands.locate.switches import try_switches
from pplreg.core.errors import PplregError, UsageError
from pplreg.core.result import CaseResult, Culprit, Result, Verdict
from pplreg.engine.protocol import Watch
from pplreg.engine.runner import Engine
from pplreg.engine.supervisor import EngineDied
from pplreg.inputs.suite import Case, Suite
from pplreg.judge.culprits import culprit
from pplreg.judge.differences import differences

DEFAULT_BUDGET = 90.0
_CLEAR_ERROR = 5  # times what rounding explains
_ERRATIC = (Verdict.NONDETERMINISTIC, Verdict.HUNG, Verdict.CRASHED)


def _batch(subject: Subject, case: CaseResult) -> range:
    """The batch that shows the fault best."""
    chunk = 0
    if case.trace and (place := case.trace.first_nonfinite()):
        chunk = place[0]
    elif case.reruns and case.reruns.first_chunk:
        chunk = case.reruns.first_chunk - 1
    elif case.failed_chunk:
        chunk = case.failed_chunk - 1
    elif case.trace and case.baseline_trace:
        chunk = int(differences(case.baseline_trace, case.trace).distance.mean(axis=1).argmax())
    return next(batch for batch in subject.batches if chunk in batch)


def _reference(lab: Lab, subject: Subject, batch: range) -> tuple[Probe, str] | None:
    """The build that is named, else the CPU for a GPU, else the bundled engine for another CPU build."""
    engine: Engine | None = lab.against
    if engine is None and subject.job.backend != "cpu":
        return Probe(lab, lab.engine, replace(subject.job, backend="cpu"), subject, batch), "the CPU"
    if engine is None and lab.bundled.contents.fingerprint != lab.engine.contents.fingerprint:
        engine = lab.bundled
    if engine is None:
        return None
    return Probe(lab, engine, replace(subject.job, backend=engine.backend), subject, batch), engine.build.name


def _overrule(case: CaseResult, verdict: Verdict, evidence: str) -> None:
    """Looking at the ops can find what the check let pass."""
    if case.verdict is not verdict:
        case.evidence = [*(case.evidence if case.exit_code else []), evidence]
        case.verdict = verdict


def _drop_marginal(result: Result) -> None:
    """How far two kernels round apart depends on the model, so it takes a clear error to overrule a pass."""
    marginal = [found for found in result.culprits if (found.times_rounding or _CLEAR_ERROR) < _CLEAR_ERROR]
    result.culprits = [found for found in result.culprits if found not in marginal]
    result.notes += [
        f"{found.op} {found.tensor} rounds more than is usual, by {found.error:.1g}" for found in marginal
    ]


def _search(lab: Lab, probe: Probe, case: CaseResult, result: Result, budget: Budget) -> None:
    sighting = probe.watch_everything()[1]
    if sighting.nonfinite:
        node, where = sighting.nonfinite
        swallowed = "" if case.verdict is Verdict.NONFINITE else "; a later op swallows it"
        result.culprits = [culprit(node, f"it is the first node with a NaN or an infinity{swallowed}", where)]
        result.culprits[0].error = None
        _overrule(case, Verdict.NONFINITE, "a node inside the graph holds a NaN or an infinity")
        return
    reference = _reference(lab, probe.subject, probe.batch)
    if reference and case.verdict not in _ERRATIC:
        lab.progress.step(f"giving each op the inputs that it has on {reference[1]}")
        OwnErrors(probe, *reference, result).search(sighting.nodes, budget)
        if case.exit_code != 1:
            _drop_marginal(result)
        if result.culprits:
            if case.exit_code != 1:
                _overrule(
                    case, Verdict.INCONSISTENT, f"an op differs from {reference[1]} by more than rounding"
                )
            result.notes += try_switches(lab, probe, case, reference[0], budget)
            return
    lab.progress.step("comparing run with run")
    # A fault in every process's first pass looks steady to `check`, so a steady one gets one round too.
    steady = case.verdict in (Verdict.REGRESSED, Verdict.INCONSISTENT)
    hunt = RaceHunt(probe, result)
    if hunt.search(sighting.nodes, case.verdict is Verdict.NONDETERMINISTIC, Budget(0) if steady else budget):
        _overrule(case, Verdict.NONDETERMINISTIC, "further passes over the same input gave other bits")
        result.notes += try_switches(lab, probe, case, None, budget, hunt.patience)
    elif steady:
        advice = "no op stands out from rounding" if reference else "there is no second build to compare with"
        result.notes[-1] = f"reruns agree, and {advice}; name the last good build with --against"
        result.notes += try_switches(lab, probe, case, reference[0] if reference else None, budget)


def _last_started(probe: Probe, death: EngineDied, budget: Budget) -> list[Culprit]:
    """A death in a pass that was not watched names no node, so watch until it happens again."""
    while death.chunks and not probe.last_started and not budget.spent:
        with suppress(EngineDied):
            probe.watch(Watch())
    finding = f"it was the last node started when the engine {death.cause}"
    return [culprit(probe.last_started, finding)] if probe.last_started else []


def locate(lab: Lab, suite: Suite, seconds: float | None = None) -> Result:
    if seconds is not None and not 0 < seconds < math.inf:
        raise UsageError(f"--budget is {seconds:g}, but must be a number of seconds over 0")
    lab.options = replace(lab.options, fail_fast=True)
    checker = Checker(lab, suite, default_finder(lab, suite), diagnose=False)
    budget = Budget(seconds or DEFAULT_BUDGET)

    def check_case(case: Case, outcome: CaseResult) -> None:
        budget.restart()  # it covers the check of the case that is searched, but not of those before
        checker(case, outcome)

    result = each_case(lab, "locate", suite, check_case, first=recent_failures(lab, suite))
    measured = [case for case in result.cases if case.trace or case.exit_code == 1]
    failing = [case for case in measured if case.exit_code == 1]
    if not failing and len(result.planned) > 1:
        result.notes.append(
            "no case fails, so there is nothing to locate; to hunt a rare fault, name one case with -k"
        )
    elif measured:
        case = (failing or measured)[0]
        result.cases, result.planned, case.next_command = [case], [case.id], None
        subject = lab.prepare(next(each for each in lab.options.cases(suite) if each.id == case.id))
        probe = Probe(lab, lab.engine, subject.job, subject, _batch(subject, case))
        try:
            _search(lab, probe, case, result, budget)
        except PplregError as error:
            if str(error) not in case.evidence:
                record_failure(case, error)
            if isinstance(error, EngineDied):
                result.culprits = _last_started(probe, error, budget)
    return result
