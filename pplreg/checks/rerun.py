"""Another process gives the same bits."""

from dataclasses import replace

from pplreg.checks.trial import Trial, census_pass
from pplreg.core.findings import Finding, Interrupted, Kind, Nonfinite, Reran
from pplreg.core.runs import Run, RunFailure
from pplreg.core.trace import Trace
from pplreg.judge import reruns


def _steady_census(trial: Trial, expected: Trace | None) -> Run | None:
    """A GPU's census pass is rerun enough where it, the run and the baseline all have the same bits."""
    run, first = trial.run, trial.prepared.request()
    if first.census or len(first.batches) > 1 or expected is None or run.trace.digests != expected.digests:
        return None
    again = trial.executor.run(census_pass(first, run))
    return again if isinstance(again, Run) and again.trace.digests == expected.digests else None


def rerun(trial: Trial, expected: Trace | None, repeat: int = 1) -> Finding:
    """Every batch that is not the expected bits, or else the last, which had the most before it."""
    run, first = trial.run, trial.prepared.request()
    batches = [
        batch
        for batch in first.batches
        if expected is None or any(run.trace.digests[chunk] != expected.digests[chunk] for chunk in batch)
    ] or first.batches[-1:]
    request = replace(first, batches=tuple(batches), census=False, repeat=repeat, avoid_process=run.process)
    again = (repeat == 1 and _steady_census(trial, expected)) or trial.executor.run(request)
    if isinstance(again, RunFailure):
        return Interrupted(again)
    if again.trace.first_nonfinite():
        return Nonfinite("rerun")
    traces = (run.trace.select(request.chunks), again.trace)
    passes = [reruns.Pass(trace, process, run.info.threads) for process, trace in enumerate(traces)]
    finding = Reran(reruns.summarize(passes, request.chunks), trial.prepared.case.tolerance.variance)
    if finding.kind is Kind.VARIANCE:
        trial.executor.distrust(first)
        trial.executor.distrust(request)
    return finding


def check(trial: Trial) -> list[Finding]:
    baseline = trial.lookup.baseline
    return [rerun(trial, baseline.trace if baseline else None)]
