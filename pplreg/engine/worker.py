"""One engine process, and what can be asked of it."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from pplreg.core.audit import Audit
from pplreg.core.backends import HIDE_GPUS
from pplreg.core.capture import Capture
from pplreg.core.errors import PplregError
from pplreg.core.models import Quantizing
from pplreg.core.runs import AuditRequest, Job, Run, RunInfo, RunRequest, Usage
from pplreg.core.settings import Settings
from pplreg.core.trace import Array, Trace, TraceBuilder
from pplreg.engine.protocol import Launch
from pplreg.engine.supervisor import Child, EngineDied

Variables = tuple[tuple[str, str], ...]
# By default OpenMP's threads spin for milliseconds at each op. On a busy machine, they do so in the time
# of the very thread that they wait for. GCC's runtime reads the first variable, and LLVM's the second.
_BRIEF_SPIN = {"GOMP_SPINCOUNT": "1000", "KMP_BLOCKTIME": "20us"}


def _waiting(env: Variables) -> dict[str, str]:
    chosen = {"OMP_WAIT_POLICY", *_BRIEF_SPIN} & {*os.environ, *dict(env)}
    return {} if chosen else _BRIEF_SPIN


@contextmanager
def _not_the_kernels(doing: str, advice: str) -> Iterator[None]:
    """No kernel runs here, so a death is no verdict on them."""
    try:
        yield
    except EngineDied as death:
        log = f": {' | '.join(death.log[-2:])}" if death.log else ""
        raise PplregError(f"the engine {death.cause} while {doing}{log}. {advice}") from death


class Worker(Child):
    def __init__(self, launch: Launch, on_cpu: bool, env: Variables, timeout: float) -> None:
        cupti = next((path for path in launch.tracers or () if path.name.startswith("cuda")), None)
        injected = {"CUDA_INJECTION64_PATH": str(cupti)} if cupti else {}
        waiting = {} if launch.timed else _waiting(env)
        super().__init__(launch, {**waiting, **dict(env), **(HIDE_GPUS if on_cpu else injected)}, timeout)
        self.on_cpu, self.env, self.started = on_cpu, env, time.monotonic()

    def tokenize(self, model: Path, text: str, needed: int | None, settings: Settings) -> Array:
        with _not_the_kernels("tokenizing", "Check the model's vocabulary and the text, or raise --timeout."):
            tokens: Array = self.call("tokenize", model, text, needed, settings)
        return tokens

    def spell(self, model: Path, runs: list[list[int]]) -> list[str]:
        with _not_the_kernels("spelling tokens", "Check the model's vocabulary."):
            texts: list[str] = self.call("spell", model, runs)
        return texts

    def quantize(self, task: Quantizing, threads: int) -> None:
        with _not_the_kernels(f"quantizing to {task.file_type}", "Choose another type."):
            self.call("quantize", task, threads)

    def open(self, job: Job, **options: Any) -> RunInfo:
        """Make a fresh context."""
        return self._without_our_variables(self.call("open", job, **options), job)

    def _without_our_variables(self, info: RunInfo, job: Job) -> RunInfo:
        ours = {"GGML_NO_BACKTRACE"} - set(os.environ) - set(dict(job.env))
        ours |= set(HIDE_GPUS) if self.on_cpu else set()
        return replace(info, env={name: value for name, value in info.env.items() if name not in ours})

    def collect(
        self,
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
            answer = self.call(method, *arguments, on_batch=receive)
        except EngineDied as death:
            death.chunks = None if self.opening else batches[min(gathered.parts, len(batches) - 1)]
            raise
        return gathered.trace(), answer

    def score(
        self,
        tokens: Array,
        batches: Sequence[range],
        likely: bool = False,
        on_batch: Callable[[Trace], None] | None = None,
    ) -> tuple[Trace, Usage]:
        """Score [chunk, position] tokens in the context that is open."""
        return self.collect(batches, "score", tokens, batches, likely, on_batch=on_batch)

    def time(self, tokens: Array, size: int, calls: int, depth: int, op: str | None) -> float:
        seconds: float = self.call("time", tokens, size, calls, depth, op)
        return seconds

    def _examine(self, method: str, request: AuditRequest) -> Any:
        self.open(request.run.job, watched=True)
        tokens = request.run.tokens.ids[list(request.run.batches[0])]
        try:
            return self.call(method, tokens, request.sample, request.weights)
        except EngineDied as death:
            death.chunks = request.run.batches[0]
            raise

    def audit(self, request: AuditRequest) -> Audit:
        found: Audit = self._examine("audit", request)
        return found

    def capture(self, request: AuditRequest) -> Capture | None:
        found: Capture | None = self._examine("capture", request)
        return found

    def run(self, request: RunRequest, turns: Path | None = None) -> Run:
        self.opening = True
        try:
            trace, ran = self.collect(request.batches, "run", request, turns)
        finally:
            self.opening = False
        info = self._without_our_variables(ran.info, request.job)
        return Run(trace, info, ran.usage, self.pid, ran.repacked, ran.reach)
