"""Runs one step for each case of a suite. Whatever happens to one case, the others still run."""

from collections.abc import Callable, Sequence
from typing import Any

from pplreg.commands.lab import Lab, engine_info, record_failure
from pplreg.core.errors import PplregError, UsageError
from pplreg.core.result import CaseResult, Result, Verdict
from pplreg.inputs.suite import Case, Suite

Step = Callable[[Case, CaseResult], None]


def _grouped(cases: Sequence[Case]) -> list[Case]:
    """Cases that can share a process and a loaded model, next to each other."""
    order: dict[object, int] = {}
    keys = {case.id: (tuple(sorted(case.env.items())), case.model, case.quantize) for case in cases}
    for key in keys.values():
        for length in (1, 2, 3):
            order.setdefault(key[:length], len(order))
    return sorted(cases, key=lambda case: [order[keys[case.id][:length]] for length in (1, 2, 3)])


def _start(lab: Lab, result: Result) -> None:
    result.platform, result.engine = lab.engine.platform, engine_info(lab.engine)
    lab.confirm_backend()
    if lab.against:
        result.against = engine_info(lab.against)
        _ = lab.against.backend  # refuses a backend that it lacks


def each_case(lab: Lab, command: Any, suite: Suite, step: Step, first: Sequence[str] = ()) -> Result:
    options = lab.options
    cases = options.cases(suite)
    planned = [case.id for case in suite.select(options.select)]
    result = Result(command=command, suite=suite.name, shard=options.shard, planned=planned)
    try:
        _start(lab, result)
    except UsageError:
        raise
    except PplregError as error:
        result.cases = [
            CaseResult(id=case.id, verdict=Verdict.ERROR, evidence=[str(error)]) for case in cases
        ]
        return result
    done: dict[str, CaseResult] = {}
    for number, case in enumerate(sorted(_grouped(cases), key=lambda case: case.id not in first), 1):
        outcome = done[case.id] = CaseResult(id=case.id)
        if reason := lab.skip_reason(case):
            outcome.verdict, outcome.evidence = Verdict.SKIPPED, [reason]
            continue
        lab.progress.step(f"[{number}/{len(cases)}] {case.id}")
        try:
            step(case, outcome)
        except PplregError as error:
            record_failure(outcome, error)
        if options.fail_fast and outcome.exit_code == 1 and number < len(cases):
            if command != "locate":
                lab.notes.append(f"stopped at the first failure: {len(cases) - number} cases did not run")
            break
    result.cases, result.notes = [done[case.id] for case in cases if case.id in done], lab.notes
    return result
