"""One op with its operands. There are always four axes, in numpy's order: ggml's last comes first."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pplreg.core.backends import NO_WAYS, Rounds
from pplreg.core.trace import Array


def _widened(stored: Array) -> Array:
    return stored.astype(np.int64 if stored.dtype.kind == "i" else np.float64)


@dataclass(frozen=True)
class Operand:
    """Only the rows that are asked for are decoded, as the whole may be a large matrix of weights."""

    type: str
    shape: tuple[int, ...]
    stored: Array  # its last axis holds a row's values, or the bytes of its blocks
    decode: Callable[[Array], Array] = _widened

    @staticmethod
    def of(values: Array, type_name: str = "f32") -> "Operand":
        values = np.array(values, ndmin=4, copy=None)
        return Operand(type_name, values.shape, values)

    def __getitem__(self, rows: Any) -> Array:
        return self.decode(self.stored[rows])


@dataclass(frozen=True)
class Call:
    op: str
    sources: tuple[Operand | None, ...]
    parameters: bytes
    shape: tuple[int, ...]  # of the output
    type: str = "f32"
    rounds: Rounds = NO_WAYS  # of the device that ran it
    effort: int = 1  # multiplies the part of a large op that is computed
    kept: dict[str, Any] = field(default_factory=dict, init=False, compare=False)  # results, for reuse

    def operand(self, at: int) -> Operand:
        source = self.sources[at]
        assert source is not None
        return source

    def __getitem__(self, at: int) -> Array:
        return self.operand(at)[...]

    def optional(self, at: int) -> Array | None:
        return self[at] if at < len(self.sources) and self.sources[at] else None

    @property
    def integers(self) -> list[int]:
        return list(map(int, np.frombuffer(self.parameters, np.int32)))

    @property
    def reals(self) -> list[float]:
        return list(map(float, np.frombuffer(self.parameters, np.float32)))


def tiled(values: Array, shape: tuple[int, ...]) -> Array:
    """ggml's broadcast, which repeats a whole tensor wherever its size divides the other's."""
    return np.tile(values, [wanted // size for wanted, size in zip(shape, values.shape, strict=True)])


def spread(count: int, affordable: int, edge: int = 1) -> Array:
    """About `affordable` of `count` indices, and `edge` more at either end, where the partial tiles are."""
    indices = np.arange(count)
    if count <= affordable + 2 * edge:
        return indices
    # An odd stride meets every position within a tile.
    return np.union1d(indices[:: count // max(affordable, 1) | 1], [indices[:edge], indices[-edge:]])
