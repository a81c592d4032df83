"""Exact KL divergence between two models, through a scratch file that holds a few chunks of logits."""

from functools import lru_cache
from pathlib import Path

import numpy as np

from pplreg.core.trace import Array
from pplreg.engine.child.library import Figures


@lru_cache(maxsize=2)
def _mapped(path: Path) -> Array:
    """It stays mapped, as faulting its pages in again would take longer than comparing them."""
    return np.asarray(np.memmap(path, np.float32, "r+"))


class LogitExchange:
    """Has the reducer save each row of logits, or compare it with the saved one, while it is in the cache."""

    def __init__(self, path: Path, saving: bool, chunks: int, outputs: int, vocabulary: int) -> None:
        self.saved = _mapped(path)[: chunks * outputs * (vocabulary + 1)].reshape(chunks, -1)
        self._saving, self.divergence = saving, np.zeros((chunks, outputs), np.float32)

    def join(self, figures: Figures, chunks: range) -> None:
        figures.saved = self.saved[chunks.start].ctypes.data
        figures.divergence = None if self._saving else self.divergence[chunks.start].ctypes.data
