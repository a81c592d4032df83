"""What the supervisor can ask of the child. It holds at most one model, and one case's contexts."""

import fcntl
import os
import re
import resource
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from pplreg.core.audit import Audit, Sample
from pplreg.core.capture import Capture
from pplreg.core.errors import PplregError
from pplreg.core.models import Quantizing, StoredTensor
from pplreg.core.runs import Job, Nudge, Reach, RunInfo, RunRequest, Usage
from pplreg.core.settings import Settings
from pplreg.core.steps import Step
from pplreg.core.trace import Array
from pplreg.engine.child import log, quantizing, timing, tokenizing
from pplreg.engine.child.context import Context
from pplreg.engine.child.divergence import LogitExchange
from pplreg.engine.child.library import Library
from pplreg.engine.child.model import Model
from pplreg.engine.child.nodes import Hook, Nudger
from pplreg.engine.child.scoring import Scorer
from pplreg.engine.child.watching import Watcher
from pplreg.engine.devices import choose_gpus
from pplreg.engine.protocol import SHARED, Device, Inventory, Launch, Message, Ran, Sighting, Watch

_OVERLAP_LOGIT_BYTES = 1 << 30  # each further context holds another buffer of logits
_FEEDING_THREADS = 2


def _peak_memory() -> int:
    if sys.platform == "linux":  # there, ru_maxrss starts from the parent's
        found = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
        if found:
            return int(found[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _engine_variables() -> dict[str, str]:
    return {
        name: "(hidden)" if re.search(r"KEY|TOKEN$|SECRET|PASSWORD", name) else value
        for name, value in sorted(os.environ.items())
        if name.startswith(("GGML_", "LLAMA_"))
    }


class Session:
    def __init__(self, launch: Launch, send: Callable[[Message, object], None]) -> None:
        self.library = Library(launch)
        self.beats, self.waiting = 0, False
        self._send = send
        self._signs_of_start = self.library.signs()  # such as filling a table, on which any run may depend
        self._model: Model | None = None
        self._loaded: object = None
        self._contexts: list[Context] = []
        self._another: Callable[[], Context] | None = None
        self._host_threads, self._signs_from = 1, 0
        self._vocabulary: tuple[object, Model] | None = None
        self._free_before: int | None = None

    def beat(self) -> None:
        self.beats += 1

    def inventory(self) -> Inventory:
        return self.library.inventory

    def free_device_memory(self, devices: Sequence[Device]) -> int:
        return self.library.free_memory(devices)

    def quantize(self, task: Quantizing, threads: int) -> None:
        quantizing.quantize(self.library, task, threads)

    def _vocabulary_of(self, path: Path, settings: Settings) -> Model:
        if not self._vocabulary or self._vocabulary[0] != (path, settings):
            loaded = Model(self.library, path, settings, [], vocab_only=True)
            if self._vocabulary:
                self._vocabulary[1].close()
            self._vocabulary = ((path, settings), loaded)
        return self._vocabulary[1]

    def tokenize(self, path: Path, text: str, needed: int | None, settings: Settings) -> Array:
        return tokenizing.tokenize(self._vocabulary_of(path, settings).tokenize, text, needed)

    def spell(self, path: Path, runs: Sequence[Sequence[int]]) -> list[str]:
        return [self._vocabulary_of(path, Settings()).spell(run) for run in runs]

    def _load(self, job: Job, measure_memory: bool) -> Model:
        settings = job.settings
        wanted = (
            job.model,
            job.backend,
            job.devices,
            settings.gpu_layers,
            settings.split_mode,
            settings.repack,
            settings.overrides,
            (settings.tensor_split, settings.override_kv, settings.mmap),
        )
        if self._model and self._loaded == wanted:
            return self._model
        if self._model:
            self._model.close()
            self._model = None
        gpus = choose_gpus(self.library.inventory.devices, job.backend, job.devices)
        if job.backend != "cpu" and not gpus:
            raise PplregError(f"this process sees no {job.backend} device. Check the case's variables.")
        gpus = gpus[:1] if settings.split_mode == "none" else gpus
        if gpus and measure_memory:
            self._free_before = self.library.free_memory(gpus)
        self.library.limit_loading_threads(settings.threads or 1)
        self._model, self._loaded = Model(self.library, job.model, settings, gpus), wanted
        return self._model

    def open(
        self,
        job: Job,
        nudge: Nudge | None = None,
        census: bool = False,
        watched: bool = False,
        overlap: bool = False,
        compared: bool = False,
        timed: bool = False,
        marker: Path | None = None,
    ) -> RunInfo:
        """Make a fresh context for the job, and confirm that its settings took effect.

        `marker` is as in a `Watch`, for the warm-up.
        """
        while self._contexts:
            self._contexts.pop().close()
        model, settings = self._load(job, measure_memory=compared), job.settings
        self.library.require_tensor_of(job.tensor_bytes, model.gpus)
        offloaded, layers = log.confirm_load(model.log, settings, job.backend)
        adapter = model.adapter(job.adapter.path) if job.adapter else None
        hook: Hook | None = None
        if nudge:
            hook = Nudger(self.library, nudge)
        elif watched:
            hook = Watcher(self.library, self.beat).start(Watch(marker=marker))
        self._host_threads = settings.threads or 1
        outputs = min(settings.call_size, settings.sequences * (settings.ctx_size - settings.first_scored))
        fits = outputs * model.vocabulary.size * 4 <= _OVERLAP_LOGIT_BYTES
        only_feeds = bool(model.gpus) and offloaded == layers and settings.kv_offload
        self._another = None
        if fits and only_feeds and (overlap or (compared and not settings.overrides)):
            # The engine's threads only look up embeddings, and would spin on the reducer's cores.
            settings = replace(settings, threads=min(self._host_threads, _FEEDING_THREADS))
            self._host_threads = max(1, self._host_threads - 2 * _FEEDING_THREADS)
            self._another = partial(Context, model, settings, adapter)
        self.library.set_guard("guarding", job.guarded and not timed)
        self._contexts.append(Context(model, settings, adapter, hook, census, timed, job.dirty))
        # Where ubatches interleave sequences, the engine sorts each batch's logits on a single thread.
        sorts = settings.sequences > 1 and settings.ubatch_size < settings.call_size
        for _ in range((1 + sorts) * overlap):
            self.add_context()
        return RunInfo(
            backend=job.backend,
            devices=[gpu.description for gpu in model.gpus],
            layers_offloaded=offloaded,
            layers=layers,
            flash_attn=self._contexts[0].flash_attn,
            threads=settings.threads or 1,
            env=_engine_variables(),
        )

    def add_context(self) -> None:
        """To decode in while the others' logits are reduced, where a GPU does all of the decoding."""
        if self._another:
            with suppress(PplregError):  # without the memory for it, scoring is only slower
                self._contexts.append(self._another())

    def score(
        self,
        tokens: Array,
        batches: Sequence[range],
        likely: bool = False,
        exchange: LogitExchange | None = None,
        brief: bool = False,
    ) -> Usage:
        """Send a trace of each batch as it is finished."""
        scorer = Scorer(self._contexts, self._host_threads, likely, exchange, brief)
        scorer.run(tokens, batches, lambda trace: self._send("batch", trace), self.beat)
        device_bytes = None
        if self._free_before is not None:
            device_bytes = max(0, self._free_before - self.library.free_memory(self._contexts[0].model.gpus))
            self._free_before = None  # later on, other processes may have taken some
        decoded = sum(map(len, batches)) * tokens.shape[1]
        return Usage(scorer.decode_seconds, decoded, _peak_memory(), device_bytes)

    def time(self, tokens: Array, size: int, calls: int, depth: int, op: str | None) -> float:
        return timing.seconds_to_decode(self._contexts[0], tokens, size, calls, depth, op, self.beat)

    def run(self, request: RunRequest, turns: Path | None) -> Ran:
        """The trace is sent as by `score`. `turns` is locked while it decodes, but not while it loads."""
        info = self.open(request.job, nudge=request.nudge, census=request.census)
        self._send("opened", None)
        with self._turn(turns) if turns else nullcontext():
            usage = self.score(request.tokens.ids, request.batches, likely=True, brief=request.brief)
        ops, model = self.library.census(), self._contexts[0].model
        if shared := ops.pop(SHARED, None):
            backend = model.gpus[0].backend
            ops[backend] = sorted({*ops.get(backend, ()), *shared})
        info = replace(info, ops=ops) if request.census else info
        reach = Reach(self.signs(), self.library.shapes()) if self.library.is_traced else Reach()
        return Ran(info, usage, log.repacked(model.log), reach)

    @contextmanager
    def _turn(self, turns: Path) -> Iterator[None]:
        with turns.open("a") as file:
            self.waiting = True  # for another process, so this one is not hung
            fcntl.flock(file, fcntl.LOCK_EX)
            self.waiting = False
            yield

    def signs(self) -> frozenset[str]:
        """Metal compiles a pipeline once in a process, so only the first run to use it tells."""
        start, self._signs_from = self._signs_from, log.mark()
        return frozenset({*self._signs_of_start, *self.library.signs(), *log.pipelines(log.since(start))})

    def exchange_logits(self, tokens: Array, path: Path, saving: bool) -> tuple[Usage, Array]:
        """Score the tokens, and either save their logits or measure the divergence from saved ones."""
        settings, vocabulary = self._contexts[0].settings, self._contexts[0].model.vocabulary.size
        outputs = settings.ctx_size - settings.first_scored
        exchange = LogitExchange(path, saving, len(tokens), outputs, vocabulary)
        before = _peak_memory()
        usage = self.score(tokens, settings.batches(len(tokens)), exchange=exchange)
        own = max(before, usage.host_bytes - exchange.saved.nbytes)  # the mapped file is none of the model's
        return replace(usage, host_bytes=own), exchange.divergence[:, :-1]

    def watch(self, tokens: Array, watch: Watch) -> tuple[Usage, Sighting]:
        """Score one batch while the callback looks at the nodes that `watch` names."""
        hook = self._contexts[0].hook
        assert isinstance(hook, Watcher)
        with closing(hook.start(watch)):
            return self.score(tokens, [range(len(tokens))]), hook.sighting

    def audit(self, tokens: Array, sample: Sample, weights: Mapping[str, StoredTensor]) -> Audit:
        """Of one batch, in a context that was opened to be watched."""
        from pplreg.engine.child.auditing import Auditor  # few of the engine's processes need it

        (context,) = self._contexts
        return Auditor(context, weights, self.beat, tokens).audit(sample)

    def capture(self, tokens: Array, sample: Sample, weights: Mapping[str, StoredTensor]) -> Capture | None:
        from pplreg.engine.child.auditing import Auditor
        from pplreg.engine.child.capturing import capture

        return capture(Auditor(self._contexts[0], weights, self.beat, tokens), sample)

    def script(self, chunks: int) -> Sequence[Step]:
        return self._contexts[0].script(chunks)
