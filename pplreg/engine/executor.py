"""Turns run requests into runs: each once, on any process of the pool."""

import copy
import math
import tempfile
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import TypeVar

from pplreg.core.audit import Audit
from pplreg.core.errors import PplregError
from pplreg.core.once import Once
from pplreg.core.records import Identity
from pplreg.core.runs import AuditRequest, Hazard, Job, Role, Run, RunFailure, RunRequest, Tool
from pplreg.engine import sanitizer
from pplreg.engine.engine import Engine
from pplreg.engine.machine import usable_cpus
from pplreg.engine.pool import MOST_ON_A_GPU, EnginePool, Lane, Need
from pplreg.engine.supervisor import failure_of, short_of_memory
from pplreg.engine.worker import Worker
from pplreg.store import runs as cache
from pplreg.store.files import cache_dir, digest_of, key_of

_PROCESS_BYTES, _DRIVER_BYTES = 200 << 20, 600 << 20
_LONG_PARAMETERS, _LONG_CONTEXT, _HUGE_BYTES = 5e7, 16_000, 8 << 30
T = TypeVar("T")


@lru_cache(maxsize=1)
def _auditing_code() -> str:
    """A kept audit holds only as long as the references and their limits do."""
    package = Path(__file__).parents[1]
    return key_of(
        *map(digest_of, [*sorted(package.glob("exact/*.py")), package / "engine/child/auditing.py"])
    )


def _lane(request: RunRequest, engine: Engine) -> Lane:
    settings = request.job.settings
    if request.job.backend == "cpu":
        return "long" if engine.gpus and request.model.parameters > _LONG_PARAMETERS else "plain"
    if request.job.gpu_bytes > _HUGE_BYTES:
        return "huge"
    if settings.ctx_size > _LONG_CONTEXT:  # most of its time goes into masks, on the host
        return "long"
    return "turns" if (settings.stepwise or settings.ramp) and settings.gpu_layers < 0 else "plain"


def _cores(request: RunRequest, engine: Engine) -> int:
    """OpenMP lets more threads than CPUs sleep while they wait, and on a tiny model they mostly wait."""
    threads = request.job.settings.threads or 1
    sleeping = threads > usable_cpus() and engine.has_openmp
    return 1 if sleeping and request.model.parameters <= _LONG_PARAMETERS else threads


def need_of(request: RunRequest, engine: Engine) -> Need:
    """Memory is estimated from above: a float32 cache without grouped heads, and no flash attention."""
    model, settings = request.model, request.job.settings
    cached = settings.cells
    logits = 4 * model.vocabulary * settings.call_size
    graph = 4 * min(settings.ubatch_size, settings.call_size) * (model.heads * cached + model.vocabulary)
    working = model.file_bytes + 8 * model.layers * model.width * cached + graph
    on_cpu = request.job.backend == "cpu"
    return Need(
        engine,
        on_cpu,
        _cores(request, engine),
        request.job.env,
        # Repacking copies the weights; and a GPU may share the host's memory.
        host_bytes=_PROCESS_BYTES + logits + working + (model.file_bytes if on_cpu else _DRIVER_BYTES),
        device_bytes=0 if on_cpu else max(_DRIVER_BYTES + working, request.job.gpu_bytes),
        model=(request.job.model, settings.gpu_layers, settings.repack),
        avoid_process=request.avoid_process,
    )


