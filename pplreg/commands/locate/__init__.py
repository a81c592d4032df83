"""Names the op behind a difference, through ggml's evaluation callback."""

import math
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from pplreg.checks.prepared import PreparedCase
from pplreg.commands.each_case import each_case
from pplreg.commands.gate import Gate
from pplreg.commands.locate.against_exact import EXACT, audit_ops
from pplreg.commands.locate.against_reference import OwnErrors
from pplreg.commands.locate.against_rerun import RaceHunt
from pplreg.commands.locate.probe import Budget, Probe
from pplreg.commands.locate.switches import try_switches
from pplreg.commands.verdicts import interrupted, judged
from pplreg.commands.workspace import Workspace
from pplreg.core.case import Case
from pplreg.core.errors import PplregError, UsageError
from pplreg.core.findings import Finding, Findings, Nonfinite, OpDiffers, PassesVaried
from pplreg.core.result import CaseResult, Culprit, Result, Verdict
from pplreg.engine.protocol import Watch
from pplreg.engine.supervisor import EngineDied
from pplreg.inputs.suite import Suite
from pplreg.judge.culprits import culprit
from pplreg.judge.differences import differences
from pplreg.store import failures

DEFAULT_BUDGET = 90.0
_CLEAR_ERROR = 5  # times what rounding explains
_ERRATIC = (Verdict.NONDETERMINISTIC, Verdict.HUNG, Verdict.CRASHED)


def _batch(prepared: PreparedCase, case: CaseResult) -> range:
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
    return next(batch for batch in prepared.batches if chunk in batch)


def _reference(workspace: Workspace, prepared: PreparedCase, batch: range) -> tuple[Probe, str] | None:
    """The build that is named, else the CPU for a GPU, else the bundled engine for another CPU build."""
    engine = workspace.engines.against
    if engine is None and prepared.job.backend != "cpu":
        return Probe(
            workspace, workspace.engines.tested, replace(prepared.job, backend="cpu"), prepared, batch
        ), "the CPU"
    if (
        engine is None
        and workspace.engines.bundled.contents.fingerprint != workspace.engines.tested.contents.fingerprint
    ):
        engine = workspace.engines.bundled
    if engine is None:
        return None
    return Probe(
        workspace, engine, replace(prepared.job, backend=engine.backend), prepared, batch
    ), engine.build.name


def _drop_marginal(result: Result) -> None:
    """How far two kernels round apart depends on the model, so it takes a clear error to overrule a pass."""
    marginal = [found for found in result.culprits if (found.times_rounding or _CLEAR_ERROR) < _CLEAR_ERROR]
    result.culprits = [found for found in result.culprits if found not in marginal]
    result.notes += [
        f"{found.op} {found.tensor} rounds more than is usual, by {found.error:.1g}" for found in marginal
    ]


def _search(
    workspace: Workspace, probe: Probe, case: CaseResult, result: Result, budget: Budget
) -> Iterator[Finding]:
    """Fills in the culprits and notes of the result."""
    sighting = probe.watch_everything()[1]
    if sighting.nonfinite:
        node, where = sighting.nonfinite
        swallowed = "" if case.verdict is Verdict.NONFINITE else "; a later op swallows it"
        result.culprits = [culprit(node, f"it is the first node with a NaN or an infinity{swallowed}", where)]
        result.culprits[0].error = None
        yield Nonfinite("node")
        return
    reference = _reference(workspace, probe.prepared, probe.batch)
    if reference and case.verdict not in _ERRATIC:
        workspace.progress.step(f"giving each op the inputs that it has on {reference[1]}")
        OwnErrors(probe, *reference, result).search(sighting.nodes, budget)
        if case.exit_code != 1:
            _drop_marginal(result)
        if result.culprits:
            if case.exit_code != 1:
                yield OpDiffers(reference[1])
            result.notes += try_switches(workspace, probe, case, reference[0], budget)
            return
    # A passing case that agrees with a reference has been cleared already.
    if case.verdict not in _ERRATIC and (case.exit_code == 1 or not reference):
        workspace.progress.step(f"comparing each op with {EXACT}")
        audit_ops(probe, sighting.nodes, result, budget)
        if case.exit_code != 1:
            _drop_marginal(result)
        if result.culprits:
            if case.exit_code != 1:
                yield OpDiffers(EXACT)
            else:
                result.notes += try_switches(workspace, probe, case, None, budget)
            return
    workspace.progress.step("comparing run with run")
    # A fault in every process's first pass looks steady to `check`, so a steady one gets one round too.
    steady = case.verdict in (Verdict.REGRESSED, Verdict.INCONSISTENT)
    hunt = RaceHunt(probe, result)
    if hunt.search(sighting.nodes, case.verdict is Verdict.NONDETERMINISTIC, Budget(0) if steady else budget):
        yield PassesVaried()
        result.notes += try_switches(workspace, probe, case, None, budget, hunt.patience)
    elif steady:
        result.notes[-1] = (
            "reruns agree, and no op stands out from rounding; name the last good build with --against"
        )
        result.notes += try_switches(workspace, probe, case, reference[0] if reference else None, budget)


