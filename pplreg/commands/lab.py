"""An engine together with the inputs that it needs: the first steps of every workflow."""

import os
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import xxhash

from pplreg.commands.options import Options, Progress
from pplreg.core.errors import PplregError
from pplreg.core.records import EngineInfo, Identity, Provenance
from pplreg.core.result import CaseResult, Verdict, chunks_of, finite
from pplreg.core.trace import Array, Trace
from pplreg.engine.build import building, discovery
from pplreg.engine.protocol import Job
from pplreg.engine.runner import Engine, Run
from pplreg.engine.supervisor import DEFAULT_TIMEOUT, EngineDied
from pplreg.inputs.corpus import Corpus, CorpusUnreachable, load_corpus
from pplreg.inputs.models import Model, ModelStore
from pplreg.inputs.suite import Case

DEFAULT_CHUNKS = 4
_OFFLINE_PATIENCE = 15.0


@dataclass(frozen=True)
class Subject:
    """A case with its model and tokens at hand."""

    case: Case
    model: Model
    corpus: str
    tokens: Array  # [chunk, position]
    job: Job

    @property
    def batches(self) -> list[range]:
        return self.job.settings.batches(len(self.tokens))

    @property
    def identity(self) -> Identity:
        return Identity(
            weights=self.model.facts.weights,
            quantized_from=self.model.quantized_from,
            tokens=xxhash.xxh3_64_hexdigest(self.tokens.data),
            settings=Identity.settings_of(replace(self.case.settings, chunks=len(self.tokens))),
            env=self.case.env,
        )


def engine_info(engine: Engine) -> EngineInfo:
    build = engine.build
    return EngineInfo(
        name=build.name,
        version=build.version,
        commit=build.commit,
        dirty=build.dirty,
        libraries=engine.contents.fingerprint,
        cpu_features=list(engine.inventory.cpu_features),
    )


def record_failure(result: CaseResult, error: PplregError) -> None:
    passed = result.comparison.evidence if result.comparison and not result.comparison.failed else []
    result.evidence = [str(error), *(line for line in result.evidence if line not in passed)]
    if isinstance(error, EngineDied):
        result.verdict, result.log = Verdict(error.verdict), error.log
        result.failed_chunk = error.chunks.start + 1 if error.chunks else None
    elif result.exit_code != 1:
        result.verdict = Verdict.ERROR


def record_trace(result: CaseResult, trace: Trace, baseline: Trace | None = None) -> None:
    result.trace, result.chunks = trace, chunks_of(trace, baseline)
    result.ppl, result.ppl_error = finite(trace.ppl), finite(trace.ppl_error)
    if baseline:
        result.baseline_trace, result.baseline_ppl = baseline, baseline.ppl
    if place := trace.first_nonfinite():
        result.verdict = Verdict.NONFINITE
        result.evidence.append(
            f"the logits hold a NaN or an infinity from position {place[1]} of chunk {place[0] + 1}"
        )