class Executor:
    def __init__(
        self,
        pool: EnginePool,
        engines: Callable[[Role], Engine],
        note: Callable[[str], None],
        cached_roles: Collection[Role],
    ) -> None:
        self._since = -math.inf
        self.pool, self.engines, self._note, self._cached_roles = pool, engines, note, cached_roles
        self._outcomes = Once[RunRequest | AuditRequest]()
        self._ahead = ThreadPoolExecutor(pool.capacity.jobs)
        self._sanitizing = threading.Semaphore(min(pool.capacity.jobs, MOST_ON_A_GPU["audit"]))
        # A GPU takes longer to switch between processes than to decode a token of a small model.
        self._turns = tempfile.NamedTemporaryFile(dir=cache_dir("scratch"))  # noqa: SIM115 (`stop` closes it)

    def apart(self, fresh: bool = False) -> "Executor":
        """One on the same pool that remembers no run. If `fresh`, it takes no process that has begun."""
        other = copy.copy(self)
        other._outcomes, other._since = Once(), time.monotonic() if fresh else -math.inf
        return other

    def process(self, engine: Engine, job: Job) -> Worker:
        """A new one, for work that takes several calls in one context. The caller closes it."""
        return self.pool.hold(Need(engine, job.backend == "cpu", job.settings.threads or 1, job.env))

    def _once(self, request: RunRequest | AuditRequest, work: Callable[[], T]) -> T | RunFailure:
        def outcome() -> T | RunFailure:
            try:
                return work()
            except (PplregError, OSError) as error:
                return failure_of(error)

        return self._outcomes(request, outcome)

    def run(self, request: RunRequest) -> Run | RunFailure:
        return self._once(request, lambda: self._recall_or_run(request))

    def audit(self, request: AuditRequest) -> Audit | RunFailure:
        return self._once(request, lambda: self._recall_or_audit(request))

    def sanitize(self, request: RunRequest, tool: Tool) -> list[Hazard] | RunFailure:
        program, need = (
            sanitizer.find(self.engines(Role.TESTED)),
            need_of(request, self.engines(request.role)),
        )
        assert program is not None
        try:
            with self._sanitizing:
                return sanitizer.run(program, tool, partial(self.pool.hold, need), request)
        except (PplregError, OSError) as error:
            return failure_of(error)

    def start(self, request: RunRequest) -> None:
        """Begin a run that will be asked for."""
        with suppress(RuntimeError):  # it has been stopped
            self._ahead.submit(self.run, request)

    def stop(self) -> None:
        self.pool.stop()
        self._ahead.shutdown(cancel_futures=True)
        self._turns.close()

    def release(self, weights: str) -> None:
        """Free the runs of a model that no further case uses."""
        self._outcomes.forget(lambda request: request.model.weights == weights)

    def distrust(self, request: RunRequest) -> None:
        """Take a run that could not be repeated out of the cache."""
        if key := self._cache_key(request):
            cache.discard(key)

    def _cache_key(self, request: RunRequest) -> str | None:
        if request.role not in self._cached_roles or request.repeat > 1:  # those hunt for rare faults
            return None
        engine, job = self.engines(request.role), request.job
        return key_of(
            (engine.contents.fingerprint, engine.platform_of(job.backend), engine.contents.environment()),
            (request.model.weights, request.tokens.digest, job.backend, job.devices, job.env, job.dirty),
            (Identity.settings_of(job.settings, job.adapter), job.settings.threads),
            (request.batches, request.nudge, request.census, request.repeat, request.brief),
        )

    def _recall_or_run(self, request: RunRequest) -> Run:
        key = self._cache_key(request)
        if key and (kept := cache.load(key)):
            self._note("the reference engine's figures come from the cache where they can")
            return kept
        lane = _lane(request, engine := self.engines(request.role))
        turn = Path(self._turns.name) if lane == "turns" else None
        run = self._on_pool(
            request, lane, lambda worker: worker.run(request, None if engine.is_compiling else turn)
        )
        if key and not run.trace.first_nonfinite():
            self._keep(partial(cache.save, key, run))
        return run

    def _recall_or_audit(self, request: AuditRequest) -> Audit:
        key = self._cache_key(request.run)
        key = key and key_of(key, request.sample, _auditing_code())
        if key and (kept := cache.load_audit(key)):
            return kept
        audit = self._on_pool(request.run, "audit", lambda worker: worker.audit(request))
        if key:
            self._keep(partial(cache.save_audit, key, audit))
        return audit

    def _keep(self, save: Callable[[], None]) -> None:
        try:
            save()
        except PplregError as error:
            self._note(f"the reference engine's runs were not kept: {error.__cause__}")

    def _on_pool(self, request: RunRequest, lane: Lane, work: Callable[[Worker], T]) -> T:
        need = replace(need_of(request, self.engines(request.role)), lane=lane, started_after=self._since)
        try:
            with self.pool.lease(need) as worker:
                return work(worker)
        except PplregError as error:
            # A stopped pool kills its processes, as a lack of memory does.
            if self.pool.stopped or not short_of_memory(error):
                raise
        # The estimate may be too low, and a verdict must not depend on what else was loaded.
        self._note("a run was short of memory, so it was tried again with nothing else loaded")
        with self.pool.lease(replace(need, alone=True)) as worker:
            return work(worker)
