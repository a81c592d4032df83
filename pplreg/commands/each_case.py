"""Examines the cases of a suite, side by side. Whatever happens to one, the others still run."""

import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

from pplreg.commands.verdicts import interrupted, judged, plain_record
from pplreg.commands.workspace import Workspace
from pplreg.core.case import Case
from pplreg.core.errors import PplregError, UsageError
from pplreg.core.findings import Findings, Interrupted, NoBaseline, Skipped
from pplreg.core.result import CaseResult, Command, Result
from pplreg.core.runs import RunFailure
from pplreg.inputs.suite import Suite
from pplreg.judge import culprits
from pplreg.report import evidence


class Examiner(Protocol):
    def plan(self, cases: Sequence[Case]) -> tuple[Sequence[Case], int]:
        """The order in which to start the cases and any that it adds, and how many may run at once."""

    def __call__(self, case: Case) -> Findings: ...

    def may_lack(self, case: Case) -> bool:
        """Whether an engine that cannot run this optional case is just too old for it."""

    def stop(self) -> None:
        """End whatever still runs."""


def _start_engines(workspace: Workspace) -> dict[str, object]:
    engine = workspace.engines.tested
    started: dict[str, object] = {"platform": engine.platform, "engine": engine.info}
    workspace.confirm_backend()
    if against := workspace.engines.against:
        _ = against.backend  # refuses a backend that it lacks
        started["against"] = against.info
    return started


def _in_order(
    cases: Sequence[Case],
    jobs: int,
    work: Callable[[Case], CaseResult],
    stop: Callable[[], None],
    fail_fast: bool,
) -> dict[str, CaseResult]:
    """Results are taken in the order of the plan, so where --fail-fast stops does not depend on timing."""
    done: dict[str, CaseResult] = {}
    failed_at = len(cases)

    def unless_stopped(at: int) -> CaseResult | None:
        nonlocal failed_at
        result = work(cases[at]) if at < failed_at else None
        if fail_fast and result and result.exit_code == 1:
            failed_at = min(failed_at, at)
        return result

    with ThreadPoolExecutor(jobs) as threads:
        # A single job stays on the caller's thread, where Ctrl-C reaches it.
        results = (threads.map if jobs > 1 else map)(unless_stopped, range(len(cases)))
        try:
            for result in results:
                assert result is not None
                done[result.id] = result
                if fail_fast and result.exit_code == 1:
                    break
        finally:
            failed_at = 0
            stop()
    return done


def each_case(workspace: Workspace, command: Command, suite: Suite, examine: Examiner) -> Result:
    options = workspace.options
    cases = options.cases(suite)
    planned = [case.id for case in suite.select(options.select)]
    result = Result(command=command, suite=suite.name, shard=options.shard, planned=planned)
    result.suite_size = len(suite.cases) if len(planned) < len(suite.cases) else None
    try:
        result = result.model_copy(update=_start_engines(workspace))
        order, jobs = examine.plan([case for case in cases if workspace.can_run(case)])
    except UsageError:
        raise
    except (PplregError, OSError) as error:
        return result.model_copy(
            update={"cases": [plain_record(case.id, interrupted(error)) for case in cases]}
        )
    own = {case.id for case in cases}
    cases += [case for case in order if case.id not in own]
    notes: dict[str, list[str]] = {}
    numbers = itertools.count(1)

    def work(case: Case) -> CaseResult:
        workspace.progress.step(f"[{next(numbers)}/{len(order)}] {case.id}")
        try:
            findings = examine(case)
        except (PplregError, OSError) as error:
            findings = {"scoring": [interrupted(error)]}
        match findings.get("scoring"):
            case [Interrupted(RunFailure("unsupported", cause))] if case.optional and examine.may_lack(case):
                findings = {"scoring": [Skipped("another engine", cause.rpartition(". ")[0])]}
        record = judged(workspace, command, case, findings)
        notes[case.id] = [
            note
            for finding in itertools.chain(*findings.values())
            if not (case.known and record.known and isinstance(finding, NoBaseline))  # it never gets one
            for note in evidence.notes(finding, stored_baselines=not options.against)
        ]
        return record

    done = _in_order(order, jobs, work, examine.stop, options.fail_fast)
    told = [*workspace.notes, *(note for case in cases if case.id in done for note in notes[case.id])]
    if len(done) < len(order) and command != "locate":
        told.append(f"stopped at the first failure: {len(order) - len(done)} cases did not run")
    done |= {
        case.id: plain_record(case.id, Skipped(str(case.requires)))
        for case in cases
        if not workspace.can_run(case)
    }
    records = [done[case.id] for case in cases if case.id in done]
    return result.model_copy(
        update={"cases": records, "notes": list(dict.fromkeys(told)), "culprits": culprits.of_cases(records)}
    )
