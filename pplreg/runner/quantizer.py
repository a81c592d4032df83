"""Has the bundled engine quantize, on the cores that the pool gives it."""

import threading
from collections.abc import Callable

from pplreg.core.models import Quantizing, needs_tables
from pplreg.engine.engine import Engine
from pplreg.engine.machine import default_threads
from pplreg.engine.pool import EnginePool, Need
from pplreg.engine.worker import Worker

_BYTES_FOR_A_THREAD = 64 << 20  # side by side, smaller models waste less with one thread each


class Quantizer:
    def __init__(self, pool: EnginePool, bundled: Callable[[], Engine]) -> None:
        self._pool, self._bundled = pool, bundled
        self._with_tables: Worker | None = None
        self._tables_in_use = threading.Lock()

    def __call__(self, task: Quantizing) -> None:
        threads = default_threads()
        if self._pool.capacity.jobs > 1:
            threads = min(threads, 1 + task.source.stat().st_size // _BYTES_FOR_A_THREAD)
        need = Need(self._bundled(), True, threads)
        if not needs_tables(task.file_type):
            with self._pool.lease(need) as worker:
                return worker.quantize(task, threads)
        with self._tables_in_use:  # one process does all of these, so that the tables are made once
            if not (self._with_tables and self._with_tables.alive):
                self._with_tables = self._pool.hold(need)
            return self._with_tables.quantize(task, threads)
