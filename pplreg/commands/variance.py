"""Hunts rare nondeterminism and hangs, by rerunning one batch within and across processes."""

import itertools
import math
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace

from pplreg.checks import reference
from pplreg.checks.scoring import inputs, scored
from pplreg.checks.trial import Trial
from pplreg.commands.each_case import each_case
from pplreg.core.case import FIXED, Case
from pplreg.core.errors import PplregError, UsageError
from pplreg.core.findings import Finding, Findings, Hunted, Interrupted
from pplreg.core.result import Condition, Result
from pplreg.core.runs import RunFailure
from pplreg.core.trace import Trace
from pplreg.inputs.suite import Suite, make_case
from pplreg.judge.reruns import Pass, by_condition, summarize
from pplreg.runner.prepared import PreparedCase
from pplreg.runner.runner import Runner
from pplreg.search.passes import Turn, passes
from pplreg.search.probe import Probe
from pplreg.store.files import cache_root, key_of, write_together

DEFAULT_RUNS = 20
_MOST_PASSES_PER_PROCESS = 10
_HOPELESS_DEATHS = 5  # with not one pass finished
# Each process takes the next of these.
_CONDITIONS: tuple[Condition, ...] = (
    "alone",
    "new-context",
    "alone",
    "beside-a-process",
    "alone",
    "after-a-model",
)
_OTHER_MODEL = {
    "id": "(another model)",
    "model": "generated://tiny",
    "corpus": FIXED,
    "ctx_size": 64,
    "chunks": 1,
    "threads": 1,
}
# Copies memory until its standard input closes, as it does when the parent dies.
_BUSY = (
    "import os, select; data = bytearray(1 << 25)\nwhile not select.select([0], [], [], 0)[0]: bytes(data)"
)


@dataclass(frozen=True)
class Hunt:
    runs: int | None = None
    duration: float | None = None  # seconds, for all cases together
    load: int = 0
    vary_threads: bool = False

    def __post_init__(self) -> None:
        if self.runs is not None and self.runs < (least := 6 if self.vary_threads else 2):
            raise UsageError(
                f"--runs is {self.runs}, but it takes at least {least} to compare like with like"
            )
        if self.duration is not None and not 0 < self.duration < math.inf:
            raise UsageError(f"--duration is {self.duration:g}, but must be a number of seconds over 0")
        if not 0 <= self.load <= 256:
            raise UsageError(f"--load is {self.load}, but must be from 0 to 256")


@contextmanager
def busy_processes(count: int) -> Iterator[None]:
    with ExitStack() as processes:
        for _ in range(count):
            command = [sys.executable, "-I", "-c", _BUSY]
            processes.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, process_group=0))
        yield


def _turns(runner: Runner, prepared: PreparedCase, hunt: Hunt, runs: float) -> Iterator[Turn]:
    usual = prepared.job.settings.threads or 1
    threads = list(dict.fromkeys([usual, max(1, usual // 2), usual + 1])) if hunt.vary_threads else [usual]
    # Enough passes in a process, and enough processes, to tell the kinds of variance apart.
    count = int(min(max(runs / 5 / len(threads), 1 + hunt.vary_threads), _MOST_PASSES_PER_PROCESS))
    for process, condition in enumerate(itertools.cycle(_CONDITIONS)):
        company = None
        if condition == "after-a-model" or (
            condition == "beside-a-process" and not prepared.model.facts.small
        ):
            company = runner.prepare(make_case(_OTHER_MODEL, "the other model")).request()
        passes = count if condition == "alone" else max(1, count // 2)
        yield Turn(condition, passes, threads[process // 2 % len(threads)], company)


def _hunt(runner: Runner, prepared: PreparedCase, hunt: Hunt, seconds: float) -> list[Finding]:
    runs, deadline = hunt.runs or (math.inf if hunt.duration else DEFAULT_RUNS), time.monotonic() + seconds
    request = replace(prepared.request(), job=prepared.job)
    seen, deaths, traces, first = list[Pass](), list[RunFailure](), dict[object, Trace](), None
    with closing(Probe(runner.executor, request, patient=bool(runner.options.timeout))) as probe:
        for each in passes(probe, _turns(runner, prepared, hunt, runs)):
            if not isinstance(each, RunFailure):
                first, trace = first or each.run, traces.setdefault(each.trace.digests, each.trace)
                seen.append(Pass(trace, each.process, each.threads, each.prelude, each.condition))
                runner.progress.tick(f"{prepared.case.id}: pass {len(seen)}, outcomes {len(traces)}")
            elif each.is_death:
                deaths.append(each)
            else:
                return [Interrupted(each)]
            count, hopeless = len(seen) + len(deaths), not seen and len(deaths) >= _HOPELESS_DEATHS
            if hopeless or count >= runs or (count >= 2 and time.monotonic() > deadline):
                break
    hangs = sum(death.kind == "hung" for death in deaths)
    reruns = summarize(seen, prepared.batches[0], hangs, len(deaths) - hangs)
    reruns.conditions = by_condition(seen)
    findings: list[Finding] = [
        Hunted(reruns, prepared.case.tolerance.variance),
        *map(Interrupted, deaths[:1]),
    ]
    if first:
        usual = Counter(each.trace for each in seen).most_common(1)[0][0]
        shown = next((trace for trace in traces.values() if trace.first_nonfinite()), usual)
        findings += [scored(prepared, replace(first, trace=shown)), inputs(prepared)]
    return findings


class _OneAtATime:
    """A hunt times its passes and adds its own load, so it has the machine to itself."""

    def __init__(self, runner: Runner, hunt: Hunt) -> None:
        self._runner, self._hunt = runner, hunt
        self._seconds = math.inf

    def plan(self, cases: Sequence[Case]) -> tuple[Sequence[Case], int]:
        self._seconds = (self._hunt.duration or math.inf) / max(len(cases), 1)
        return cases, 1

    def __call__(self, case: Case) -> Findings:
        runner, prepared = self._runner, self._runner.prepare.even_if_refused(case)
        with busy_processes(self._hunt.load):
            refusal = [Interrupted(prepared.refusal)] if prepared.refusal else None
            found = refusal or _hunt(runner, prepared, self._hunt, self._seconds)
        return reference.hold(Trial(prepared, runner.executor, runner.models, 1), {"hunt": found})


def _keep(result: Result) -> str:
    path = (
        cache_root() / "odd-runs" / f"{result.created[:10]}-{key_of(result.created, result.suite)[:8]}.json"
    )
    try:
        write_together({path: result.to_json().encode()})
    except PplregError as error:
        return f"the odd runs were not kept: {error}"
    return f"the odd runs are kept in {path}"


def variance(runner: Runner, suite: Suite, hunt: Hunt) -> Result:
    result = each_case(runner, "variance", suite, _OneAtATime(runner, hunt))
    return (
        result.model_copy(update={"notes": [*result.notes, _keep(result)]})
        if result.exit_code == 1
        else result
    )
