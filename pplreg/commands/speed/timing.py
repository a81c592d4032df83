"""Times two builds in turn, so that whatever else the machine does falls on both alike."""

import itertools
import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace

from pplreg.core.runs import Job, Role
from pplreg.core.speed import Regime
from pplreg.engine.worker import Worker
from pplreg.runner.prepared import PreparedCase
from pplreg.runner.runner import Runner

_ROUNDS_TO_SETTLE, _LEAST_ROUNDS, _USUAL_ROUNDS = 4, 6, 12
_SAMPLE_SECONDS = 0.05  # short, so that a pair sees the same load
_MOST_TOKENS = 128  # of small calls in a row, as llama-bench generates


@dataclass
class Task:
    """One model, decoded so many tokens at a time."""

    prepared: PreparedCase
    regime: Regime
    tokens: int
    depth: int = 0
    op: str | None = None
    calls: int = 0  # in one sample; set at the first
    rounds: list[list[tuple[float, float]]] = field(default_factory=list)


def _sample(task: Task, worker: Worker) -> float:
    with worker.awake():
        return worker.time(task.prepared.tokens.ids[0], task.tokens, task.calls or 1, task.depth, task.op)


def _round(task: Task, workers: Sequence[Worker], seconds: float) -> None:
    started, pairs = time.monotonic(), list[tuple[float, float]]()
    warming = [_sample(task, worker) for worker in workers]
    if not task.calls:
        most = max(1, min(_MOST_TOKENS, task.prepared.case.settings.ctx_size) // task.tokens)
        most = 1 if task.op else most
        on_gpu = task.prepared.engine.gpus  # which reaches its pace only once it replays a graph
        task.calls = most if on_gpu else min(most, math.ceil(_SAMPLE_SECONDS / min(warming)))
        for worker in workers if task.calls > 1 else ():
            _sample(task, worker)
    while not pairs or time.monotonic() - started < seconds:
        order = (0, 1) if (len(pairs) + len(task.rounds)) % 2 else (1, 0)
        times = {side: _sample(task, workers[side]) for side in order}
        pairs.append((times[0], times[1]))
    task.rounds.append(pairs)


def _job(task: Task, runner: Runner, role: Role) -> Job:
    job = task.prepared.job
    settings = replace(job.settings, batch_size=min(job.settings.batch_size, job.settings.ctx_size))
    settings = replace(settings, cache_size=settings.ctx_size + task.depth) if task.depth else settings
    return replace(job, settings=settings, backend=runner.engines(role).backend)


def measure(
    runner: Runner, tasks: Sequence[Task], seconds: float, is_settled: Callable[[Task], bool]
) -> None:
    """Each round has new processes. Slow work gets the least number of rounds, however long that takes."""
    deadline, roles = time.monotonic() + seconds, (Role.TESTED, Role.AGAINST)
    runner.begin()
    for number in itertools.count(1):
        tasks = [task for task in tasks if number <= _ROUNDS_TO_SETTLE or not is_settled(task)]
        if not tasks or (
            number > _LEAST_ROUNDS and time.monotonic() > deadline - seconds / _USUAL_ROUNDS / 2
        ):
            return
        runner.progress.step(f"timing, round {number}")
        with ExitStack() as processes:
            workers = [
                processes.enter_context(
                    closing(runner.executor.process(runner.engines(role), _job(tasks[0], runner, role)))
                )
                for role in roles
            ]
            for _, of_one_model in itertools.groupby(
                tasks, lambda x: (x.prepared.case.id, x.depth, bool(x.op))
            ):
                first, *others = of_one_model
                for side in (0, 1) if number % 2 else (1, 0):
                    with workers[side].awake():
                        workers[side].open(
                            _job(first, runner, roles[side]), timed=True, watched=bool(first.op)
                        )
                for task in (first, *others):
                    _round(task, workers, seconds / _USUAL_ROUNDS / len(tasks))
