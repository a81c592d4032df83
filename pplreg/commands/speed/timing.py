"""Times two builds in turn, so that whatever else the machine does falls on both alike."""

import itertools
import math
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace

from pplreg.core.runs import Job, Role
from pplreg.core.speed import Regime
from pplreg.engine.worker import Worker
from pplreg.runner.prepared import PreparedCase
from pplreg.runner.runner import Runner

_LEAST_ROUNDS, _USUAL_ROUNDS = 6, 12
_SAMPLE_SECONDS = 0.05  # short, so that a pair sees the same load
_MOST_TOKENS = 128  # of small calls in a row, as llama-bench generates


@dataclass
class Task:
    """One model, decoded so many tokens at a time."""

    prepared: PreparedCase
    regime: Regime
    tokens: int
    calls: int = 0  # in one sample; set at the first
    rounds: list[list[tuple[float, float]]] = field(default_factory=list)


def _sample(task: Task, worker: Worker) -> float:
    with worker.awake():
        return worker.time(task.prepared.tokens.ids[0], task.tokens, task.calls or 1)


def _round(task: Task, workers: Sequence[Worker], seconds: float) -> None:
    started, pairs = time.monotonic(), list[tuple[float, float]]()
    warming = [_sample(task, worker) for worker in workers]
    if not task.calls:
        most = max(1, min(_MOST_TOKENS, task.prepared.case.settings.ctx_size) // task.tokens)
        on_gpu = task.prepared.engine.gpus  # which reaches its pace only once it replays a graph
        task.calls = most if on_gpu else min(most, math.ceil(_SAMPLE_SECONDS / min(warming)))
        warming = [_sample(task, worker) for worker in workers]
    while not pairs or time.monotonic() - started < seconds:
        order = (0, 1) if (len(pairs) + len(task.rounds)) % 2 else (1, 0)
        times = {side: _sample(task, workers[side]) for side in order}
        pairs.append((times[0], times[1]))
    task.rounds.append(pairs)


def _job(task: Task, runner: Runner, role: Role) -> Job:
    job = task.prepared.job
    settings = replace(job.settings, batch_size=min(job.settings.batch_size, job.settings.ctx_size))
    return replace(job, settings=settings, backend=runner.engines(role).backend)


def measure(runner: Runner, tasks: Sequence[Task], seconds: float) -> None:
    """Each round has new processes. Slow work gets the least number of rounds, however long that takes."""
    deadline, roles = time.monotonic() + seconds, (Role.TESTED, Role.AGAINST)
    runner.begin()
    for number in itertools.count(1):
        if number > _LEAST_ROUNDS and time.monotonic() > deadline - seconds / _USUAL_ROUNDS / 2:
            return
        runner.progress.step(f"timing, round {number}")
        with ExitStack() as processes:
            workers = [
                processes.enter_context(
                    closing(runner.executor.process(runner.engines(role), _job(tasks[0], runner, role)))
                )
                for role in roles
            ]
            for _, of_one_model in itertools.groupby(tasks, lambda task: task.prepared.case.id):
                first, *others = of_one_model
                for side in (0, 1) if number % 2 else (1, 0):
                    with workers[side].awake():
                        workers[side].open(_job(first, runner, roles[side]), timed=True)
                for task in (first, *others):
                    _round(task, workers, seconds / _USUAL_ROUNDS / len(tasks))
