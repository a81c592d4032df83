"""Examines the cases of a suite, side by side. Whatever happens to one, the others still run."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

from pplreg.commands.verdicts import interrupted, judged, plain_record
from pplreg.core.case import Case
from pplreg.core.errors import PplregError, UsageError
from pplreg.core.findings import Findings, Skipped, each_finding
from pplreg.core.result import FAIL, CaseResult, Command, Narrowing, Result, Stopped
from pplreg.inputs.suite import Suite
from pplreg.judge import culprits
from pplreg.report import evidence
from pplreg.runner.runner import Runner

_REAL_MODEL_WEIGHT = 25  # its case takes about as long as this many of generated models


class Examiner(Protocol):
    def plan(self, cases: Sequence[Case]) -> tuple[Sequence[Case], int]:
        """The cases to run, in the order to start them, and how many at once. It may add and drop some."""

    def __call__(self, case: Case) -> Findings: ...


def _start_engines(runner: Runner) -> dict[str, object]:
    runner.confirm_backend()
    if against := runner.engines.against:
        _ = against.backend  # refuses a backend that it lacks
    return runner.described()


def _in_order(
    cases: Sequence[Case],
    jobs: int,
    work: Callable[[Case], CaseResult],
    stop: Callable[[], None],
    fail_fast: bool,
) -> tuple[list[CaseResult], bool]:
    """With whether Ctrl-C ended it. Where --fail-fast stops follows the plan, and not the timing."""
    finished: dict[int, CaseResult] = {}
    failed_at = len(cases)

    def unless_stopped(at: int) -> None:
        nonlocal failed_at
        if at < failed_at:
            finished[at] = work(cases[at])
            failed_at = min(failed_at, at) if fail_fast and finished[at].exit_code == FAIL else failed_at

    threads, interrupted = ThreadPoolExecutor(jobs), False
    try:
        # A single job stays on the caller's thread, where Ctrl-C reaches it.
        for at, _ in enumerate((threads.map if jobs > 1 else map)(unless_stopped, range(len(cases)))):
            if at >= failed_at:
                break
    except KeyboardInterrupt:
        interrupted = True
    finally:
        # They are taken before the processes are killed, which would look like a crash.
        done = [result for at, result in finished.copy().items() if at <= failed_at or interrupted]
        failed_at = 0
        stop()
        threads.shutdown(wait=not interrupted, cancel_futures=True)
    return done, interrupted


def _weight(case: Case) -> int:
    return 1 if case.generated else _REAL_MODEL_WEIGHT


def _with_plan(result: Result, suite: Suite, planned: Sequence[Case], partial: Sequence[Narrowing]) -> Result:
    size = len(suite.cases) if partial or len(planned) < len(suite.cases) else None
    update = {"planned": [case.id for case in planned], "suite_size": size, "partial": list(partial) or None}
    return result.model_copy(update=update)


def each_case(runner: Runner, command: Command, suite: Suite, examine: Examiner) -> Result:
    options = runner.options
    cases, skipping = options.cases(suite), list[Narrowing](["--skip"] if options.skip else [])
    result = Result(command=command, suite=suite.name, shard=options.shard)
    result = _with_plan(result, suite, suite.select(options.select, skip=options.skip), skipping)
    try:
        result = result.model_copy(update=_start_engines(runner))
        order, jobs = examine.plan(runnable := [case for case in cases if runner.can_run(case)])
    except UsageError:
        raise
    except (PplregError, OSError) as error:
        return result.model_copy(
            update={"cases": [plain_record(case.id, interrupted(error)) for case in cases]}
        )
    own, chosen = {case.id for case in cases}, {case.id for case in order}
    cases += [case for case in order if case.id not in own]
    if any(case.id not in chosen for case in runnable):
        cases = [case for case in cases if case.id in chosen]
        result = _with_plan(result, suite, cases, [*skipping, *options.narrowings])
    notes: dict[str, list[str]] = {}

    def work(case: Case) -> CaseResult:
        runner.progress.tick(case.id)
        try:
            findings = examine(case)
        except (PplregError, OSError) as error:
            findings = {"scoring": [interrupted(error)]}
        record = judged(options, command, case, findings)
        notes[case.id] = [note for each in each_finding(findings) for note in evidence.notes(each)]
        runner.progress.advance(_weight(case))
        return record

    runner.progress.expect(len(order), sum(map(_weight, order)))
    finished, was_interrupted = _in_order(order, jobs, work, runner.stop, options.fail_fast)
    done = {record.id: record for record in finished}
    told = [*runner.notes, *(note for case in cases if case.id in done for note in notes[case.id])]
    if len(done) < len(order) and command != "locate" and not was_interrupted:
        told.append(f"stopped at the first failure: {len(order) - len(done)} cases did not run")
    done |= {
        case.id: plain_record(case.id, Skipped(need)) for case in cases if (need := runner.need_of(case))
    }
    records = [done[case.id] for case in cases if case.id in done]
    result = result.model_copy(
        update={"cases": records, "notes": list(dict.fromkeys(told)), "culprits": culprits.of_cases(records)}
    )
    if was_interrupted:
        raise Stopped(result)
    return result
