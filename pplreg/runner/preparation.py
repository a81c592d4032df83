"""Gets a case its corpus, its model and its tokens, each only once."""

import re
import threading
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import takewhile
from pathlib import Path

import numpy as np

from pplreg.core.case import FIXED, Case
from pplreg.core.errors import PplregError, Unsupported
from pplreg.core.models import Model
from pplreg.core.once import Once
from pplreg.core.progress import Progress
from pplreg.core.result import CorpusSource
from pplreg.core.runs import Role, Tokens
from pplreg.core.settings import Settings
from pplreg.core.trace import Array
from pplreg.engine.build.contents import Contents
from pplreg.engine.engine import Engine
from pplreg.engine.supervisor import failure_of
from pplreg.inputs.corpus import Corpus, CorpusUnreachable, load_corpus
from pplreg.inputs.models import ModelStore, headers_of
from pplreg.runner.engines import Engines
from pplreg.runner.options import Options
from pplreg.runner.prepared import PreparedCase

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
        self._options, self._engines, self._models = options, engines, models
        self._progress, self._note = progress, note
        self._once, self._knows = Once[Hashable](), cache(Contents.knows_architecture)
        self._tokenizing = threading.Lock()
        self._tokens: dict[object, tuple[Array, bool]] = {}

    def _corpus(self, name: str, offline: str | None) -> Corpus:
        def read() -> Corpus:
            self._progress.tick(f"reading {name}")
            return load_corpus(name, _OFFLINE_PATIENCE) if offline else load_corpus(name)

        try:
            return self._once(("corpus", name), read)
        except CorpusUnreachable as error:
            if not offline:
                raise
            self._note(f"{error} This run uses the offline corpus ({offline}) and its own baselines instead.")
        return self._corpus(offline, None)

    def corpus(self, case: Case) -> Corpus:
        if self._options.corpus and case.corpus != FIXED:
            return self._corpus(self._options.corpus, None)
        return self._corpus(case.corpus, None if self._options.strict else case.offline_corpus)

    def make_ahead(self, cases: Sequence[Case], stopped: Callable[[], bool]) -> None:
        """In the background, while other cases are judged. An error is met again with its case."""

        def make() -> None:
            for case in takewhile(lambda _: not stopped(), cases):
                with suppress(PplregError, OSError):
                    self.model(case)

        threading.Thread(target=make, daemon=True).start()

    def model(self, case: Case) -> Model:
        wanted = (case.model, case.quantize, case.imatrix, case.lora)
        model = self._once(wanted, lambda: self._models.get(*wanted))
        if (longest := model.facts.longest_context) and case.settings.ctx_size > longest:
            raise PplregError(
                f"the model has {longest} positions, so ctx_size {case.settings.ctx_size} is too "
                "long. Lower it."
            )
        if longest and case.settings.shifts:
            raise Unsupported(
                "setting",
                "no shift moves this model's table of positions",
                "Drop cache_op, or name traffic_events that do not shift.",
            )
        for pattern, _ in case.settings.overrides:
            if not any(re.search(pattern, t.name) for header in headers_of(model) for t in header.tensors):
                raise Unsupported(
                    "setting", f"the model has no tensor like {pattern}", "Check override_tensor and cpu_moe."
                )
        return model

    def chunks(
        self, engine: Engine, model: Model, corpus: Corpus, settings: Settings, most: int | None
    ) -> Array:
        """Up to `most` whole chunks of tokens. Models with the same vocabulary share them."""
        size, reading = (
            settings.ctx_size,
            Settings(override_kv=settings.override_kv, parse_special=settings.parse_special),
        )
        key, needed = (engine, model.facts.tokenizer, corpus, reading), most * size if most else None
        with self._tokenizing:
            tokens, whole = self._tokens.get(key, (None, False))
            if tokens is None or not (whole or (needed and len(tokens) >= needed)):
                asked = needed and max(needed, DEFAULT_CHUNKS * 512)
                tokens = engine.tokenize(model.path, corpus.text, asked, reading)
                self._tokens[key] = (tokens, asked is None or len(tokens) < asked)
        if corpus.name == FIXED and needed:  # any text is alike to a generated model
            tokens = np.resize(tokens, needed)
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
            raise Unsupported(
                "architecture", f"this engine is older than the architecture {needed}", "Use a newer one."
            )
        settings, corpus, model = case.settings, self.corpus(case), self.model(case)
        tokens = self.chunks(self._engines(role), model, corpus, settings, settings.chunks or DEFAULT_CHUNKS)
        if settings.chunks and len(tokens) < settings.chunks:
            raise PplregError(
                f"the corpus is too short: it fills {len(tokens)} of {settings.chunks} chunks of "
                f"{settings.ctx_size} tokens. Use a longer text, or fewer chunks."
            )
        return self.with_tokens(case, tokens, role)

    def __call__(self, case: Case, role: Role = Role.TESTED) -> PreparedCase:
        """Safe from any thread."""
        return self._once(("case", case.id, role), lambda: self._prepare(case, role))

    def even_if_refused(self, case: Case, role: Role = Role.TESTED) -> PreparedCase:
        """An engine's refusal is the case's outcome, to be held against the reference's like any other."""
        try:
            return self(case, role)
        except Unsupported as refusal:
            empty = self.with_tokens(case, np.empty(0, np.int32), role)
            return replace(empty, refusal=failure_of(refusal))
