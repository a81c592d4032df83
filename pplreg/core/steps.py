"""What a script is made of: calls that decode tokens, and edits of the cache between them."""

from dataclasses import dataclass
from enum import Flag, auto
from typing import Literal

EVERY = -1  # as a sequence, all of them; as a position, no bound

# Where a state is kept. A partial one holds only what cannot be had back by dropping positions.
Form = Literal["memory", "file", "device", "partial"]


class CacheCan(Flag):
    """What only some kinds of cache can do."""

    SHIFT = auto()
    REWIND = auto()  # drop the last few tokens of a sequence
    RANGES = auto()  # act on any range of positions, as a cache with no recurrent state can


EVERYTHING = ~CacheCan(0)


@dataclass(frozen=True)
class Span:
    """Some tokens of one chunk, for one sequence."""

    chunk: int  # within the batch
    tokens: range
    sequence: int
    offset: int = 0  # added to their positions
    decoy: bool = False  # other tokens stand in their place, and are not scored

    def scored(self, first: int) -> range:
        return range(0) if self.decoy else range(max(self.tokens.start, first), self.tokens.stop)


Call = tuple[Span, ...]


@dataclass(frozen=True)
class Edit:
    """One call of llama.cpp's memory API.

    The argument is the distance to `shift`, the divisor to `divide` by, the sequence to `copy` or `load`
    from, whether to `clear` the data too, or the last position to `confirm`.
    """

    action: Literal["drop", "keep", "clear", "shift", "divide", "copy", "save", "load", "confirm"]
    sequence: int = EVERY
    argument: int = 0
    start: int = EVERY
    stop: int = EVERY
    form: Form = "memory"


Step = Call | Edit
