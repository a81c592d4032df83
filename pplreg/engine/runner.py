"""An engine as the workflows see it: something that scores jobs, in children that it keeps and replaces."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from pplreg.core.errors import PplregError
from pplreg.core.settings import Settings
from pplreg.core.trace import Array, Trace, TraceBuilder
from pplreg.engine import native
from pplreg.engine.build.contents import Contents
from pplreg.engine.build.discovery import Build
from pplreg.engine.machine import default_threads, platform_name
from pplreg.engine.protocol import Device, Inventory, Job, Nudge, RunInfo, Usage
from pplreg.engine.supervisor import Child, EngineDied

_HIDE_GPUS = {
    "CUDA_VISIBLE_DEVICES": "-1",
    "HIP_VISIBLE_DEVICES": "-1",
    "GGML_VK_VISIBLE_DEVICES": "",
    "GGML_DISABLE_VULKAN": "1",
}
_BUILD_FLAGS = {"cuda": "GGML_CUDA", "metal": "GGML_METAL", "vulkan": "GGML_VULKAN", "rocm": "GGML_HIP"}


@dataclass(frozen=True)
class Run:
    trace: Trace
    info: RunInfo
    usage: Usage

    @property
    def tokens_per_second(self) -> float:
        return self.usage.tokens / max(self.usage.decode_seconds, 1e-9)


def collect(
    child: Child,
    batches: Sequence[range],
    method: str,
    *arguments: Any,
    on_batch: Callable[[Trace], None] | None = None,
) -> tuple[Trace, Any]:
    """Call a method that scores `batches`; a death is told which chunks it happened in."""
    gathered = TraceBuilder(sum(map(len, batches)))

    def receive(part: Trace) -> None:
        gathered.add(part)
        if on_batch:
            on_batch(part)

    try:
        answer = child.call(method, *arguments, on_batch=receive)
    except EngineDied as death:
        death.chunks = batches[min(gathered.parts, len(batches) - 1)]
        raise
    return gathered.trace(), answer


class Engine:
    def __init__(self, build: Build, backend: str, timeout: float) -> None:
        self.build, self.timeout, self._asked = build, timeout, backend
        self.contents = Contents(build)
        self._launch = native.prepare(build)
        self._children: dict[str, tuple[object, Child]] = {}

    def child(self, role: str, on_cpu: bool, env: tuple[tuple[str, str], ...] = ()) -> Child:
        """The living child of a role, replaced when it has died or another environment is needed."""
        if role in self._children:
            its_env, child = self._children[role]
            if child.alive and its_env == env:
                return child
            child.close()
        child = Child(self._launch, {**dict(env), **(_HIDE_GPUS if on_cpu else {})}, self.timeout)
        self._children[role] = (env, child)
        return child

    def child_for(self, job: Job) -> Child:
        on_cpu = job.backend == "cpu"
        return self.child("cpu" if on_cpu else "gpu", on_cpu, job.env)

    def start(self) -> None:
        """Begin loading the engine, so that it overlaps whatever the caller does next."""
        self._first_child()
        self.child("text", True)

    def _first_child(self) -> Child:
        names = [path.name for path in self.build.all_libraries()]
        has_gpu_code = any(not re.match(r"lib(llama|ggml\.|ggml-(base|cpu|blas))", name) for name in names)
        on_cpu = self._asked == "cpu" or not has_gpu_code
        return self.child("cpu" if on_cpu else "gpu", on_cpu)

    def restart(self, roles: Sequence[str] = ("cpu", "gpu")) -> None:
        """Make the next job run in a fresh process."""
        for role in roles:
            if role in self._children:
                self._children.pop(role)[1].close()

    def close(self) -> None:
        for _, child in self._children.values():
            child.kill()
        while self._children:
            self._children.popitem()[1][1].close()

    @cached_property
    def inventory(self) -> Inventory:
        inventory: Inventory = self._first_child().call("inventory")
        return inventory

    @cached_property
    def backend(self) -> str:
        found = [device.backend for device in self.inventory.devices if device.is_gpu]
        if self._asked == "auto":
            return found[0] if found else "cpu"
        if self._asked not in ("cpu", *found):
            flag = _BUILD_FLAGS.get(self._asked, f"GGML_{self._asked.upper()}")
            raise PplregError(
                f"--backend {self._asked} was asked for, but the engine {self.build.name} has only "
                f"{', '.join(dict.fromkeys(['cpu', *found]))}. Build it with -D{flag}=ON "
                f"(`nox -s perplexity -- --backend {self._asked}` does), and check the driver."
            )
        return self._asked

    @property
    def idle_gpu_backends(self) -> list[str]:
        """GPU backends that were built in but found no device, so that `auto` fell back to the CPU."""
        if self._asked != "auto" or self.backend != "cpu":
            return []
        names = [path.stem.removeprefix("libggml-") for path in self.build.all_libraries()]
        return [
            name for name in names if name in ("cuda", "metal", "vulkan", "hip", "sycl", "musa", "opencl")
        ]

    @property
    def gpus(self) -> list[Device]:
        return [d for d in self.inventory.devices if d.is_gpu and d.backend == self.backend]

    @property
    def platform(self) -> str:
        return self.platform_of(self.backend)

    def platform_of(self, backend: str) -> str:
        return platform_name(self.inventory, backend)

    def job(self, model: Path, settings: Settings, env: dict[str, str]) -> Job:
        settings = replace(settings, threads=settings.threads or default_threads())
        return Job(model, settings, self.backend, tuple(sorted(env.items())))

    def tokenize(self, model: Path, text: str, needed: int | None) -> Array:
        tokens: Array = self.child("text", True).call("tokenize", model, text, needed)
        return tokens

    def spell(self, model: Path, runs: list[list[int]]) -> list[str]:
        texts: list[str] = self.child("text", True).call("spell", model, runs)
        return texts

    def quantize(self, source: Path, target: Path, file_type: str, pure: bool) -> None:
        try:
            self.child("text", True).call("quantize", source, target, file_type, pure, default_threads())
        except EngineDied as death:
            raise PplregError(
                f"the quantizer {death.cause} on {file_type}: {' | '.join(death.log[-2:])}. "
                "Choose another type."
            ) from death

    def open(self, job: Job, **options: Any) -> RunInfo:
        info: RunInfo = self.child_for(job).call("open", job, **options)
        ours = {"GGML_NO_BACKTRACE", *_HIDE_GPUS} - set(os.environ) - set(dict(job.env))
        return replace(info, env={name: value for name, value in info.env.items() if name not in ours})

    def score_again(
        self,
        job: Job,
        tokens: Array,
        batches: Sequence[range],
        probe_ids: Array | None = None,
        on_batch: Callable[[Trace], None] | None = None,
    ) -> tuple[Trace, Usage]:
        """Score in the context that is already open."""
        return collect(self.child_for(job), batches, "score", tokens, batches, probe_ids, on_batch=on_batch)

    def score(
        self,
        job: Job,
        tokens: Array,
        batches: Sequence[range] | None = None,
        probe_ids: Array | None = None,
        nudge: Nudge | None = None,
        census: bool = False,
    ) -> Run:
        """Score [chunk, position] tokens in a fresh context."""
        batches = batches or job.settings.batches(len(tokens))
        # The census makes a GPU synchronize more, which could hide a race, so there it gets its own pass.
        alongside = census and job.backend == "cpu"
        info = self.open(job, nudge=nudge, census=alongside)
        trace, usage = self.score_again(job, tokens, batches, probe_ids)
        if census:
            if not alongside:
                self.open(job, census=True)
                self.score_again(job, tokens, batches[:1])
            info = replace(info, ops=self.child_for(job).call("ops"))
            if job.backend not in info.ops:
                raise PplregError(f"no op of this case ran on {job.backend}. Offload more layers.")
        return Run(trace, info, usage)
