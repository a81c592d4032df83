"""What one run of a case gave, token by token."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

TOP_TOKENS = 5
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
    probe_ids: Array | None = None  # the reference's top tokens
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
