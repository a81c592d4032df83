"""Shares the machine's cores and memory among engine processes, which it keeps for the next run."""

import math
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from pplreg.core.errors import PplregError
from pplreg.engine.engine import Engine
from pplreg.engine.worker import Variables, Worker

# A GPU runs one process at a time. A few keep it busy while the others load, and more only queue.
# Of those that take turns, one decodes while the other loads. An audit spends most of its time on the host.
# A second huge run would wait for memory, and all the small ones would wait behind it.
Lane = Literal["plain", "turns", "audit", "long", "huge"]
MOST_ON_A_GPU: dict[Lane, int] = {"plain": 3, "turns": 2, "audit": 6, "long": 4, "huge": 1}
_LONG_SHARE = 0.7  # of the cores, for long runs on the CPU beside a GPU; the rest keep the GPU busy
_SLEEPING = (("OMP_WAIT_POLICY", "passive"),)
_WORTH_A_PROCESS = 6  # runs with the same variables; fewer do better to wait for the one that has them
_SPARE_PROCESSES = 4  # beyond two for each job: those of other engines, backends and variables


@dataclass(frozen=True)
class Capacity:
    jobs: int
    cores: int
    host_bytes: int
    device_bytes: int
    shares_cores: bool = False  # OpenMP's threads then sleep while they wait, and runs may exceed the cores


@dataclass(frozen=True)
class Need:
    engine: Engine
    on_cpu: bool
    cores: int
    env: Variables = ()
    host_bytes: int = 0
    device_bytes: int = 0
    model: object = None  # a process that has it loaded is preferred
    avoid_process: int | None = None
    started_after: float = -math.inf  # on the monotonic clock
    lane: Lane = "plain"
    alone: bool = False  # nothing else may be loaded meanwhile

    @property
    def all_bytes(self) -> int:
        return self.host_bytes + self.device_bytes


class PoolStopped(PplregError):
    """The command needs no more runs."""


class EnginePool:
    """A need that is larger than the whole capacity waits until it can have the machine to itself."""

    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity
        self._lock = threading.Lock()
        self._waiting: dict[Future[Worker], Need] = {}
        self._busy: dict[Worker, Need] = {}
        self._idle: dict[Worker, Need] = {}  # with what each last held, the longest idle first
        self._held: list[Worker] = []
        self._stopped = False

    @property
    def stopped(self) -> bool:
        return self._stopped

    @contextmanager
    def lease(self, need: Need) -> Iterator[Worker]:
        granted: Future[Worker] = Future()
        try:
            with self._lock:
                self._waiting[granted] = need
                self._grant()
            yield granted.result()
        finally:
            with self._lock:
                if not self._waiting.pop(granted, None) and granted.done() and not granted.exception():
                    self._give_back(granted.result())
                self._grant()

    def _give_back(self, worker: Worker) -> None:
        need = self._busy.pop(worker)
        if self._stopped:
            worker.close()
        elif worker.alive:
            self._idle[worker] = need

    def _grant(self) -> None:
        """It wakes only the threads that get a process. Dozens may be waiting."""
        while granted := next(iter(self._waiting), None) if self._stopped else self._next():
            need = self._waiting.pop(granted)
            try:
                if self._stopped:
                    raise PoolStopped("the run was stopped")
                self._busy[worker := self._take(need)] = need
            except (PplregError, OSError) as error:
                granted.set_exception(error)
            else:
                granted.set_result(worker)

    def hold(self, need: Need, wrapper: tuple[str, ...] = ()) -> Worker:
        """A new process that is the caller's until it closes it, so it waits for no turn."""
        with self._lock:
            if self._stopped:
                raise PoolStopped("the run was stopped")
            while self._idle and self.capacity.jobs == 1:  # a large model must not be loaded twice
                self._idle.popitem()[0].close()
            worker = need.engine.worker(need.on_cpu, need.env, wrapper)
            self._held = [*(other for other in self._held if other.alive), worker]
            return worker

    def stop(self) -> None:
        """End every run, and refuse further ones."""
        with self._lock:
            self._stopped = True
            for worker in (*self._busy, *self._idle, *self._held):
                worker.kill()
            while self._idle:
                self._idle.popitem()[0].close()
            self._grant()

    def has_memory(self, needs: list[Need]) -> bool:
        return (
            not any(need.alone for need in needs)
            and sum(need.host_bytes for need in needs) <= self.capacity.host_bytes
            and sum(need.device_bytes for need in needs) <= self.capacity.device_bytes
        )

    def _fits(self, need: Need) -> bool:
        together = [need, *self._busy.values()]
        return not self._busy or (
            len(together) <= self.capacity.jobs
            and (self.capacity.shares_cores or sum(each.cores for each in together) <= self.capacity.cores)
            and self.has_memory(together)
        )

    def _lane_has_room(self, need: Need) -> bool:
        if need.on_cpu:
            long = [x.cores for x in self._busy.values() if x.on_cpu and x.lane == need.lane == "long"]
            return not long or sum(long) + need.cores <= _LONG_SHARE * self.capacity.cores
        if need.lane != "huge" and need.engine.is_compiling:
            return True
        on_gpu = [other for other in self._busy.values() if not other.on_cpu]
        is_taken = need.env and any(other.env == need.env for other in on_gpu)
        if is_taken and sum(other.env == need.env for other in self._waiting.values()) < _WORTH_A_PROCESS:
            return False
        return sum(other.lane == need.lane for other in on_gpu) < MOST_ON_A_GPU[need.lane]

    def _next(self) -> Future[Worker] | None:
        """In turn, but those for the GPU first: they hold few cores, and cases wait for several of them."""
        eligible = (ticket for ticket, need in self._waiting.items() if self._lane_has_room(need))
        first = min(eligible, key=lambda ticket: self._waiting[ticket].on_cpu, default=None)
        return first if first is not None and self._fits(self._waiting[first]) else None

    def _take(self, need: Need) -> Worker:
        suitable = [
            worker
            for worker, last in self._idle.items()
            if (last.engine, last.on_cpu, last.env) == (need.engine, need.on_cpu, need.env)
            and worker.pid != need.avoid_process
            and worker.started > need.started_after
        ]
        loaded = [worker for worker in suitable if self._idle[worker].model == need.model]
        chosen = next(iter(loaded or suitable), None)
        if chosen:
            del self._idle[chosen]
        self._make_room(need)
        return chosen or need.engine.worker(need.on_cpu, need.env + _SLEEPING * self.capacity.shares_cores)

    def _make_room(self, need: Need) -> None:
        """An idle process still holds its model."""
        while self._idle:
            living = [need, *self._busy.values(), *self._idle.values()]
            if not self.has_memory(living):
                leaving = max(self._idle, key=lambda idle: self._idle[idle].all_bytes)
            elif len(living) > 2 * self.capacity.jobs + _SPARE_PROCESSES:
                leaving = next(iter(self._idle))
            else:
                return
            del self._idle[leaving]
            leaving.close()
