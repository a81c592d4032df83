"""llama-perplexity's protocol: decode each batch, and reduce its logits while the next one decodes."""

import ctypes as c
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import xxhash

from pplreg.core.script import in_brief
from pplreg.core.steps import Call, Edit, Step
from pplreg.core.trace import LIKELY_TOKENS, TOP_TOKENS, Array, Trace
from pplreg.engine.child.context import Context
from pplreg.engine.child.divergence import LogitExchange
from pplreg.engine.child.library import Figures

_LOGITS_PER_TASK = 1 << 19  # below this, waking a thread costs more than it saves


class BatchFigures:
    """The arrays that the reducer fills for one batch. Each chunk's last output predicts nothing.

    The tokens that a brief run does not reach keep the fingerprint 0.
    """

    def __init__(self, tokens: Array, first: int, vocabulary: int, likely: bool = False) -> None:
        self.first, self._likely = first, likely
        top = LIKELY_TOKENS if likely else TOP_TOKENS
        shape = (len(tokens), tokens.shape[1] - first)
        self.arrays: dict[str, Array] = {
            "targets": np.zeros(shape, np.int32),
            "nll": np.zeros(shape, np.float32),
            "entropy": np.zeros(shape, np.float32),
            "top_ids": np.zeros((*shape, top), np.int32),
            "top_logprobs": np.zeros((*shape, top), np.float32),
            "fingerprints": np.zeros(shape, np.uint64),
        }
        self.arrays["targets"][:, :-1] = tokens[:, first + 1 :]
        self.struct = Figures(vocabulary, top, **{k: a.ctypes.data for k, a in self.arrays.items()})

    def trace(self) -> Trace:
        digests = tuple(xxhash.xxh3_64_hexdigest(row.tobytes()) for row in self.arrays["fingerprints"])
        nll = self.arrays["nll"]
        nll[np.isnan(nll[:, -1]), -2] = np.nan  # a NaN in the unscored output must not go unseen
        scored = {name: array[:, :-1] for name, array in self.arrays.items() if name != "targets"}
        if self._likely:
            for name in ("ids", "logprobs"):
                scored[f"probe_{name}"] = scored[f"top_{name}"]
                scored[f"top_{name}"] = scored[f"top_{name}"][..., :TOP_TOKENS]
        return Trace(self.first, digests, **scored)


class _Filled(NamedTuple):
    """A call, with all that does not depend on the text."""

    entries: Array  # for `Context.decode`, but each token is still its place in the batch
    decoys: Array
    slots: Array  # of its outputs, in the batch's flat [chunk, output] figures

    def with_tokens(self, tokens: Array, vocabulary: int) -> Array:
        entries = self.entries.copy()
        entries[:, 0] = (tokens.ravel()[entries[:, 0]] + self.decoys) % vocabulary
        return entries


@lru_cache(maxsize=4096)
def _filled(call: Call, first: int, size: int) -> _Filled:
    """Hundreds of cases make the same calls, and on a tiny model this would take as long as decoding."""
    rows = []
    for span in call:
        at = np.arange(span.tokens.start, span.tokens.stop)
        wanted, slots = (at >= first) & (not span.decoy), span.chunk * (size - first) + at - first
        columns = (span.chunk * size + at, at + span.offset, span.sequence, wanted, span.decoy, slots)
        rows.append(np.stack(np.broadcast_arrays(*columns), axis=1))
    table = np.concatenate(rows)
    return _Filled(table[:, :4].astype(np.int32), table[:, 4].copy(), table[table[:, 3] == 1, 5])


