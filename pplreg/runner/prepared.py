"""A case with its model and tokens at hand, on one engine: the source of all its run requests."""

from dataclasses import dataclass, replace

from pplreg.core.case import Case
from pplreg.core.models import Model
from pplreg.core.records import Identity, Provenance
from pplreg.core.result import CorpusSource
from pplreg.core.runs import Job, Role, RunFailure, RunInfo, RunRequest, Tokens
from pplreg.core.script import script
from pplreg.core.settings import Settings
from pplreg.engine.engine import Engine
from pplreg.engine.machine import default_threads
from pplreg.inputs.known_faults import avoided

# From this many cached tokens on, the CPU's bits for a small batch follow its threads.
_SPLIT_BY_THREAD_FROM = 512
_TOKENS_PER_CALL = 8  # reading the weights once costs about as much as multiplying this many tokens
_WORK_FOR_A_THREAD = 3e10  # parameters times tokens: about two seconds


def whole_machine_job(engine: Engine, model: Model, case: Case) -> Job:
    """For a command that runs one thing at a time."""
    settings = replace(case.settings, threads=case.settings.threads or default_threads())
    emulation = dict(engine.emulation) if case.requires == "multi-gpu" else {}
    env = tuple(sorted((emulation | case.env).items()))
    memory, tensor = (int((gib or 0) * 2**30) for gib in (case.gpu_memory, case.largest_tensor))
    return Job(model.path, settings, engine.backend, env, model.adapter, engine.named_devices, memory, tensor)


def work_of(model: Model, settings: Settings, chunks: int) -> int:
    """A measure of a run's time on the CPU."""
    calls = len(script(settings, 1)) * len(settings.batches(chunks))
    return model.facts.parameters * (chunks * settings.ctx_size + _TOKENS_PER_CALL * calls)


@dataclass(frozen=True)
class PreparedCase:
    case: Case
    model: Model
    corpus: str
    corpus_source: CorpusSource
    tokens: Tokens
    engine: Engine
    role: Role = Role.TESTED
    refusal: RunFailure | None = None  # the engine would not even tokenize, so there are no tokens

    @property
    def batches(self) -> list[range]:
        return self.case.settings.batches(len(self.tokens))

    @property
    def suits_a_cpu(self) -> bool:
        """Whether a CPU runs it in seconds, so that a check may turn to one unasked."""
        return self.model.facts.small and not self.case.gpu_memory

    @property
    def identity(self) -> Identity:
        return Identity(
            weights=self.model.facts.weights,
            quantized_from=self.model.quantized_from,
            tokens=self.tokens.digest,
            settings=Identity.settings_of(
                replace(self.case.settings, chunks=len(self.tokens) or None), self.model.adapter
            ),
            env=self.case.env,
        )

    def avoiding(self, backend: str) -> dict[str, str]:
        """The variables that keep it clear of known faults there."""
        faults = avoided(self.case, self.engine.platform_of(backend))
        return {name: value for fault in faults for name, value in fault.ended_by.items()}

    @property
    def job(self) -> Job:
        job = whole_machine_job(self.engine, self.model, self.case)
        return replace(job, env=tuple(sorted((self.avoiding(job.backend) | dict(job.env)).items())))

    def provenance(self, info: RunInfo) -> Provenance:
        return Provenance(
            platform=self.engine.platform,
            engine=self.engine.info,
            run=info,
            tensor_types=self.model.facts.tensor_types,
        )

    def _threads(self, settings: Settings, backend: str) -> int:
        """The count must not depend on --jobs, since another count of threads can give other bits."""
        cores, on_cpu = default_threads(), self.engine.backend == "cpu"
        if settings.threads or on_cpu or not self.model.facts.small:
            return settings.threads or cores
        if backend != "cpu" and settings.gpu_layers < 0 and settings.kv_offload and not settings.overrides:
            return 1
        if settings.stepwise and settings.ctx_size >= _SPLIT_BY_THREAD_FROM:
            return cores
        # Beside a GPU, many short runs share the host, and each wastes less with few threads.
        return max(1, min(round(self.work(settings) / _WORK_FOR_A_THREAD), cores // 2))

    def work(self, settings: Settings) -> int:
        return work_of(self.model, settings, len(self.tokens))

    def request(self, settings: Settings | None = None, backend: str | None = None) -> RunRequest:
        """The case's own run, or the same text under other settings or on another backend."""
        settings, backend = settings or self.case.settings, backend or self.engine.backend
        settings = replace(settings, chunks=None, threads=self._threads(settings, backend))
        job = self.job
        if backend == "cpu":  # these then mean nothing, and would only keep equal runs apart
            job = replace(job, env=tuple(sorted((self.avoiding(backend) | self.case.env).items())))
            plain: tuple[str, ...] = (
                "gpu_layers",
                "kv_offload",
                "op_offload",
                "split_mode",
                "override_tensor",
                "cpu_moe",
            )
            plain += ("n_cpu_moe", "tensor_split")
            settings = replace(settings, **{name: getattr(Settings, name) for name in plain})
        return RunRequest(
            self.role,
            replace(job, settings=settings, backend=backend),
            self.tokens,
            tuple(settings.batches(len(self.tokens))),
            self.model.facts,
            census=backend == "cpu",  # there it disturbs nothing
        )
