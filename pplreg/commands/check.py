"""The gate: score each case, rerun it, and judge it against its baseline, exact arithmetic and its twins."""

from collections.abc import Sequence
from contextlib import suppress

from pplreg.checks import locating
from pplreg.checks.trial import Extent
from pplreg.commands import by_op, coverage
from pplreg.commands.each_case import each_case
from pplreg.commands.gate import Gate
from pplreg.commands.verdicts import reproducing
from pplreg.core.backends import backend_named
from pplreg.core.case import Case
from pplreg.core.errors import PplregError, UsageError
from pplreg.core.findings import each_finding
from pplreg.core.result import FAIL, CaseResult, Result, Stopped, Verdict
from pplreg.engine import sanitizer
from pplreg.engine.build.discovery import BUNDLED
from pplreg.engine.engine import Engine
from pplreg.inputs.suite import Suite
from pplreg.judge import culprits
from pplreg.report.shared_paths import what_failures_share
from pplreg.runner.runner import Runner
from pplreg.search.probe import Budget
from pplreg.store import failures

_SEARCH_SECONDS = 15


def _demand_sanitizer(engine: Engine) -> None:
    if not (name := backend_named(engine.backend).sanitizer):
        raise UsageError(f"pplreg has no sanitizer for the backend {engine.backend}. Drop --sanitize.")
    if not sanitizer.find(engine):
        raise PplregError(f"--sanitize needs {name}. Install it, and put it on PATH or set CUDA_HOME.")


class CoveringGate(Gate):
    """It chooses the cases by what they run, and starts with those that reach the change."""

    reach: coverage.Coverage | None = None

    def plan(self, cases: Sequence[Case]) -> tuple[Sequence[Case], int]:
        if self.runner.options.op:
            cases = by_op.chosen(self.runner, self.suite, cases)
        if self.runner.options.sanitize:
            _demand_sanitizer(self.runner.engines.tested)
        self.reach = coverage.measure(self.runner, self.suite, cases)
        self.first, self.spared = (self.reach.first, self.reach.spared) if self.reach else ((), {})
        cases = self.reach.cases if self.reach else cases
        every: dict[str, Extent] = {case.id: "alone" for case in cases if self.runner.options.sanitize}
        self.sanitized = every | (self.reach.sanitized if self.reach else {})
        return super().plan(cases)


def _search_one_case(gate: Gate, failed: Sequence[CaseResult]) -> list[str]:
    """An audit samples few nodes, and sees no race or death. So the cheapest failure is searched in full."""
    searchable = {
        case.id: case
        for case in failed  # a sanitizer has named its kernel, and the numbers need not show that fault
        if any(each.signature and each.check != "sanitizer" for each in case.outcomes)
    }
    if not (name := min(searchable, key=gate.work_of, default=None)):
        return []
    trial, findings, _ = gate.reopened(name)
    patient = bool(gate.runner.options.timeout)
    found = locating.locate(trial, list(each_finding(findings)), Budget(_SEARCH_SECONDS), patient=patient)
    if found.culprits:
        searchable[name].culprits = found.culprits
        searchable[name].next_command = reproducing(gate.runner.options, name)
    return [] if found.culprits else [": ".join([f"a short search of {name} named no op", *found.notes[-1:]])]


def _blame(gate: Gate, result: Result, failed: Sequence[CaseResult]) -> None:
    for case in failed:
        case.culprits = [*(case.culprits or ()), *culprits.unjudged_and_changed(case, result.changes)] or None
    if not any(case.culprits for case in failed):
        with suppress(PplregError, OSError):  # the verdicts stand without it
            result.notes += _search_one_case(gate, failed)
    result.culprits = culprits.of_cases(result.cases)


def _first_run(gate: Gate, result: Result) -> list[str]:
    """With no baselines of this platform, nothing tells the engine's own failures from those of a change."""
    engines, options = gate.runner.engines, gate.runner.options
    is_a_suite = gate.suite.built_in or gate.suite.from_file
    if engines.against or not is_a_suite or gate.stored.knows(engines.tested.platform):
        return []
    if not any(case.exit_code and any(each.signature for each in case.outcomes) for case in result.cases):
        return []
    whose = "are the pinned" if engines.tested_name == BUNDLED else "may be the unchanged"
    return [
        f"{result.platform} has no baselines yet, and these failures {whose} engine's own on this machine. "
        f"On code that you trust, this records them: {options.command('refresh')} --accept-failures"
    ]


def check(runner: Runner, suite: Suite, gate: Gate | None = None) -> Result:
    gate = gate or CoveringGate(runner, suite)
    result = each_case(runner, "check", suite, gate)
    result.repeat = [runner.options.whole_command("check")]
    if gate.spared and "--quick" not in (result.partial or ()):  # though it has left out no case
        result.partial, result.suite_size = [*(result.partial or ()), "--quick"], len(suite.cases)
    if isinstance(gate, CoveringGate) and gate.reach:
        result.changes = gate.reach.changes(result.cases)
    if failed := [case for case in result.cases if case.exit_code == FAIL]:
        failures.remember(suite.name, runner.engines.tested_name, [case.id for case in failed])
        for case in result.cases:  # a suspect build must not become the baseline
            case.next_command = None if case.verdict is Verdict.INCOMPARABLE else case.next_command
        try:
            _blame(gate, result, failed)
        except KeyboardInterrupt:
            raise Stopped(result) from None
    result.notes += filter(None, [what_failures_share(result.cases)])
    result.notes += _first_run(gate, result) if result.platform else []
    return result
