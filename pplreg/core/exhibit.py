"""One way to see a failure without pplreg, with what it gave when it was run."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Exhibit:
    title: str
    commands: Sequence[str]
    rows: Sequence[tuple[str, str]]  # what was run, and what it gave
    remark: str = ""
