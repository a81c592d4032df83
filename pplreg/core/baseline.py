"""The accepted run of a case."""

from collections.abc import Mapping
from dataclasses import dataclass

from pplreg.core.audit import KnownRounding
from pplreg.core.records import Identity, NoiseFloor, Provenance
from pplreg.core.trace import Trace


@dataclass(frozen=True)
class Baseline:
    case: str
    corpus: str
    identity: Identity
    provenance: Provenance
    floor: NoiseFloor | None  # the run of an --against engine has none until one is needed
    trace: Trace
    tokens_per_second: float | None = None  # only of an --against engine
    roundings: Mapping[str, KnownRounding] | None = None  # by group of products; the first release kept none
