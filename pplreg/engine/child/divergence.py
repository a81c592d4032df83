"""Exact KL divergence between two models, through a scratch file that holds a few chunks of logits."""

from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path

import numpy as np

from pplreg.core.trace import Array
from pplreg.engine.child.library import Library


@lru_cache(maxsize=2)
def _mapped(path: Path) -> Array:
    """It stays mapped, as faulting its pages in again would take longer than comparing them."""
    return np.asarray(np.memmap(path, np.float32, "r+"))


class LogitExchange:
    """A tap that saves logits, or compares them with the saved ones, one row at a time."""

    def __init__(
        self, library: Library, path: Path, saving: bool, shape: tuple[int, int], threads: int
    ) -> None:
        self._reducer, self._file, self._saving, self._threads = (
            library.reducer,
            _mapped(path),
            saving,
            threads,
        )
        self.divergence = np.zeros(shape, np.float32)

    def __call__(self, chunks: range, slots: Array, logits: Array) -> None:
        slots, size = slots + chunks.start * self.divergence.shape[1], logits.shape[1]

        def exchange(rows: Array) -> None:
            for row in rows:
                saved = self._file[slots[row] * size :][:size]
                if self._saving:
                    saved[:] = logits[row]
                else:
                    pair = (saved.ctypes.data, logits[row].ctypes.data)
                    self.divergence.flat[slots[row]] = self._reducer.pr_divergence(*pair, saved.size)

        with ThreadPoolExecutor(self._threads) as pool:
            list(pool.map(exchange, np.array_split(np.arange(slots.size), self._threads)))
