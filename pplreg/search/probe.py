"""A process of its own that scores one batch again and again, with its nodes watched or not."""

import pickle
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from pplreg.core.nodes import Node
from pplreg.core.runs import Job, Run, RunInfo, RunRequest
from pplreg.core.trace import Array
from pplreg.engine.executor import Executor
from pplreg.engine.protocol import Sighting, Watch
from pplreg.engine.supervisor import EngineDied
from pplreg.engine.worker import Worker

_MARKER_BYTES = 1 << 14
_LEAST_TIMEOUT, _TIMEOUT_PASSES = 5.0, 30


class Budget:
    def __init__(self, seconds: float, used: float = 0) -> None:
        self.seconds, self._end = seconds, time.monotonic() + seconds - used

    @property
    def left(self) -> float:
        return self._end - time.monotonic()

    @property
    def spent(self) -> bool:
        return self.left < 0


class Probe:
    """Its process starts with the first pass. Unless it is `patient`, a healthy pass sets the timeout."""

    def __init__(self, executor: Executor, request: RunRequest, patient: bool = False) -> None:
        self.executor, self.request, self.patient = executor, request, patient
        self.engine, self.job = executor.engines(request.role), request.job
        self.tokens = request.tokens.ids[list(request.batches[0])]
        self.died_watched = False  # in a pass that stopped at every node
        self.died_in: Node | None = None
        self._worker: Worker | None = None
        self._context: tuple[bool, RunInfo] | None = None  # whether it is watched
        self._slowest = {False: 0.0, True: 0.0}

    def with_job(self, job: Job) -> "Probe":
        return Probe(self.executor, replace(self.request, job=job), self.patient)

    def close(self) -> None:
        """End its process. The next pass starts another."""
        if self._worker:
            self._worker.close()

    def renew_context(self) -> None:
        self._context = None

    def process(self) -> Worker:
        if not (self._worker and self._worker.alive):
            self._worker, self._context = self.executor.process(self.engine, self.job), None
        self._worker.timeout = self.engine.timeout
        return self._worker

    def _open(self, watched: bool, marker: Path | None = None) -> tuple[Worker, RunInfo]:
        worker = self.process()
        if not self._context or self._context[0] != watched:
            self._context = watched, worker.open(self.job, watched=watched, marker=marker)
        if self._slowest[watched] and not self.patient:
            worker.timeout = min(
                worker.timeout, max(_LEAST_TIMEOUT, _TIMEOUT_PASSES * self._slowest[watched])
            )
        return worker, self._context[1]

    def score(self, tokens: Array | None = None) -> Run:
        (worker, info), started = self._open(watched=False), time.monotonic()
        tokens = self.tokens if tokens is None else tokens
        trace, usage = worker.collect(self.request.batches[:1], "score", tokens, [range(len(tokens))])
        self._slowest[False] = max(self._slowest[False], time.monotonic() - started)
        return Run(trace, info, usage, worker.pid)

    def watched(self, watch: Watch) -> tuple[Run, Sighting]:
        with tempfile.NamedTemporaryFile() as file:
            file.truncate(_MARKER_BYTES)
            watch = replace(watch, marker=Path(file.name) if watch.keys is None else None)
            try:
                (worker, info), started = self._open(watched=True, marker=watch.marker), time.monotonic()
                trace, (usage, sighting) = worker.collect(
                    self.request.batches[:1], "watch", self.tokens, watch
                )
            except EngineDied:
                written = Path(file.name).read_bytes()
                self.died_watched = watch.marker is not None
                self.died_in = pickle.loads(written) if any(written) else None
                raise
        self._slowest[True] = max(self._slowest[True], time.monotonic() - started)
        return Run(trace, info, usage, worker.pid), sighting

    def watch(self, watch: Watch) -> Sighting:
        return self.watched(watch)[1]

    def nodes(self) -> list[Node]:
        return self.watch(Watch(frozenset(), list_nodes=True)).nodes
