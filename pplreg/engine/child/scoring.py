"""llama-perplexity's protocol: decode each batch, and reduce its logits while the next one decodes."""

import ctypes as c
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import xxhash

from pplreg.core.script import Call, Edit, script
from pplreg.core.trace import LIKELY_TOKENS, TOP_TOKENS, Array, Trace
from pplreg.engine.child.context import Context
from pplreg.engine.child.library import Figures

_LOGITS_PER_TASK = 1 << 19  # below this, waking a thread costs more than it saves

# Sees each call's raw logits, with the flat [chunk, output] slot of each row in its batch.
Tap = Callable[[range, Array, Array], None]


class BatchFigures:
    """The arrays that the reducer fills for one batch. Each chunk's last output predicts nothing."""

    def __init__(self, tokens: Array, first: int, vocabulary: int, likely: bool = False) -> None:
        self.first, self._likely = first, likely
        top = LIKELY_TOKENS if likely else TOP_TOKENS
        shape = (len(tokens), tokens.shape[1] - first)
        self.arrays: dict[str, Array] = {
            "targets": np.zeros(shape, np.int32),
            "nll": np.empty(shape, np.float32),
            "entropy": np.empty(shape, np.float32),
            "top_ids": np.empty((*shape, top), np.int32),
            "top_logprobs": np.empty((*shape, top), np.float32),
            "fingerprints": np.empty(shape, np.uint64),
        }
        self.arrays["targets"][:, :-1] = tokens[:, first + 1 :]
        self.struct = Figures(vocabulary, top, **{k: a.ctypes.data for k, a in self.arrays.items()})

    def slots(self, call: Call) -> Array:
        outputs = self.arrays["nll"].shape[1]
        scored = ((span.chunk * outputs - self.first, span.scored(self.first)) for span in call)
        return np.concatenate([np.arange(at.start, at.stop, dtype=np.int64) + base for base, at in scored])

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


def _entries(call: Call, tokens: Array, first: int, vocabulary: int) -> Array:
    entries, done = np.empty((sum(len(span.tokens) for span in call), 4), np.int32), 0
    for span in call:
        part, indices = (
            entries[done : done + len(span.tokens)],
            np.arange(span.tokens.start, span.tokens.stop),
        )
        part[:, 0] = (tokens[span.chunk, indices] + span.decoy) % vocabulary
        part[:, 1], part[:, 2] = indices + span.offset, span.sequence
        part[:, 3] = not span.decoy and indices >= first
        done += len(part)
    return entries


def decode_only(
    context: Context, tokens: Array, steps: Sequence[Call | Edit], on_call: Callable[[], None]
) -> None:
    """Some first steps of a batch, for what a hook sees of them."""
    vocabulary, tokens = context.model.vocabulary, tokens.copy()
    if vocabulary.adds_bos:
        tokens[:, 0] = vocabulary.bos
    context.clear()
    for number, step in enumerate(steps):
        if isinstance(step, Edit):
            context.edit(step)
        else:
            context.decode(_entries(step, tokens, context.settings.first_scored, vocabulary.size), number)
            on_call()


class Scorer:
    """With several contexts, one decodes while the logits of the others are reduced in place."""

    def __init__(
        self, contexts: Sequence[Context], threads: int, likely: bool, tap: Tap | None = None
    ) -> None:
        self._contexts, self._likely, self._tap = contexts, likely, tap
        self._settings, self._model = contexts[0].settings, contexts[0].model
        self._threads = threads
        self._pool = ThreadPoolExecutor(self._threads)
        self.decode_seconds = 0.0

    def run(
        self,
        tokens: Array,
        batches: Sequence[range],
        on_batch: Callable[[Trace], None],
        on_call: Callable[[], None],
    ) -> None:
        pending: deque[Future[Trace]] = deque()
        started = time.perf_counter()
        with self._pool, ThreadPoolExecutor(len(self._contexts)) as finishers:
            for number, chunks in enumerate(batches):
                context = self._contexts[number % len(self._contexts)]
                finish = self._decode(context, chunks, tokens[chunks.start : chunks.stop].copy(), on_call)
                pending.append(finishers.submit(finish))
                if len(pending) == len(self._contexts):
                    on_batch(pending.popleft().result())
            for future in pending:
                on_batch(future.result())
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
        if vocabulary.adds_bos:
            tokens[:, 0] = vocabulary.bos
        context.clear()
        steps, slots = script(self._settings, len(tokens)), np.empty(0, np.int64)
        for number, step in enumerate(steps):
            if isinstance(step, Edit):
                context.edit(step)
                continue
            entries, slots = _entries(step, tokens, first, vocabulary.size), figures.slots(step)
            started = time.perf_counter()
            context.decode(entries, number, wait=len(self._contexts) == 1)
            self.decode_seconds += time.perf_counter() - started
            on_call()
            if step is not steps[-1] and slots.size:
                self._reduce(context, chunks, figures, slots)

        def finish() -> Trace:
            self._reduce(context, chunks, figures, slots)
            return figures.trace()

        return finish

    def _reduce(self, context: Context, chunks: range, figures: BatchFigures, slots: Array) -> None:
        address, size = context.logits(), self._model.vocabulary.size

        def reduce(rows: tuple[int, int]) -> None:
            self._model.library.reducer.pr_reduce(c.byref(figures.struct), address, slots.ctypes.data, *rows)

        tasks = min(self._threads, slots.size, slots.size * size // _LOGITS_PER_TASK)
        if tasks > 1:
            list(self._pool.map(reduce, pairwise(slots.size * n // tasks for n in range(tasks + 1))))
        else:
            reduce((0, slots.size))
        if self._tap:
            logits = np.ctypeslib.as_array(c.cast(address, c.POINTER(c.c_float)), (slots.size, size))
            self._tap(chunks, slots, logits)
