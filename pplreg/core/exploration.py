"""What a search among generated cases tried, and what it found."""

from pydantic import Field

from pplreg.core.records import Record


class Discovery(Record):
    """One cause of failures. Its smallest case is among the result's cases."""

    case: str
    cause: str
    trigger: str  # what that case has beyond a plain one
    failures: int = 1  # how many draws had this cause
    seconds: float = 0  # into the search, when the first of them failed
    suite: str  # the files that were written
    report: str


class Exploration(Record):
    seed: int
    seconds: float = 0
    judged: int = 0
    refused: int = 0  # by the engine, cleanly
    undecided: int = 0  # too noisy to judge, or failing only once
    left_over: int = 0  # failures that were still waiting when a search with a finding ended
    older: int = 0  # failures that the --against engine has too
    ops: list[str] = Field(default_factory=list)  # with their weight types
    architectures: list[str] = Field(default_factory=list)
    discoveries: list[Discovery] = Field(default_factory=list)
