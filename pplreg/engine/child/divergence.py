"""Exact KL divergence between two models, through a scratch file that holds a few chunks of logits."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from pplreg.core.trace import Array
from pplreg.engine.child.library import Library


class LogitExchange:
    """A tap that saves logits, or compares them with the saved ones, one row at a time."""

    def __init__(
        self, library: Library, path: Path, saving: bool, shape: tuple[int, int], threads: int
    ) -> None:
        self._reducer, self._path, self._saving, self._threads = library.reducer, path, saving, threads
        self.divergence = np.zeros(shape)

    def __call__(self, chunks: range, slots: Array, logits: Array) -> None:
        slots = slots + chunks.start * self.divergence.shape[1]
        with self._path.open("r+b", buffering=0) as file, ThreadPoolExecutor(self._threads) as pool:

            def exchange(rows: Array) -> None:
                saved = np.empty(logits.shape[1], np.float32)
                for row in rows:
                    offset = int(slots[row]) * saved.nbytes
                    if self._saving:
                        if os.pwrite(file.fileno(), logits[row].data, offset) != saved.nbytes:
                            raise OSError(f"the disk that holds {self._path} is full")
                    else:
                        os.preadv(file.fileno(), [saved.data], offset)
                        self.divergence.flat[slots[row]] = self._reducer.pr_divergence(
                            saved.ctypes.data, logits[row].ctypes.data, saved.size
                        )

            list(pool.map(exchange, np.array_split(np.arange(slots.size), self._threads)))