def _in_turns(call: Call, ubatch_size: int) -> Call:
    """The same tokens, in the order that ubatches take them from sequences with a cache each."""
    size, longest = max(1, ubatch_size // len(call)), max(len(span.tokens) for span in call)
    turns = (
        replace(span, tokens=span.tokens[at : at + size]) for at in range(0, longest, size) for span in call
    )
    return tuple(span for span in turns if span.tokens)


def decode_only(context: Context, tokens: Array, steps: Sequence[Step], on_call: Callable[[], None]) -> None:
    """Some first steps of a batch, for what a hook sees of them."""
    vocabulary, tokens = context.model.vocabulary, tokens.copy()
    if vocabulary.adds_bos:
        tokens[:, 0] = vocabulary.bos
    context.clear()
    for number, step in enumerate(steps):
        if isinstance(step, Edit):
            context.edit(step)
        else:
            call = _filled(step, context.settings.first_scored, tokens.shape[1])
            context.decode(call.with_tokens(tokens, vocabulary.size), number)
            on_call()


class Scorer:
    """With several contexts, one decodes while the logits of the others are reduced in place."""

    def __init__(
        self,
        contexts: Sequence[Context],
        threads: int,
        likely: bool,
        exchange: LogitExchange | None = None,
        brief: bool = False,
    ) -> None:
        self._contexts, self._likely, self._exchange = contexts, likely, exchange
        self._settings, self._model = contexts[0].settings, contexts[0].model
        self._threads, self._brief = threads, brief
        self._pool = ThreadPoolExecutor(self._threads)
        # In any other order the engine sorts the logits, on one thread, for as long as a GPU takes to decode.
        apart = "kv_unified" in self._model.library.features and not self._settings.kv_unified
        self._spares_sorting = exchange is not None and apart and not self._settings.cache_op
        self.decode_seconds = 0.0

    def run(
        self,
        tokens: Array,
        batches: Sequence[range],
        on_batch: Callable[[Trace], None],
        on_call: Callable[[], None],
    ) -> None:
        pending: deque[Callable[[], Trace]] = deque()
        started = time.perf_counter()
        with self._pool, ThreadPoolExecutor(len(self._contexts)) as finishers:
            for number, chunks in enumerate(batches):
                context = self._contexts[number % len(self._contexts)]
                finish = self._decode(context, chunks, tokens[chunks.start : chunks.stop].copy(), on_call)
                pending.append(finishers.submit(finish).result if len(self._contexts) > 1 else finish)
                if len(pending) == len(self._contexts):
                    on_batch(pending.popleft()())
            for finished in pending:
                on_batch(finished())
        if len(self._contexts) > 1:  # calls then return before the device is done
            self.decode_seconds = time.perf_counter() - started

    def _decode(
        self,
        context: Context,
        chunks: range,
        tokens: Array,
        on_call: Callable[[], None],
    ) -> Callable[[], Trace]:
        """Decode one batch, and return the work that is left to do on its last logits."""
        first, vocabulary = self._settings.first_scored, self._model.vocabulary
        figures = BatchFigures(tokens, first, vocabulary.size, self._likely)
        if self._exchange:
            self._exchange.join(figures.struct, chunks)
        if vocabulary.adds_bos:
            tokens[:, 0] = vocabulary.bos
        context.clear()
        steps, slots = context.script(len(tokens)), np.empty(0, np.int64)
        steps = in_brief(steps, first) if self._brief else steps
        for number, step in enumerate(steps):
            if isinstance(step, Edit):
                context.edit(step)
                continue
            spans = _in_turns(step, self._settings.ubatch_size) if self._spares_sorting else step
            call = _filled(spans, first, tokens.shape[1])
            entries, slots = call.with_tokens(tokens, vocabulary.size), call.slots
            started = time.perf_counter()
            context.decode(entries, number, wait=len(self._contexts) == 1)
            self.decode_seconds += time.perf_counter() - started
            on_call()
            if step is not steps[-1] and slots.size:
                self._reduce(context, figures, slots)

        def finish() -> Trace:
            self._reduce(context, figures, slots)
            return figures.trace()

        return finish

    def _reduce(self, context: Context, figures: BatchFigures, slots: Array) -> None:
        address, size = context.logits(), self._model.vocabulary.size

        def reduce(rows: tuple[int, int]) -> None:
            self._model.library.reducer.pr_reduce(c.byref(figures.struct), address, slots.ctypes.data, *rows)

        tasks = min(self._threads, slots.size, slots.size * size // _LOGITS_PER_TASK)
        if tasks > 1:
            list(self._pool.map(reduce, pairwise(slots.size * n // tasks for n in range(tasks + 1))))
        else:
            reduce((0, slots.size))
