"""A case with its model and tokens at hand, on one engine: the source of all its run requests."""

from dataclasses import dataclass, replace

from pplreg.core.case import Case
from pplreg.core.models import Model
from pplreg.core.records import Identity, Provenance
from pplreg.core.result import CorpusSource
from pplreg.core.runs import Job, Role, RunInfo, RunRequest, Tokens
from pplreg.core.settings import Settings
from pplreg.engine.engine import Engine
from pplreg.engine.machine import default_threads

_SPLIT_BY_THREAD_FROM = (
    512  # cached tokens: from here on, the CPU's bits for a small batch follow its threads
)
_THREADS_BESIDE_A_GPU = 4


def whole_machine_job(engine: Engine, model: Model, case: Case) -> Job:
    """For a command that runs one thing at a time."""
    settings = replace(case.settings, threads=case.settings.threads or default_threads())
    return Job(model.path, settings, engine.backend, tuple(sorted(case.env.items())))


@dataclass(frozen=True)
class PreparedCase:
    case: Case
    model: Model
    corpus: str
    corpus_source: CorpusSource
    tokens: Tokens
    engine: Engine
    role: Role = Role.TESTED

    @property
    def batches(self) -> list[range]:
        return self.case.settings.batches(len(self.tokens))

    @property
    def identity(self) -> Identity:
        return Identity(
            weights=self.model.facts.weights,
            quantized_from=self.model.quantized_from,
            tokens=self.tokens.digest,
            settings=Identity.settings_of(replace(self.case.settings, chunks=len(self.tokens))),
            env=self.case.env,
        )

    @property
    def job(self) -> Job:
        return whole_machine_job(self.engine, self.model, self.case)

    def provenance(self, info: RunInfo) -> Provenance:
        return Provenance(
            platform=self.engine.platform,
            engine=self.engine.info,
            run=info,
            tensor_types=self.model.facts.tensor_types,
        )

    def _threads(self, settings: Settings, backend: str) -> int:
        """It never follows --jobs, because the bits may follow it."""
        if settings.threads or self.engine.backend == "cpu" or not self.model.facts.small:
            return settings.threads or default_threads()
        if backend != "cpu" and settings.gpu_layers < 0 and settings.kv_offload:
            return 1
        bits_follow = settings.stepwise and settings.ctx_size >= _SPLIT_BY_THREAD_FROM
        return default_threads() if bits_follow else min(default_threads(), _THREADS_BESIDE_A_GPU)

    def request(self, settings: Settings | None = None, backend: str | None = None) -> RunRequest:
        """The case's own run, or the same text under other settings or on another backend."""
        settings, backend = settings or self.case.settings, backend or self.engine.backend
        settings = replace(settings, chunks=None, threads=self._threads(settings, backend))
        if backend == "cpu":  # these then mean nothing, and would only keep equal runs apart
            plain = ("gpu_layers", "kv_offload", "op_offload", "split_mode")
            settings = replace(settings, **{name: getattr(Settings, name) for name in plain})
        return RunRequest(
            self.role,
            replace(self.job, settings=settings, backend=backend),
            self.tokens,
            tuple(settings.batches(len(self.tokens))),
            self.model.facts,
            census=backend == "cpu",  # there it disturbs nothing
        )
