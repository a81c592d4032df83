"""What one command runs on: its options, its engines and their processes, its inputs, and its notes."""

import threading
from collections.abc import Collection
from contextlib import ExitStack
from typing import Any, Self

from pplreg.core.case import Case
from pplreg.core.errors import PplregError
from pplreg.core.models import Quantizing
from pplreg.core.progress import Progress
from pplreg.core.runs import Role
from pplreg.engine.executor import Executor
from pplreg.engine.machine import available_memory, fast_cores, memory_for_this_process
from pplreg.engine.pool import Capacity, EnginePool
from pplreg.inputs.models import ModelStore
from pplreg.runner.engines import Engines
from pplreg.runner.options import Options
from pplreg.runner.preparation import Preparer
from pplreg.runner.quantizer import Quantizer
from pplreg.store import cache

_MEMORY_SHARE = 0.8  # of what is free


class Runner:
    def __init__(self, options: Options, progress: Progress | None = None) -> None:
        self.options, self.progress = options, progress or Progress()
        self.notes: list[str] = []
        self.engines = Engines(options, self.progress.note, self.note)
        self.models = ModelStore(self.quantize, self.progress, memory_for_this_process)
        self.prepare = Preparer(options, self.engines, self.models, self.progress, self.note)
        self._executor: Executor | None = None
        self._lock, self._closing = threading.RLock(), ExitStack()

    def __enter__(self) -> Self:
        self._closing.enter_context(cache.in_use())
        for close in (self.models.close, self.engines.close, self.stop):
            self._closing.callback(close)
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, trace: Any) -> None:
        self._closing.__exit__(kind, error, trace)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
            self.progress.note(text)

    def begin(self, jobs: int = 1, cached: Collection[Role] = (), shares_cores: bool = False) -> Executor:
        """End the runs so far, and let so many go side by side. Those of `cached` engines are kept."""
        on_gpu = jobs > 1 and self.engines.tested.gpus
        host, device = available_memory(), self.engines.tested.free_device_memory if on_gpu else 0
        memory = (int(_MEMORY_SHARE * host), int(_MEMORY_SHARE * device))
        with self._lock:
            self.stop()
            pool = EnginePool(Capacity(jobs, fast_cores(), *memory, shares_cores))
            self._executor = Executor(pool, self.engines, self.note, cached)
            self._quantizer = Quantizer(pool, lambda: self.engines.bundled)
            return self._executor

    def stop(self) -> None:
        """End every run. Threads that still ask for one are refused, until the next `begin`."""
        if self._executor:
            self._executor.stop()

    @property
    def executor(self) -> Executor:
        with self._lock:
            return self._executor or self.begin()

    def quantize(self, task: Quantizing) -> None:
        with self._lock:
            _ = self.executor
        self._quantizer(task)

    def described(self) -> dict[str, Any]:
        """The fields of a result that say what it ran on."""
        tested, against = self.engines.tested, self.engines.against
        chosen = {"headers", "build", "against", "merge_base", "backend", "device", "corpus"}
        options = self.options.model_dump(mode="json", include=chosen, exclude_defaults=True)
        fields = {"platform": tested.platform, "engine": tested.info, "against": against and against.info}
        return fields | {"engine_options": {"engine": self.engines.tested_name, **options}}

    def confirm_backend(self) -> None:
        if idle := self.engines.tested.idle_gpu_backends:
            cause = f"the engine is built with {idle[0]}, but sees no such device"
            if self.options.strict:
                raise PplregError(
                    f"{cause}. --strict forbids using the CPU instead: fix it, or pass --backend cpu."
                )
            self.note(f"{cause}, so this run uses the CPU")

    def need_of(self, case: Case) -> str | None:
        """What the case asks for and this machine lacks."""
        engine = self.engines.tested
        has = {None, engine.backend, *["gpu"] * bool(engine.gpus)}
        has |= {"multi-gpu"} if len(engine.gpus) > 1 or engine.emulation else set()
        if case.requires not in has:
            return case.requires
        is_short = case.gpu_memory and engine.gpus and case.gpu_memory * 2**30 > engine.free_device_memory
        return f"{case.gpu_memory:g} GiB of free GPU memory" if is_short else None

    def can_run(self, case: Case) -> bool:
        return self.need_of(case) is None
