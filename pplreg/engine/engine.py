"""A build of llama.cpp on this machine: its devices, its platform, and the processes that load it."""

import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from pplreg.core.backends import GPU_BACKENDS, backend_named
from pplreg.core.errors import PplregError
from pplreg.core.records import EngineInfo
from pplreg.core.settings import Settings
from pplreg.core.trace import Array
from pplreg.engine import native
from pplreg.engine.build.contents import Contents
from pplreg.engine.build.discovery import Build, library_name
from pplreg.engine.devices import choose_gpus
from pplreg.engine.machine import platform_name
from pplreg.engine.protocol import Device, Inventory
from pplreg.engine.worker import Variables, Worker
from pplreg.store.files import cache_dir

_COMPILING_SECONDS = 8  # longer than most shaders take


class Engine:
    def __init__(
        self,
        build: Build,
        backend: str,
        timeout: float,
        devices: tuple[str, ...] = (),
        tracers: tuple[Path, ...] | None = None,
        timed: bool = False,
    ) -> None:
        self.build, self.timeout, self._asked, self.named_devices = build, timeout, backend, devices
        self.contents = Contents(build)
        self._launch = replace(native.prepare(build), tracers=tracers, timed=timed)
        self._lock, self._reading = threading.RLock(), threading.Lock()
        self._started: list[Worker] = []
        self._spare: list[Worker] = []  # started early, and not yet handed out
        self._reader: Worker | None = None

    @cached_property
    def may_use_gpu(self) -> bool:
        """As far as can be told before the engine is loaded."""
        names = [path.name for path in self.build.all_libraries()]
        plain = all(re.match(r"lib(llama|ggml\.|ggml-(base|cpu|blas))", name) for name in names)
        return self._asked != "cpu" and not plain

    def _start(self, on_cpu: bool, env: Variables = (), wrapper: tuple[str, ...] = ()) -> Worker:
        worker = Worker(replace(self._launch, wrapper=wrapper), on_cpu, env, self.timeout)
        with self._lock:
            self._started = [*(other for other in self._started if other.alive), worker]
        return worker

    def start_early(self, on_cpu: bool, count: int = 1) -> None:
        """Begin loading the engine, so that it overlaps whatever the caller does next."""
        with self._lock:
            self._spare += [self._start(on_cpu) for _ in range(count)]

    def worker(self, on_cpu: bool, env: Variables = (), wrapper: tuple[str, ...] = ()) -> Worker:
        """A process that has run no kernel yet. The caller may close it; `close` does in any case."""
        with self._lock:
            for spare in self._spare:
                if (spare.on_cpu, spare.env) == (on_cpu, env) and spare.alive and not wrapper:
                    self._spare.remove(spare)
                    return spare
        return self._start(on_cpu, env, wrapper)

    def close(self) -> None:
        with self._lock:
            workers, self._started = self._started, []
        for worker in workers:
            worker.kill()
        for worker in workers:
            worker.close()

    def _ask(self, method: str, *arguments: object) -> object:
        """A question that runs no kernel, so the process stays as good as new."""
        worker = self.worker(not self.may_use_gpu)
        answer = worker.call(method, *arguments)
        with self._lock:
            self._spare.insert(0, worker)
        return answer

    @cached_property
    def inventory(self) -> Inventory:
        inventory = self._ask("inventory")
        assert isinstance(inventory, Inventory)
        return inventory

    @property
    def features(self) -> frozenset[str]:
        """The parts of llama.cpp's API that only some versions have."""
        return self._launch.features

    @property
    def has_openmp(self) -> bool:
        return "OPENMP" in self.inventory.cpu_features

    @property
    def is_compiling(self) -> bool:
        """Vulkan's driver has just compiled a shader. Meanwhile runs wait for cores, and not the GPU."""
        if not self._launch.pipeline_keeper:
            return False
        return time.time() - cache_dir("pipelines").stat().st_mtime < _COMPILING_SECONDS

    @cached_property
    def free_device_memory(self) -> int:
        """Before any model is loaded."""
        free = self._ask("free_device_memory", self.gpus)
        assert isinstance(free, int)
        return free

    @cached_property
    def info(self) -> EngineInfo:
        build = self.build
        return EngineInfo(
            name=build.name,
            version=build.version,
            commit=build.commit,
            dirty=build.dirty,
            branch=build.branch,
            ggml=self.inventory.ggml,
            libraries=self.contents.fingerprint,
            cpu_features=list(self.inventory.cpu_features),
        )

    @cached_property
    def gpus(self) -> list[Device]:
        found = [device.backend for device in self.inventory.devices if device.is_gpu]
        if self._asked not in ("auto", "cpu", *found):
            raise PplregError(
                f"--backend {self._asked} was asked for, but the engine {self.build.name} has only "
                f"{', '.join(dict.fromkeys(['cpu', *found]))}. Build it with "
                f"{GPU_BACKENDS[self._asked].cmake_option} "
                f"(`nox -s perplexity -- --backend {self._asked}` does), and check the driver."
            )
        return choose_gpus(self.inventory.devices, self._asked, self.named_devices)

    @property
    def backend(self) -> str:
        return self.gpus[0].backend if self.gpus else "cpu"

    @property
    def emulation(self) -> Variables:
        """What makes a lone GPU pass for two, where the engine has a way."""
        name = backend_named(self.backend).emulated_by
        alone = len(self.gpus) == 1 and not self.named_devices
        return ((name, "2"),) if name and alone and self.contents.holds(name) else ()

    @property
    def idle_gpu_backends(self) -> list[str]:
        """GPU backends that were built in but found no device, so that `auto` fell back to the CPU."""
        if self._asked != "auto" or self.gpus:
            return []
        built = {library_name(path) for path in self.build.all_libraries()}
        return [name for name, backend in GPU_BACKENDS.items() if f"ggml-{backend.library}" in built]

    @property
    def platform(self) -> str:
        return self.platform_of(self.backend)

    def platform_of(self, backend: str) -> str:
        return platform_name(self.inventory, None if backend == "cpu" else self.gpus[0])

    def _takes_reader(self) -> bool:
        """Whether the process that last read a text was still spare."""
        with self._lock:
            if is_spare := self._reader in self._spare:
                self._spare = [each for each in self._spare if each is not self._reader]
            return is_spare

    @contextmanager
    def _text_worker(self) -> Iterator[Worker]:
        """It runs no kernel, so afterwards it is spare again, but the last to be handed out."""
        with self._reading:
            if not (self._reader and self._takes_reader() and self._reader.alive):
                self._reader = self.worker(on_cpu=True)
            try:
                yield self._reader
            finally:
                with self._lock:
                    self._spare.append(self._reader)

    def tokenize(self, model: Path, text: str, needed: int | None, settings: Settings) -> Array:
        with self._text_worker() as worker:
            return worker.tokenize(model, text, needed, settings)

    def spell(self, model: Path, runs: list[list[int]]) -> list[str]:
        with self._text_worker() as worker:
            return worker.spell(model, runs)

    def release_tokenizer(self) -> None:
        with self._reading:
            if self._reader and self._takes_reader():
                self._reader.close()
