"""Hunts rare nondeterminism and hangs, by rerunning one batch within and across processes."""

import itertools
import math
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property

from pplreg.checks.prepared import PreparedCase
from pplreg.checks.scoring import scored
from pplreg.commands.each_case import each_case
from pplreg.commands.verdicts import interrupted
from pplreg.commands.workspace import Workspace
from pplreg.core.case import FIXED, Case
from pplreg.core.errors import PplregError, UsageError
from pplreg.core.findings import Finding, Findings, Hunted
from pplreg.core.result import Condition, Result
from pplreg.core.runs import Job, Run, RunInfo, Usage
from pplreg.core.trace import Array, Trace
from pplreg.engine.supervisor import EngineDied
from pplreg.engine.worker import Worker
from pplreg.inputs.suite import Suite, make_case
from pplreg.judge import reruns as judge
from pplreg.store.files import cache_root, key_of, write_together

DEFAULT_RUNS = 20
_MOST_PASSES_PER_PROCESS = 10
_HOPELESS_DEATHS = 5  # with not one pass finished
_LEAST_TIMEOUT, _TIMEOUT_PASSES = 5.0, 30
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


@contextmanager
def _decoding_beside(prepared: PreparedCase) -> Iterator[None]:
    """Another process keeps the same device busy. What becomes of it is not judged."""
    job = replace(prepared.job, settings=replace(prepared.job.settings, threads=1))

    def decode_forever() -> None:
        with suppress(PplregError):
            while True:
                worker.score(prepared.tokens.ids, prepared.batches[:1])

    with closing(prepared.engine.worker_for(job)) as worker, ThreadPoolExecutor(1) as thread:
        worker.open(job)
        thread.submit(decode_forever)
        try:
            yield
        finally:
            worker.kill()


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
        per_process = int(min(max(self._runs / 5 / len(threads), least), _MOST_PASSES_PER_PROCESS))
        for process, condition in enumerate(itertools.cycle(_CONDITIONS)):
            if self._done:
                return
            settings = replace(self._prepared.job.settings, threads=threads[process // 2 % len(threads)])
            job = replace(self._prepared.job, settings=settings)
            try:
                with closing(self._prepared.engine.worker_for(job)) as worker:
                    if condition == "alone":
                        self._in_one_context(worker, job, process, per_process)
                    else:
                        self._under(condition, worker, job, process, max(1, per_process // 2))
            except EngineDied as death:
                self.deaths.append(death)

    def _in_one_context(self, worker: Worker, job: Job, process: int, passes: int) -> None:
        info = worker.open(job)
        for index in itertools.takewhile(lambda _: not self._done, range(passes)):
            place: judge.Place = "first" if index == 0 else "after-other" if index % 4 == 2 else "after-same"
            if place == "after-other":
                self._score(worker, self._tokens[:, ::-1].copy())
            self._count(worker, info, process, place, "alone")

    def _under(self, condition: Condition, worker: Worker, job: Job, process: int, passes: int) -> None:
        """Each pass has a context of its own."""
        with ExitStack() as company:
            if condition == "beside-a-process":
                neighbour = self._prepared if self._prepared.model.facts.small else self._other_model
                company.enter_context(_decoding_beside(neighbour))
            else:
                before = self._other_model if condition == "after-a-model" else self._prepared
                worker.open(job if before is self._prepared else replace(before.job, env=job.env))
                worker.score(before.tokens.ids, before.batches[:1])
            for _ in itertools.takewhile(lambda _: not self._done, range(passes)):
                worker.timeout = self._prepared.engine.timeout
                self._count(worker, worker.open(job), process, "first", condition)

    @cached_property
    def _other_model(self) -> PreparedCase:
        return self._workspace.prepare(make_case(_OTHER_MODEL, "the other model"))

    def _count(
        self, worker: Worker, info: RunInfo, process: int, place: judge.Place, condition: Condition
    ) -> None:
        # A neighbour's load says nothing of how long a healthy pass takes.
        beside = condition == "beside-a-process"
        trace, usage = (
            worker.score(self._tokens, [range(len(self._tokens))])
            if beside
            else self._score(worker, self._tokens)
        )
        self.first_run = self.first_run or Run(trace, info, usage)
        trace = self._outcomes.setdefault(trace.digests, trace)  # a long hunt keeps each outcome once
        self.passes.append(judge.Pass(trace, process, info.threads, place, condition))
        self._workspace.progress.tick(
            f"{self._prepared.case.id}: pass {len(self.passes)}, outcomes {len(self._outcomes)}"
        )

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
    reruns.conditions = judge.by_condition(passes)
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
        with busy_processes(self._hunt.load):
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
