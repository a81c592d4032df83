"""Hunts rare nondeterminism and hangs, by rerunning one batch within and across processes."""

import itertools
import math
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

from pplreg.commands.each_case import each_case
from pplreg.commands.lab import Lab, Subject, record_trace
from pplreg.commands.rerunning import too_variable
from pplreg.core.errors import UsageError
from pplreg.core.result import CaseResult, Result, Verdict
from pplreg.core.trace import Array, Trace
from pplreg.engine.protocol import Job, Usage
from pplreg.engine.runner import Run
from pplreg.engine.supervisor import EngineDied
from pplreg.inputs.suite import Case, Suite
from pplreg.judge import reruns as judge
from pplreg.store.files import cache_dir, key_of, write_together

DEFAULT_RUNS = 20
_MOST_PASSES_PER_PROCESS = 10
_HOPELESS_DEATHS = 5  # with not one pass finished
_LEAST_TIMEOUT, _TIMEOUT_PASSES = 5.0, 30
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
def _busy_processes(count: int) -> Iterator[None]:
    with ExitStack() as processes:
        for _ in range(count):
            command = [sys.executable, "-I", "-c", _BUSY]
            processes.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, process_group=0))
        yield


def timeout_after(lab: Lab, healthy_seconds: float) -> float:
    """Once a healthy pass has been timed, a hang need not cost the whole default timeout."""
    return lab.options.timeout or min(
        lab.engine.timeout, max(_LEAST_TIMEOUT, _TIMEOUT_PASSES * healthy_seconds)
    )


class _Hunter:
    def __init__(self, lab: Lab, subject: Subject, hunt: Hunt, seconds: float) -> None:
        self._lab, self._subject, self._hunt = lab, subject, hunt
        self._runs = hunt.runs or (math.inf if hunt.duration else DEFAULT_RUNS)
        self._deadline = time.monotonic() + seconds
        self._tokens = subject.tokens[: subject.batches[0].stop]
        self._slowest = 0.0
        self._outcomes: dict[tuple[str, ...], Trace] = {}
        self.passes: list[judge.Pass] = []
        self.deaths: list[EngineDied] = []
        self.first_run: Run | None = None

    @property
    def _done(self) -> bool:
        started = len(self.passes) + len(self.deaths)
        hopeless = not self.passes and len(self.deaths) >= _HOPELESS_DEATHS
        return hopeless or started >= self._runs or (started >= 2 and time.monotonic() > self._deadline)

    def run(self) -> None:
        usual = self._subject.job.settings.threads or 1
        threads = (
            list(dict.fromkeys([usual, max(1, usual // 2), usual + 1]))
            if self._hunt.vary_threads
            else [usual]
        )
        # Enough passes in a process, and enough processes, to tell the kinds of variance apart.
        least = 2 if self._hunt.vary_threads else 1
        per_process = int(min(max(self._runs / 4 / len(threads), least), _MOST_PASSES_PER_PROCESS))
        for process, count in enumerate(itertools.cycle(threads)):
            if self._done:
                return
            self._lab.engine.restart()
            job = replace(self._subject.job, settings=replace(self._subject.job.settings, threads=count))
            try:
                self._one_process(job, process, per_process)
            except EngineDied as death:
                self.deaths.append(death)

    def _one_process(self, job: Job, process: int, passes: int) -> None:
        info = self._lab.engine.open(job)
        for index in range(passes):
            place: judge.Place = "first" if index == 0 else "after-other" if index % 4 == 2 else "after-same"
            if place == "after-other":
                self._score(job, self._tokens[:, ::-1].copy())
            trace, usage = self._score(job, self._tokens)
            self.first_run = self.first_run or Run(trace, info, usage)
            trace = self._outcomes.setdefault(trace.digests, trace)  # a long hunt keeps each outcome once
            self.passes.append(judge.Pass(trace, process, info.threads, place))
            self._lab.progress.tick(
                f"{self._subject.case.id}: pass {len(self.passes)}, outcomes {len(self._outcomes)}"
            )
            if self._done:
                return

    def _score(self, job: Job, tokens: Array) -> tuple[Trace, Usage]:
        engine, started = self._lab.engine, time.monotonic()
        if self._slowest:
            engine.child_for(job).timeout = timeout_after(self._lab, self._slowest)
        answer = engine.score_again(job, tokens, [range(len(tokens))])
        self._slowest = max(self._slowest, time.monotonic() - started)
        return answer


def _conclude(lab: Lab, subject: Subject, hunter: _Hunter, result: CaseResult) -> None:
    deaths, passes = hunter.deaths, hunter.passes
    hangs = sum(death.verdict == "hung" for death in deaths)
    result.reruns = reruns = judge.summarize(passes, subject.batches[0], hangs, len(deaths) - hangs)
    if hunter.first_run:
        lab.record_run(result, lab.engine, subject, hunter.first_run)
        traces = [each.trace for each in passes]
        record_trace(
            result, next((t for t in traces if t.first_nonfinite()), max(set(traces), key=traces.count))
        )
    result.evidence += judge.describe(reruns)
    if deaths:
        result.verdict, result.log = Verdict(deaths[0].verdict), deaths[0].log
        result.evidence.append(f"the first time, {deaths[0]}")
    elif not result.verdict and too_variable(subject, reruns, result):
        result.verdict = Verdict.NONDETERMINISTIC
    elif not result.verdict:
        result.verdict = Verdict.EQUIVALENT if reruns.differing else Verdict.IDENTICAL
    if result.exit_code:
        result.next_command = lab.options.command("locate", result.id)


def variance(lab: Lab, suite: Suite, hunt: Hunt) -> Result:
    def hunt_case(case: Case, result: CaseResult) -> None:
        runnable = sum(lab.skip_reason(other) is None for other in lab.options.cases(suite))
        subject = lab.prepare(case)
        hunter = _Hunter(lab, subject, hunt, (hunt.duration or math.inf) / runnable)
        with _busy_processes(hunt.load):
            hunter.run()
        _conclude(lab, subject, hunter, result)

    result = each_case(lab, "variance", suite, hunt_case)
    if result.exit_code == 1:
        path = (
            cache_dir("odd-runs") / f"{result.created[:10]}-{key_of(result.created, result.suite)[:8]}.json"
        )
        write_together({path: result.to_json().encode()})
        result.notes.append(f"the odd runs are kept in {path}")
    return result
