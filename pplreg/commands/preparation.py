"""Gets a case its corpus, its model and its tokens, each only once."""

import re
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from pathlib import Path

from pplreg.checks.prepared import PreparedCase
from pplreg.commands.engines import Engines
from pplreg.commands.options import Options
from pplreg.core.case import FIXED, Case
from pplreg.core.errors import PplregError, Unsupported
from pplreg.core.models import Model
from pplreg.core.progress import Progress
from pplreg.core.result import CorpusSource
from pplreg.core.runs import Role, Tokens
from pplreg.core.trace import Array
from pplreg.engine.build.contents import Contents
from pplreg.engine.engine import Engine
from pplreg.inputs.corpus import Corpus, CorpusUnreachable, load_corpus
from pplreg.inputs.models import GENERATED, ModelStore, headers_of

DEFAULT_CHUNKS = 4
_OFFLINE_PATIENCE = 15.0


class Preparer:
    def __init__(
        self,
        options: Options,
        engines: Engines,
        models: ModelStore,
        progress: Progress,
        note: Callable[[str], None],
    ) -> None:
        self._options, self._engines, self._model = options, engines, cache(models.get)
        self._progress, self._note = progress, note
        self._lock, self._knows = threading.Lock(), cache(Contents.knows_architecture)
        self._corpora: dict[str, Corpus | PplregError] = {}
        self._tokens: dict[object, tuple[Array, bool]] = {}
        self._prepared: dict[tuple[str, Role], PreparedCase | PplregError | OSError] = {}

    def _corpus(self, name: str, offline: str | None) -> Corpus:
        if name not in self._corpora:
            self._progress.step(f"reading {name}")
            try:
                self._corpora[name] = load_corpus(name, _OFFLINE_PATIENCE) if offline else load_corpus(name)
            except PplregError as error:
                self._corpora[name] = error
        found = self._corpora[name]
        if isinstance(found, Corpus):
            return found
        if not offline or not isinstance(found, CorpusUnreachable):
            raise found
        self._note(f"{found} This run uses the offline corpus ({offline}) and its own baselines instead.")
        return self._corpus(offline, None)

    def corpus(self, case: Case) -> Corpus:
        if self._options.corpus and case.corpus != FIXED:
            return self._corpus(self._options.corpus, None)
        return self._corpus(case.corpus, None if self._options.strict else case.offline_corpus)

    def generate_side_by_side(self, cases: Sequence[Case], jobs: int) -> None:
        """A first run makes hundreds of models. Any error is met again when its case is prepared."""
        threads = ThreadPoolExecutor(jobs)
        try:
            wait([threads.submit(self.model, case) for case in cases if case.model.startswith(GENERATED)])
        finally:
            threads.shutdown(cancel_futures=True)

    def model(self, case: Case) -> Model:
        model = self._model(case.model, case.quantize, case.imatrix, case.lora)
        if (longest := model.facts.longest_context) and case.settings.ctx_size > longest:
            raise PplregError(
                f"the model has {longest} positions, so ctx_size {case.settings.ctx_size} is too "
                "long. Lower it."
            )
        if longest and case.settings.cache_op == "shift":
            raise PplregError("no shift moves this model's table of positions. Drop cache_op.")
        for pattern, _ in case.settings.overrides:
            if not any(re.search(pattern, t.name) for header in headers_of(model) for t in header.tensors):
                raise PplregError(
                    f"the model has no tensor like {pattern}. Check override_tensor and cpu_moe."
                )
        return model

    def chunks(self, engine: Engine, model: Model, corpus: Corpus, size: int, most: int | None) -> Array:
        """Up to `most` whole chunks of tokens. Quantizing leaves the vocabulary alone, so they are shared."""
        key = (engine, model.quantized_from or model.facts.weights, corpus)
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

    def with_tokens(self, case: Case, tokens: Array, role: Role = Role.TESTED) -> PreparedCase:
        corpus = self.corpus(case)
        source = CorpusSource(declared=Path(case.corpus).name, digest=corpus.digest)
        return PreparedCase(
            case, self.model(case), corpus.name, source, Tokens.of(tokens), self._engines(role), role
        )

    def _prepare(self, case: Case, role: Role) -> PreparedCase:
        if (needed := case.needs_architecture) and not self._knows(self._engines(role).contents, needed):
            raise Unsupported(f"this engine is older than the architecture {needed}. Use a newer one.")
        settings, corpus, model = case.settings, self.corpus(case), self.model(case)
        tokens = self.chunks(
            self._engines(role), model, corpus, settings.ctx_size, settings.chunks or DEFAULT_CHUNKS
        )
        if settings.chunks and len(tokens) < settings.chunks:
            raise PplregError(
                f"the corpus is too short: it fills {len(tokens)} of {settings.chunks} chunks of "
                f"{settings.ctx_size} tokens. Use a longer text, or fewer chunks."
            )
        return self.with_tokens(case, tokens, role)

    def __call__(self, case: Case, role: Role = Role.TESTED) -> PreparedCase:
        """Safe from any thread."""
        with self._lock:
            if (case.id, role) not in self._prepared:
                try:
                    self._prepared[case.id, role] = self._prepare(case, role)
                except (PplregError, OSError) as error:
                    self._prepared[case.id, role] = error
        if isinstance(found := self._prepared[case.id, role], PreparedCase):
            return found
        raise found