class Lab:
    def __init__(self, options: Options, progress: Progress | None = None) -> None:
        self.options, self.progress = options, progress or Progress()
        self.notes: list[str] = []
        self.models = ModelStore(self._quantize, self.progress.step)
        self._engines = ExitStack()
        self._corpora: dict[str, Corpus | PplregError] = {}
        self._tokens: dict[object, tuple[Array, bool]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._engines.close()

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
            self.progress.note(text)

    def _engine(self, build: discovery.Build, backend: str) -> Engine:
        return self._engines.enter_context(
            closing(Engine(build, backend, self.options.timeout or DEFAULT_TIMEOUT))
        )

    @property
    def engine_name(self) -> str:
        return self.options.engine or os.environ.get("PPLREG_ENGINE") or discovery.BUNDLED

    @cached_property
    def engine(self) -> Engine:
        """The engine under test."""
        build = building.find(self.engine_name, self.options.headers, self.options.build, self.progress.note)
        engine = self._engine(build, self.options.backend)
        engine.start()
        return engine

    @cached_property
    def second_process(self) -> Engine:
        """The same engine, in processes that have not seen the input."""
        return self._engine(self.engine.build, self.engine.backend)

    @cached_property
    def bundled(self) -> Engine:
        """It quantizes, so that the weights stay fixed while the engine varies."""
        return self._engine(
            building.find_reference(discovery.BUNDLED, self.options.headers, False, self.note), "cpu"
        )

    @cached_property
    def against(self) -> Engine | None:
        name, say = self.options.against, self.progress.note
        if name is None:
            return None
        if name == discovery.BUNDLED or Path(name).expanduser().is_dir():
            build = building.find_reference(name, self.options.headers, self.options.build, say)
        else:
            build = building.find_ref(name, self.engine_name, say)
        return self._engine(build, self.options.backend)

    def _quantize(self, *arguments: Any) -> None:
        self.bundled.quantize(*arguments)

    def confirm_backend(self) -> None:
        if idle := self.engine.idle_gpu_backends:
            cause = f"the engine is built with {idle[0]}, but sees no such device"
            if self.options.strict:
                raise PplregError(
                    f"{cause}. --strict forbids using the CPU instead: fix it, or pass --backend cpu."
                )
            self.note(f"{cause}, so this run uses the CPU")

    def skip_reason(self, case: Case) -> str | None:
        gpus, backend = len(self.engine.gpus), self.engine.backend
        met = {None: True, "gpu": gpus > 0, "multi-gpu": gpus > 1}.get(
            case.requires, case.requires == backend
        )
        names = {"gpu": "a GPU", "multi-gpu": "several GPUs"}
        return None if met else f"needs {names.get(str(case.requires), case.requires)}"

    def corpus(self, case: Case) -> Corpus:
        may_fall_back = case.offline_corpus is not None and not self.options.strict
        if case.corpus not in self._corpora:
            self.progress.step(f"reading {case.corpus}")
            try:
                loaded = (
                    load_corpus(case.corpus, _OFFLINE_PATIENCE) if may_fall_back else load_corpus(case.corpus)
                )
                self._corpora[case.corpus] = loaded
            except PplregError as error:
                self._corpora[case.corpus] = error
        found = self._corpora[case.corpus]
        if isinstance(found, Corpus):
            return found
        if not may_fall_back or not isinstance(found, CorpusUnreachable):
            raise found
        self.note(
            f"{found} This run uses the offline corpus ({case.offline_corpus}) and its own baselines instead."
        )
        return self.corpus(case.model_copy(update={"corpus": case.offline_corpus, "offline_corpus": None}))

    def model(self, case: Case) -> Model:
        model = self.models.get(case.model, case.quantize)
        if (longest := model.facts.longest_context) and case.settings.ctx_size > longest:
            raise PplregError(
                f"the model has {longest} positions, "
                f"so ctx_size {case.settings.ctx_size} is too long. Lower it."
            )
        return model

    def chunks(self, engine: Engine, model: Model, corpus: Corpus, size: int, most: int | None) -> Array:
        """Up to `most` whole chunks of tokens. Quantizing leaves the vocabulary alone, so they are shared."""
        key = (id(engine), model.quantized_from or model.facts.weights, corpus)
        needed = most * size if most else None
        tokens, whole = self._tokens.get(key, (None, False))
        if tokens is None or not (whole or (needed and len(tokens) >= needed)):
            asked = needed and max(needed, DEFAULT_CHUNKS * 512)
            tokens = engine.tokenize(model.path, corpus.text, asked)
            self._tokens[key] = (tokens, asked is None or len(tokens) < asked)
        if len(tokens) < size:
            raise PplregError(
                f"the corpus is too short: it has {len(tokens)} tokens, and one chunk takes {size}. "
                "Use a longer text, or a smaller context (-c)."
            )
        return tokens[: min(len(tokens), needed or len(tokens)) // size * size].reshape(-1, size)

    def prepare(self, case: Case, engine: Engine | None = None) -> Subject:
        engine, settings = engine or self.engine, case.settings
        corpus, model = self.corpus(case), self.model(case)
        tokens = self.chunks(engine, model, corpus, settings.ctx_size, settings.chunks or DEFAULT_CHUNKS)
        if settings.chunks and len(tokens) < settings.chunks:
            raise PplregError(
                f"the corpus is too short: it fills {len(tokens)} of {settings.chunks} chunks of "
                f"{settings.ctx_size} tokens. Use a longer text, or fewer chunks."
            )
        return Subject(case, model, corpus.name, tokens, engine.job(model.path, settings, case.env))

    def record_run(self, result: CaseResult, engine: Engine, subject: Subject, run: Run) -> Provenance:
        result.corpus, result.identity = subject.corpus, subject.identity
        result.tokens_per_second = run.tokens_per_second
        result.provenance = Provenance(
            platform=engine.platform,
            engine=engine_info(engine),
            run=run.info,
            tensor_types=subject.model.facts.tensor_types,
        )
        return result.provenance
