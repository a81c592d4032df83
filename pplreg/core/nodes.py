"""The ops of a graph, and their errors."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Node:
    """One op of the graph. `key` finds the same op in another run, build or backend."""

    key: str
    op: str
    tensor: str
    layer: int | None
    weight_type: str | None
    input_types: tuple[str, ...]
    shape: tuple[int, ...]
    backend: str
    masks: bool  # its output is a mask, or has one added
    layout: str  # its op, the count of its inputs, and its parameters
    reads_previous: bool  # it takes the output of the op just before, so the two could be fused

    @property
    def has_parameters(self) -> bool:
        return not self.layout.endswith(" ")


@dataclass(frozen=True)
class NodeError:
    """How an op's output differs from the reference's, relative to the size of the latter."""

    overall: float
    worst_row: float
    gain: float  # the part of the error that is a plain scaling
    rows: tuple[int, int]  # the first and last that are wrong
    columns: tuple[int, int]
    count: int
