"""The gate: score each case, rerun it, and judge it against its baseline, exact arithmetic and its twins."""

from collections.abc import Sequence
from contextlib import suppress

from pplreg.commands import coverage
from pplreg.commands.each_case import each_case
from pplreg.commands.gate import Gate
from pplreg.commands.locate.probe import Budget
from pplreg.commands.locate.search import Search
from pplreg.commands.workspace import Workspace
from pplreg.core.case import Case
from pplreg.core.changes import Changes
from pplreg.core.errors import PplregError
from pplreg.core.result import CaseResult, Result
from pplreg.inputs.suite import Suite
from pplreg.judge import culprits
from pplreg.report.shared_paths import what_failures_share
from pplreg.store import failures

_SEARCH_SECONDS = 15


def _only_other_bits(case: CaseResult) -> bool:
    """It fails --exact alone, so no op is wrong."""
    return bool(case.verdict == "regressed" and case.comparison and not case.comparison.failed)


def _search_one_case(workspace: Workspace, suite: Suite, result: Result) -> None:
    """An audit samples few nodes, and sees no race or death. So the cheapest failure is searched in full."""
    failed = {case.id: case for case in result.cases if case.exit_code == 1 and not _only_other_bits(case)}
    cases = [workspace.prepare(case) for case in workspace.options.cases(suite) if case.id in failed]
    if prepared := min(cases, key=lambda each: each.work(each.case.settings), default=None):
        record, found = failed[prepared.case.id], Result(command="locate", suite=suite.name)
        Search(workspace, prepared, record, found, Budget(_SEARCH_SECONDS)).run()
        record.culprits = found.culprits or None
        result.culprits = culprits.of_cases(result.cases)
        if not found.culprits:
            result.notes.append(": ".join([f"a short search of {record.id} named no op", *found.notes[-1:]]))


class CoveringGate(Gate):
    """It starts with the cases that reach the change."""

    changes: Changes | None = None

    def plan(self, cases: Sequence[Case]) -> tuple[Sequence[Case], int]:
        self.changes, added = coverage.measure(self.workspace, self.suite)
        if self.changes:
            self.first = {name for kernel in self.changes.kernels for name in kernel.cases}
        return super().plan([*cases, *added])


def check(workspace: Workspace, suite: Suite, gate: Gate | None = None) -> Result:
    gate = gate or CoveringGate(workspace, suite)
    result = each_case(workspace, "check", suite, gate)
    result.changes = gate.changes if isinstance(gate, CoveringGate) else None
    if failed := [case.id for case in result.cases if case.exit_code == 1]:
        failures.remember(suite.name, workspace.engines.tested_name, failed)
        for case in result.cases:  # a suspect build must not become the baseline
            if case.next_command and case.next_command.startswith("pplreg refresh"):
                case.next_command = None
    if failed and not result.culprits:
        with suppress(PplregError, OSError):  # the verdicts stand without it
            _search_one_case(workspace, suite, result)
    result.notes += filter(None, [what_failures_share(result.cases)])
    return result
