"""What an audit asks for, and what it measures: the error of ops against exact arithmetic."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from pplreg.core.nodes import Node

# Where an error lies: everywhere as scatter or as a scaling, or in some part of the output.
ErrorPattern = Literal["size", "gain", "row", "column", "tile", "value"]


@dataclass(frozen=True)
class Sample:
    """How much of a run is audited. Nodes of one kind have the same op, types, shapes and parameters."""

    each_kind: int
    effort: int  # multiplies the rows, heads and experts that are taken of one node
    ops: tuple[str, ...] = ()  # if any are named, only stretches that hold one of them

    @property
    def only_lists(self) -> bool:
        return not self.each_kind


QUICK, THOROUGH, LISTING = Sample(1, 1), Sample(32, 4), Sample(0, 0)


@dataclass(frozen=True)
class Rounding:
    """A product's error, in units of what the usual rounding of its activations gives on the same inputs."""

    size: float
    unexplained: float  # what is left of it once the error of `method`, which fits best, is taken off
    method: str
    freedom: float  # how many independent values it was measured on


class KnownRounding(NamedTuple):
    """What a baseline keeps of the rounding of a group of products."""

    size: float
    method: str


@dataclass(frozen=True)
class Deviation:
    """How one output differs from the exact one."""

    error: float  # relative to its size
    gain: float
    excess: float  # the error as a multiple of its limit; no sound kernel is over 1
    symptom: ErrorPattern
    rows: tuple[int, int] | None = None  # the first and last that stand out
    columns: tuple[int, int] | None = None
    rounding: Rounding | None = None


@dataclass(frozen=True)
class Reading:
    nodes: tuple[Node, ...]  # they ran with no stop between them; the last one's output was measured
    deviation: Deviation
    group: str  # readings with the same one take the same kernel, as far as can be told
    fused: bool = False  # its nodes are sound when they run apart


@dataclass(frozen=True)
class Growth:
    """A group of products that errs more than the reference's did. Sizes are as in `Rounding`."""

    worst: Reading
    before: float
    now: float


@dataclass(frozen=True)
class Audit:
    readings: list[Reading] = field(default_factory=list)
    unjudged: list[str] = field(default_factory=list)  # ops that ran, of which no node could be judged
    layouts: list[str] = field(default_factory=list)  # of all nodes, in a listing
    nodes: int = 0
