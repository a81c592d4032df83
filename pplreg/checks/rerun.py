"""Another process gives the same bits."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from pplreg.checks.trial import Trial
from pplreg.core.findings import Finding, Interrupted, Kind, Nonfinite, NotApplicable, Reran
from pplreg.core.runs import Run, RunFailure, RunRequest
from pplreg.core.trace import Trace
from pplreg.judge.reruns import Pass, summarize
from pplreg.search.passes import Turn, passes
from pplreg.search.probe import Probe

_TO_SIZE_A_RACE = 8  # passes, before it is recorded


def _again(trial: Trial, expected: Trace | None) -> RunRequest:
    """Every batch that is not the expected bits, or else the last, which had the most before it.

    Bits that another process gave before have been repeated once already, so their rerun is brief.
    """
    run, first = trial.run, trial.prepared.request()
    batches = tuple(
        batch
        for batch in first.batches
        if expected is None or any(run.trace.digests[chunk] != expected.digests[chunk] for chunk in batch)
    )
    again = replace(first, batches=batches or first.batches[-1:], census=False, avoid_process=run.process)
    return replace(again, brief=not (batches or trial.calibrate))


def _steady_second_pass(trial: Trial, request: RunRequest) -> Iterator[Pass]:
    """That is rerun enough where it, the run and the baseline all have the same bits."""
    run, first = trial.run, trial.prepared.request()
    if request.brief and (trial.gets_dirty or not first.census) and len(first.batches) == 1:
        again = trial.executor.run(trial.second_pass(run, trial.gets_dirty))
        if isinstance(again, Run) and again.trace.completed_by(run.trace).digests == run.trace.digests:
            yield Pass(run.trace, 1, again.info.threads)


def reruns(trial: Trial, expected: Trace | None, count: int = 1) -> Iterator[Finding]:
    """After each pass, what all of them so far have shown."""
    request = _again(trial, expected)
    seen = [Pass(trial.run.trace.select(request.chunks), 0, trial.run.info.threads)]
    steady: Iterable[Pass | RunFailure] = list(_steady_second_pass(trial, request))
    for again in steady or passes(Probe(trial.executor, request), [Turn("in-the-pool", count)]):
        if isinstance(again, RunFailure):
            yield Interrupted(again, check="run" if again.is_death else "rerun")
            return
        if again.trace.first_nonfinite():
            yield Nonfinite("rerun")
            return
        seen.append(replace(again, trace=again.trace.completed_by(seen[0].trace)))
        finding = Reran(summarize(seen, request.chunks), trial.prepared.case.tolerance.variance)
        if finding.kind is Kind.VARIANCE:
            trial.executor.distrust(trial.prepared.request())
            trial.executor.distrust(replace(request, repeat=1))
        yield finding


def check(trial: Trial) -> list[Finding]:
    if trial.is_settled and trial.run.info.backend == "cpu":  # on a GPU, the census pass is the rerun
        return [NotApplicable()]
    expected = trial.lookup.baseline.trace if trial.lookup.baseline else None
    found = list(reruns(trial, expected))
    if trial.calibrate and found[0].kind is Kind.VARIANCE:
        found += reruns(trial, expected, _TO_SIZE_A_RACE)
    return found[-1:]
