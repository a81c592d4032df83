"""Hunts rare nondeterminism and hangs, by rerunning one batch within and across processes."""

import itertools
import math
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace

from pplreg.checks.prepared import PreparedCase
from pplreg.checks.scoring import scored
from pplreg.commands.each_case import each_case
from pplreg.commands.verdicts import interrupted
from pplreg.commands.workspace import Workspace
from pplreg.core.case import Case
from pplreg.core.errors import PplregError, UsageError
from pplreg.core.findings import Finding, Findings, Hunted
from pplreg.core.result import Result
from pplreg.core.runs import Job, Run, Usage
from pplreg.core.trace import Array, Trace
from pplreg.engine.supervisor import EngineDied
from pplreg.engine.worker import Worker
from pplreg.inputs.suite import Suite
from pplreg.judge import reruns as judge
from pplreg.store.files import cache_root, key_of, write_together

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


def timeout_after(workspace: Workspace, healthy_seconds: float) -> float:
    """Once a healthy pass has been timed, a hang need not cost the whole default timeout."""
    return workspace.options.timeout or min(
        workspace.engines.tested.timeout, max(_LEAST_TIMEOUT, _TIMEOUT_PASSES * healthy_seconds)
    )


class _Hunter:
    def __init__(self, workspace: Workspace, prepared: PreparedCase, hunt: Hunt, seconds: float) -> None:
        self._workspace, self._prepared, self._hunt = workspace, prepared, hunt
        self._runs = hunt.runs or (math.inf if hunt.duration else DEFAULT_RUNS)
        self._deadline = time.monotonic() + seconds
        self._tokens = prepared.tokens.ids[: prepared.batches[0].stop]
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
        usual = self._prepared.job.settings.threads or 1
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
            job = replace(self._prepared.job, settings=replace(self._prepared.job.settings, threads=count))
            try:
                with closing(self._prepared.engine.worker_for(job)) as worker:
                    self._one_process(worker, job, process, per_process)
            except EngineDied as death:
                self.deaths.append(death)

    def _one_process(self, worker: Worker, job: Job, process: int, passes: int) -> None:
        info = worker.open(job)
        for index in range(passes):
            place: judge.Place = "first" if index == 0 else "after-other" if index % 4 == 2 else "after-same"
            if place == "after-other":
                self._score(worker, self._tokens[:, ::-1].copy())
            trace, usage = self._score(worker, self._tokens)
            self.first_run = self.first_run or Run(trace, info, usage)
            trace = self._outcomes.setdefault(trace.digests, trace)  # a long hunt keeps each outcome once
            self.passes.append(judge.Pass(trace, process, info.threads, place))
            self._workspace.progress.tick(
                f"{self._prepared.case.id}: pass {len(self.passes)}, outcomes {len(self._outcomes)}"
            )
            if self._done:
                return

    def _score(self, worker: Worker, tokens: Array) -> tuple[Trace, Usage]:
        started = time.monotonic()
        if self._slowest:
            worker.timeout = timeout_after(self._workspace, self._slowest)
        answer = worker.score(tokens, [range(len(tokens))])
        self._slowest = max(self._slowest, time.monotonic() - started)
        return answer


def _findings(prepared: PreparedCase, hunter: _Hunter) -> list[Finding]:
    deaths, passes = hunter.deaths, hunter.passes
    hangs = sum(death.how == "hung" for death in deaths)
    reruns = judge.summarize(passes, prepared.batches[0], hangs, len(deaths) - hangs)
    findings = [Hunted(reruns, prepared.case.tolerance.variance), *map(interrupted, deaths[:1])]
    if hunter.first_run:
        traces = [each.trace for each in passes]
        shown = next((t for t in traces if t.first_nonfinite()), max(set(traces), key=traces.count))
        findings.append(scored(prepared, replace(hunter.first_run, trace=shown)))
    return findings


class _OneAtATime:
    """A hunt times its passes and adds its own load, so it has the machine to itself."""

    def __init__(self, workspace: Workspace, hunt: Hunt) -> None:
        self._workspace, self._hunt = workspace, hunt
        self._seconds = math.inf

    def plan(self, cases: Sequence[Case]) -> tuple[Sequence[Case], int]:
        self._seconds = (self._hunt.duration or math.inf) / max(len(cases), 1)
        return cases, 1

    def __call__(self, case: Case) -> Findings:
        prepared = self._workspace.prepare(case)
        hunter = _Hunter(self._workspace, prepared, self._hunt, self._seconds)
        with _busy_processes(self._hunt.load):
            hunter.run()
        return {"hunt": _findings(prepared, hunter)}

    def may_lack(self, case: Case) -> bool:
        return True

    def stop(self) -> None:
        """Nothing runs beside the caller."""


def _keep(result: Result) -> str:
    path = (
        cache_root() / "odd-runs" / f"{result.created[:10]}-{key_of(result.created, result.suite)[:8]}.json"
    )
    try:
        write_together({path: result.to_json().encode()})
    except PplregError as error:
        return f"the odd runs were not kept: {error}"
    return f"the odd runs are kept in {path}"


def variance(workspace: Workspace, suite: Suite, hunt: Hunt) -> Result:
    result = each_case(workspace, "variance", suite, _OneAtATime(workspace, hunt))
    return (
        result.model_copy(update={"notes": [*result.notes, _keep(result)]})
        if result.exit_code == 1
        else result
    )
