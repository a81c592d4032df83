"""What one run of a case gave, token by token."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

TOP_TOKENS = 5
# A run notes this many, so that it can be compared with any other run without having been told of it.
LIKELY_TOKENS = 64
WINDOW = 32
Array = NDArray[Any]


def _exp(value: float) -> float:
    return math.inf if value > 700 else math.exp(value)


@dataclass(frozen=True, eq=False)
class Trace:
    """Arrays are [chunk, scored token] or [chunk, scored token, top token]."""

    first_position: int
    digests: tuple[str, ...]  # of all the logits of each chunk
    nll: Array
    entropy: Array
    top_ids: Array
    top_logprobs: Array
    fingerprints: Array | None = None  # of all the logits of each token; baselines leave them out
    # The LIKELY_TOKENS of a fresh run; in a result, the top tokens of the trace that it was compared with.
    probe_ids: Array | None = None
    probe_logprobs: Array | None = None

    def arrays(self) -> dict[str, Array]:
        return {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}

    @staticmethod
    def join(parts: Sequence["Trace"]) -> "Trace":
        builder = TraceBuilder(sum(len(part.digests) for part in parts))
        for part in parts:
            builder.add(part)
        return builder.trace()

    def select(self, chunks: Sequence[int]) -> "Trace":
        arrays = {name: array[list(chunks)] for name, array in self.arrays().items()}
        return Trace(self.first_position, tuple(self.digests[chunk] for chunk in chunks), **arrays)

    def completed_by(self, whole: "Trace") -> "Trace":
        """Of a brief run. The tokens that it did not reach are taken from a run that reached them all."""
        assert self.fingerprints is not None and whole.fingerprints is not None
        if (reached := self.fingerprints != 0).all():
            return self
        differing = (reached & (self.fingerprints != whole.fingerprints)).any(axis=1)
        arrays = {name: array.copy() for name, array in whole.arrays().items()}
        for name, array in arrays.items():
            array[reached] = getattr(self, name)[reached]
        digests = np.where(differing, self.digests, whole.digests).tolist()
        return Trace(self.first_position, tuple(digests), **arrays)

    def logprobs_at(self, other: "Trace") -> Array:
        """Of the other's top tokens. One that this trace lacks is only taken to lie below those it has."""
        ids, logprobs = self.top_ids, self.top_logprobs
        if self.probe_ids is not None and self.probe_logprobs is not None:
            ids = np.concatenate([ids, self.probe_ids], axis=-1)
            logprobs = np.concatenate([logprobs, self.probe_logprobs], axis=-1)
        likeliest = logprobs if ids.shape[-1] > LIKELY_TOKENS else self.top_logprobs
        matches = other.top_ids[..., None] == ids[..., None, :]
        found = np.take_along_axis(logprobs, matches.argmax(axis=-1), axis=-1)
        return np.where(matches.any(axis=-1), found, np.minimum(other.top_logprobs, likeliest[..., -1:]))

    def probed_at(self, other: "Trace | None") -> "Trace":
        """The trace as a result keeps it: with no more than a comparison with `other` needs."""
        if other is None:
            return replace(self, probe_ids=None, probe_logprobs=None)
        return replace(self, probe_ids=other.top_ids, probe_logprobs=self.logprobs_at(other))

    @property
    def ppl(self) -> float:
        return _exp(float(self.nll.mean(dtype=np.float64)))

    @property
    def ppl_error(self) -> float:
        """llama-perplexity's uncertainty, which takes tokens as independent."""
        mean = float(self.nll.mean(dtype=np.float64))
        mean_square = float(np.einsum("ij,ij->", self.nll, self.nll, dtype=np.float64)) / self.nll.size
        return self.ppl * math.sqrt(abs(mean_square - mean * mean) / max(self.nll.size - 1, 1))

    @property
    def chunk_ppl(self) -> list[float]:
        return [_exp(float(mean)) for mean in self.nll.mean(axis=1, dtype=np.float64)]

    def first_nonfinite(self) -> tuple[int, int] | None:
        """The chunk and position of the first token with a NaN or an infinity."""
        chunks, tokens = np.nonzero(~np.isfinite(self.nll))
        return (int(chunks[0]), self.first_position + int(tokens[0])) if chunks.size else None


@dataclass(frozen=True)
class Differences:
    """Arrays are [chunk, scored token], in nats."""

    first_position: int
    nll: Array
    entropy: Array
    distance: Array  # root mean square change in log-probability, over the top tokens and the true one

    @property
    def windows(self) -> Array:
        """The mean distance over each run of WINDOW tokens."""
        size = min(WINDOW, self.distance.shape[1])
        sums = np.pad(self.distance, ((0, 0), (1, 0))).cumsum(axis=1)
        return np.asarray((sums[:, size:] - sums[:, :-size]) / size)


class TraceBuilder:
    """Copies parts into place as they arrive, so that a long trace is never held twice."""

    def __init__(self, chunks: int) -> None:
        self.parts = 0
        self._chunks, self._first_position = chunks, 0
        self._digests: list[str] = []
        self._arrays: dict[str, Array] = {}

    def add(self, part: Trace) -> None:
        for name, array in part.arrays().items():
            if name not in self._arrays:
                self._arrays[name] = np.empty((self._chunks, *array.shape[1:]), array.dtype)
            self._arrays[name][len(self._digests) : len(self._digests) + len(array)] = array
        self._digests += part.digests
        self._first_position = part.first_position
        self.parts += 1

    def trace(self) -> Trace:
        return Trace(self._first_position, tuple(self._digests), **self._arrays)
