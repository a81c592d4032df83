"""What one command works with: its options, its engines and their processes, its inputs, and its notes."""

from contextlib import closing
from typing import Self

from pplreg.commands.engines import Engines
from pplreg.commands.options import Options
from pplreg.commands.preparation import Preparer
from pplreg.core.case import Case
from pplreg.core.errors import PplregError
from pplreg.core.models import Quantizing
from pplreg.core.progress import Progress
from pplreg.engine.machine import available_memory, default_threads, fast_cores
from pplreg.engine.pool import Capacity, EnginePool, Need
from pplreg.inputs.models import ModelStore

_MEMORY_SHARE = 0.8  # of what is free


class Workspace:
    def __init__(self, options: Options, progress: Progress | None = None) -> None:
        self.options, self.progress = options, progress or Progress()
        self.notes: list[str] = []
        self.engines = Engines(options, self.progress.note)
        self.models = ModelStore(self.quantize, self.progress.step)
        self.prepare = Preparer(options, self.engines, self.models, self.progress, self.note)
        self._pool: EnginePool | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.engines.close()

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
            self.progress.note(text)

    def open_pool(self, jobs: int, shares_cores: bool = False) -> EnginePool:
        engine = self.engines.tested
        host, device = available_memory(), engine.free_device_memory() if engine.gpus else 0
        self._pool = EnginePool(
            Capacity(jobs, fast_cores(), int(_MEMORY_SHARE * host), int(_MEMORY_SHARE * device), shares_cores)
        )
        return self._pool

    def quantize(self, task: Quantizing, threads: int | None = None) -> None:
        bundled, threads = self.engines.bundled, threads or default_threads()
        pool = self._pool if self._pool and not self._pool.stopped else None
        process = pool.lease(Need(bundled, True, threads)) if pool else closing(bundled.worker(True))
        with process as worker:
            worker.quantize(task, threads)

    def confirm_backend(self) -> None:
        if idle := self.engines.tested.idle_gpu_backends:
            cause = f"the engine is built with {idle[0]}, but sees no such device"
            if self.options.strict:
                raise PplregError(
                    f"{cause}. --strict forbids using the CPU instead: fix it, or pass --backend cpu."
                )
            self.note(f"{cause}, so this run uses the CPU")

    def can_run(self, case: Case) -> bool:
        engine = self.engines.tested
        if case.requires == "multi-gpu":
            return len(engine.gpus) > 1 or bool(engine.emulation)
        return case.requires in (None, engine.backend) or (case.requires == "gpu" and bool(engine.gpus))
