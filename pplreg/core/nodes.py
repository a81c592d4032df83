"""The ops of a graph, and the parts of their outputs."""

from dataclasses import dataclass, field

import numpy as np

from pplreg.core.trace import Array


@dataclass(frozen=True)
class Node:
    """One op of the graph. `key` finds the same op in another run, build or backend."""

    key: str
    op: str
    tensor: str
    layer: int | None
    weight_type: str | None
    shape: tuple[int, ...]
    backend: str
    layout: str  # its op, the count of its inputs, and its parameters
    position: tuple[int, int] = field(default=(0, 0), compare=False)  # its call, and its place in that call

    @property
    def sizes(self) -> tuple[int, ...]:
        """Its shape, without the ones at the end."""
        return self.shape[: max((at + 1 for at, size in enumerate(self.shape) if size > 1), default=1)]

    @property
    def has_parameters(self) -> bool:
        return not self.layout.endswith(" ")


@dataclass(frozen=True)
class Patch:
    """Some values of an op's output."""

    rows: tuple[int, int]  # the first and the last
    columns: tuple[int, int]
    count: int


def patch_of(marked: Array) -> Patch | None:
    """Of a mask of [row, column]."""
    rows, columns = np.flatnonzero(marked.any(axis=1)), np.flatnonzero(marked.any(axis=0))
    if not rows.size:
        return None
    return Patch((int(rows[0]), int(rows[-1])), (int(columns[0]), int(columns[-1])), int(marked.sum()))