def _last_started(probe: Probe, death: EngineDied, budget: Budget) -> list[Culprit]:
    """A death in a pass that was not watched names no node, so watch until it happens again."""
    while death.chunks and not probe.last_started and not budget.spent:
        with suppress(EngineDied):
            probe.watch(Watch())
    finding = f"it was the last node started when the engine {death.cause}"
    return [culprit(probe.last_started, finding)] if probe.last_started else []


class _Scan(Gate):
    """Keeps each case's findings and the time that they took: the search goes on from there."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.examined: dict[str, tuple[Findings, float]] = {}

    def __call__(self, case: Case) -> Findings:
        started = time.monotonic()
        findings = super().__call__(case)
        self.examined[case.id] = (findings, time.monotonic() - started)
        return findings


def _look_inside(
    workspace: Workspace, case: Case, findings: Findings, result: Result, budget: Budget
) -> CaseResult:
    """Looking at the ops can find what the checks let pass, so the case is judged again."""
    case = case.model_copy(update={"known": None})  # whoever names a known failure wants it found
    checked, prepared = judged(workspace, "locate", case, findings), workspace.prepare(case)
    probe = Probe(workspace, workspace.engines.tested, prepared.job, prepared, _batch(prepared, checked))
    seen: list[Finding] = []
    try:
        seen.extend(_search(workspace, probe, checked, result, budget))
    except PplregError as error:
        seen.append(interrupted(error))
        if isinstance(error, EngineDied):
            result.culprits = _last_started(probe, error, budget)
    everything = [finding for found in findings.values() for finding in found]
    older = {finding.kind for finding in everything if finding.older}
    known = {finding.kind for finding in everything} - older
    news = [replace(finding, older=finding.kind in older) for finding in seen if finding.kind not in known]
    return judged(workspace, "locate", case, {**findings, "locate": news}) if news else checked


def locate(workspace: Workspace, suite: Suite, seconds: float | None = None) -> Result:
    if seconds is not None and not 0 < seconds < math.inf:
        raise UsageError(f"--budget is {seconds:g}, but must be a number of seconds over 0")
    workspace.options = workspace.options.model_copy(update={"fail_fast": True})
    scan = _Scan(
        workspace, suite, diagnose=False, first=failures.recall(suite.name, workspace.engines.tested_name)
    )
    result = each_case(workspace, "locate", suite, scan)
    failing = [case.id for case in result.cases if case.exit_code == 1]
    if not failing and len(result.planned) > 1:
        result.notes.append(
            "no case fails, so there is nothing to locate; to hunt a rare fault, name one case with -k"
        )
        return result
    searchable = failing or [case.id for case in result.cases if case.trace or case.log]
    if not searchable:
        return result
    case = next(each for each in workspace.options.cases(suite) if each.id == searchable[0])
    findings, used = scan.examined[case.id]
    record = _look_inside(workspace, case, findings, result, Budget(seconds or DEFAULT_BUDGET, used))
    return result.model_copy(update={"cases": [record], "planned": [case.id]})
