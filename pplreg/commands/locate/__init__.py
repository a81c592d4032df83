"""Names the op behind a difference, through ggml's evaluation callback."""

import math
import time
from dataclasses import replace

from pplreg.commands.each_case import each_case
from pplreg.commands.gate import Gate
from pplreg.commands.locate.probe import Budget
from pplreg.commands.locate.search import Search
from pplreg.commands.verdicts import judged
from pplreg.commands.workspace import Workspace
from pplreg.core.case import Case
from pplreg.core.errors import UsageError
from pplreg.core.findings import Findings
from pplreg.core.result import CaseResult, Result
from pplreg.inputs.suite import Suite
from pplreg.store import failures

DEFAULT_BUDGET = 90.0
_LARGE_MODEL_BUDGET = 45.0  # its steps are long, and the last one is always finished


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
    checked = judged(workspace, "locate", case, findings)
    seen = Search(workspace, workspace.prepare(case), checked, result, budget, with_switches=True).run()
    result.culprits = result.culprits or checked.culprits or []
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
        workspace,
        suite,
        diagnose=False,
        large_cpu_twins=False,
        first=failures.recall(suite.name, workspace.engines.tested_name),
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
    result.culprits = []
    findings, used = scan.examined[case.id]
    usual = DEFAULT_BUDGET if workspace.prepare.model(case).facts.small else _LARGE_MODEL_BUDGET
    record = _look_inside(workspace, case, findings, result, Budget(seconds or usual, used))
    return result.model_copy(update={"cases": [record], "planned": [case.id], "suite_size": None})
