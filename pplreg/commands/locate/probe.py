"""Runs one batch of a case, watched or not, and narrows a fault down when watching hides it."""

import itertools
import pickle
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Literal

from pplreg.checks.prepared import PreparedCase
from pplreg.commands.variance import timeout_after
from pplreg.commands.workspace import Workspace
from pplreg.core.nodes import Node
from pplreg.core.runs import Job
from pplreg.core.trace import Trace
from pplreg.engine.engine import Engine
from pplreg.engine.protocol import Sighting, Watch
from pplreg.engine.supervisor import EngineDied
from pplreg.engine.worker import Worker

_MARKER_BYTES = 1 << 14
_SPLITS_TRIED, _PASSES_PER_PROCESS = 3, 4
Switch = tuple[str, str]  # a variable and its value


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
    def __init__(
        self, workspace: Workspace, engine: Engine, job: Job, prepared: PreparedCase, batch: range
    ) -> None:
        # Two engines take turns on the same cores, so neither may spin while it waits.
        self.job = replace(job, env=tuple(sorted({"OMP_WAIT_POLICY": "passive", **dict(job.env)}.items())))
        self.workspace, self.engine, self.prepared, self.batch = workspace, engine, prepared, batch
        self.tokens = prepared.tokens.ids[batch.start : batch.stop]
        self.last_started: Node | None = None
        self._worker: Worker | None = None
        self._watched: bool | None = None  # how its context was opened
        self._slowest = 0.0

    @property
    def platform(self) -> str:
        return self.engine.platform_of(self.job.backend)

    def with_switch(self, switch: Switch) -> "Probe":
        job = replace(self.job, env=(*self.job.env, switch))
        return Probe(self.workspace, self.engine, job, self.prepared, self.batch)

    def restart(self) -> None:
        """End its process. The next pass starts another."""
        if self._worker:
            self._worker.close()

    def renew_context(self) -> None:
        """The next pass gets a new one, which some races need."""
        self._watched = None

    def open(self, watched: bool) -> Worker:
        if not (self._worker and self._worker.alive):
            self._worker, self._watched = self.engine.worker_for(self.job), None
        if self._watched != watched:
            self._worker.timeout = self.engine.timeout
            self._worker.open(self.job, watched=watched)
            self._watched = watched
        return self._worker

    def _pass(self, watched: bool, method: str, argument: object) -> tuple[Trace, Sighting]:
        worker, started = self.open(watched), time.monotonic()
        if self._slowest:
            worker.timeout = timeout_after(self.workspace, self._slowest)
        answer = worker.collect([self.batch], method, self.tokens, argument)
        self._slowest = max(self._slowest, time.monotonic() - started)
        return answer

    def unwatched(self) -> Trace:
        return self._pass(False, "score", [range(len(self.tokens))])[0]

    def varied_passes(self) -> Iterator[tuple[str, ...]]:
        """The digests of unwatched passes: in a used context, in a new one, and in a new process."""
        for number in itertools.count(1):
            yield self.unwatched().digests
            if number % _PASSES_PER_PROCESS == 0:
                self.restart()
            elif number % _PASSES_PER_PROCESS > 1:
                self.renew_context()

    def watch(self, watch: Watch) -> tuple[Trace, Sighting]:
        """If the engine dies while every node is watched, `last_started` is the node that it was at."""
        if watch.keys is not None:
            return self._pass(True, "watch", watch)
        with tempfile.NamedTemporaryFile() as marker:
            marker.truncate(_MARKER_BYTES)
            try:
                return self._pass(True, "watch", replace(watch, marker=Path(marker.name)))
            except EngineDied:
                written = Path(marker.name).read_bytes()
                self.last_started = pickle.loads(written) if any(written) else None
                raise

    def watch_everything(self) -> tuple[Trace, Sighting]:
        return self.watch(Watch(list_nodes=True, find_nonfinite=True))


Side = Literal["left", "right"] | None


def narrow(span: range, side_of: Callable[[int, int, int], Side], budget: Budget) -> range:
    """Bisect the span. `side_of(before, middle, last)` is None if watching `middle` hides it all."""
    while len(span) > 1 and not budget.spent:
        centre = (span.start + span.stop - 2) / 2
        for middle in sorted(span[:-1], key=lambda at: abs(at - centre))[:_SPLITS_TRIED]:
            if side := side_of(span.start - 1, middle, span[-1]):
                span = range(span.start, middle + 1) if side == "left" else range(middle + 1, span.stop)
                break
        else:
            break
    return span
