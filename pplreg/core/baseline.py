"""What a case is held against: its outcomes on trusted code and, if it ran soundly there, that run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pplreg.core.audit import KnownRounding
from pplreg.core.outcomes import Outcome
from pplreg.core.records import Identity, NoiseFloor, Provenance, Setup
from pplreg.core.trace import Trace


@dataclass(frozen=True)
class Baseline:
    provenance: Provenance
    floor: NoiseFloor | None  # an --against engine with the same bits needs none
    trace: Trace
    tokens_per_second: float | None = None  # only of an --against engine
    roundings: Mapping[str, KnownRounding] | None = None  # by group of products


@dataclass(frozen=True)
class Reference:
    case: str
    corpus: str
    identity: Identity
    setup: Setup
    outcomes: Sequence[Outcome]
    baseline: Baseline | None
