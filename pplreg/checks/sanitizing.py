"""The platform's sanitizers find nothing. They see a race or a stray access that need not strike."""

from collections.abc import Iterator
from dataclasses import replace
from typing import get_args

from pplreg.checks.trial import Trial
from pplreg.checks.twins import twins_of
from pplreg.core.findings import Finding, Hazardous, Interrupted, NotApplicable, Sanitized
from pplreg.core.runs import RunFailure, RunRequest, Tool


def _requests(trial: Trial) -> Iterator[RunRequest]:
    own = trial.prepared.request()
    yield own
    if trial.sanitize == "with-twins":
        twins = (request for _, request in twins_of(trial, trial.prepared.case.parity))
        yield from (each for each in twins if each.job.backend == own.job.backend and not each.job.dirty)


def check(trial: Trial) -> list[Finding]:
    if not trial.sanitize:
        return [NotApplicable()]
    findings: list[Finding] = []
    for request in _requests(trial):
        for tool in get_args(Tool):
            first = replace(request, batches=request.batches[:1], census=False, brief=True)
            found = trial.executor.sanitize(first, tool)
            if isinstance(found, RunFailure):
                return [*findings, Interrupted(found, check="sanitizer")]
            findings += map(Hazardous, found)
    return findings or [Sanitized()]
