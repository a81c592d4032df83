"""What checks find. A finding holds figures: `judge.decide` gives it a verdict, and `report` its words."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Literal

import numpy as np

from pplreg.core.audit import Audit, Growth, Reading, Sample
from pplreg.core.baseline import Baseline
from pplreg.core.case import TwinKind
from pplreg.core.outcomes import Check, FailureKind, Outcome, Signature, Standing, State
from pplreg.core.records import Identity, NoiseFloor, Provenance
from pplreg.core.result import CorpusSource, Measure, Reruns, WorstToken
from pplreg.core.runs import Hazard, RunFailure
from pplreg.core.trace import Differences, Trace


class Kind(Enum):
    # Failed.
    CRASH = auto()
    HANG = auto()
    NONFINITE = auto()
    VARIANCE = auto()
    ABILITY_LOST = auto()
    BEYOND_TOLERANCE = auto()
    ERROR_GREW = auto()
    HAZARD = auto()
    WRONG_OP = auto()
    DISAGREEMENT = auto()
    FLOOR_TOO_HIGH = auto()
    # Not measured.
    ERROR = auto()
    DOUBTED_OP = auto()
    TOO_NOISY = auto()
    LIMIT_TOO_WIDE = auto()
    BASELINE_UNUSABLE = auto()
    NO_BASELINE = auto()
    NO_BASELINE_HERE = auto()
    JUDGED_BY_ITSELF = auto()
    SKIPPED = auto()
    # Passed, though a policy may ask for more.
    OTHER_BACKEND = auto()
    OTHER_VARIABLES = auto()
    LEFT_THE_GPU = auto()
    MORE_EXACT = auto()
    ROUNDING = auto()
    ROUNDING_ACROSS_PLATFORMS = auto()
    SAME_BITS = auto()
    TWIN_AGREES = auto()
    NOTHING_WRONG = auto()


# A baseline is missing through no fault of the user's, so every twin stands in for it.
TWINS_MUST_DO = (Kind.NO_BASELINE_HERE, Kind.JUDGED_BY_ITSELF)
_FAILURES: dict[FailureKind, tuple[Kind, ...]] = {
    "crash": (Kind.CRASH,),
    "hang": (Kind.HANG,),
    "nonfinite": (Kind.NONFINITE,),
    "variance": (Kind.VARIANCE,),
    "hazard": (Kind.HAZARD,),
    "wrong-op": (Kind.WRONG_OP, Kind.DOUBTED_OP),
    "change": (Kind.BEYOND_TOLERANCE, Kind.LIMIT_TOO_WIDE, Kind.ERROR_GREW),
    "disagreement": (Kind.DISAGREEMENT,),
    "noise": (Kind.FLOOR_TOO_HIGH, Kind.TOO_NOISY),
}
_CLEAR_MOVE = 1.1


@dataclass(frozen=True)
class Twin:
    """Another way to compute a case, which must agree with it."""

    kind: TwinKind
    case_side: str  # what to call each side, as "flash attention on"
    twin_side: str
    switch: str | None = None  # the variable, where a case has a twin for each of several

    @property
    def subject(self) -> str:
        return " ".join(filter(None, (self.kind, self.switch)))


@dataclass(frozen=True, kw_only=True)
class Finding:
    check: Check | None = None  # whose outcome it gives; that of a twin is the twin's
    twin: Twin | None = None
    standing: Standing | None = None
    excuse: str | None = None  # the reason that the registry or the suite gives for the failure

    @property
    def kind(self) -> Kind:
        return Kind.NOTHING_WRONG

    def _details(self) -> dict[str, Any]:
        """Of its signature, where it is a failure."""
        return {}

    @property
    def signature(self) -> Signature | None:
        kind = next((name for name, kinds in _FAILURES.items() if self.kind in kinds), None)
        return Signature.model_validate({"kind": kind, **self._details()}) if kind else None

    @property
    def outcome(self) -> Outcome | None:
        unmeasured = self.kind is Kind.ERROR
        return self._outcome("failed" if self.signature else "not-measured" if unmeasured else "sound")

    @property
    def is_noise(self) -> bool:
        """It may be a fault, or only a model that is too chaotic to judge."""
        return self.kind in (Kind.TOO_NOISY, Kind.LIMIT_TOO_WIDE, Kind.FLOOR_TOO_HIGH)

    def _outcome(self, state: State, **more: Any) -> Outcome | None:
        place = {"check": "twin", "subject": self.twin.subject} if self.twin else {"check": self.check}
        fields = {**place, "state": state, "signature": self.signature, "standing": self.standing, **more}
        return Outcome(**fields) if place["check"] else None


# Each planned check, with what it found.
Findings = Mapping[str, Sequence[Finding]]


def each_finding(findings: Findings) -> Iterator[Finding]:
    return (finding for found in findings.values() for finding in found)


@dataclass(frozen=True)
class NotApplicable(Finding):
    """The check has nothing to look at in this case."""


@dataclass(frozen=True)
class Skipped(Finding):
    """The case needs other hardware."""

    requires: str

    @property
    def kind(self) -> Kind:
        return Kind.SKIPPED


@dataclass(frozen=True)
class Interrupted(Finding):
    failure: RunFailure
    check: Check | None = field(default="run", kw_only=True)

    @property
    def kind(self) -> Kind:
        if self.standing == "skipped":
            return Kind.NOTHING_WRONG if self.twin else Kind.SKIPPED
        if self.standing == "lost":
            return Kind.ABILITY_LOST
        return {"crashed": Kind.CRASH, "hung": Kind.HANG}.get(self.failure.kind, Kind.ERROR)

    def _details(self) -> dict[str, Any]:
        assertion = self.failure.assertion
        return {"signal": self.failure.signal, "assertion": assertion and assertion.text}

    @property
    def outcome(self) -> Outcome | None:
        lack = self.failure.lack
        return self._outcome("unsupported", lack=lack) if lack else super().outcome


@dataclass(frozen=True)
class Inputs(Finding):
    """What the case was given, whether or not it ran."""

    corpus: str
    corpus_source: CorpusSource
    identity: Identity


@dataclass(frozen=True)
class Scored(Finding):
    """The case's own run, beside the baseline that it is held against."""

    trace: Trace
    provenance: Provenance | None = None
    tokens_per_second: float | None = None
    traits: Sequence[str] = ()
    check: Check | None = field(default="run", kw_only=True)
    baseline_trace: Trace | None = None
    baseline: Baseline | None = None

    @property
    def kind(self) -> Kind:
        return Kind.NONFINITE if self.trace.first_nonfinite() else Kind.NOTHING_WRONG


@dataclass(frozen=True)
class Nonfinite(Finding):
    where: Literal["rerun", "twin", "node", "divergence"]
    check: Check | None = field(default="run", kw_only=True)

    @property
    def kind(self) -> Kind:
        return Kind.NONFINITE


@dataclass(frozen=True)
class Reran(Finding):
    reruns: Reruns
    allowed: float | None  # nats of scatter
    check: Check | None = field(default="rerun", kw_only=True)

    @property
    def kind(self) -> Kind:
        tolerated = self.allowed and self.reruns.scatter is not None and self.reruns.scatter <= self.allowed
        return Kind.VARIANCE if self.reruns.differing and not tolerated else Kind.NOTHING_WRONG

    def _details(self) -> dict[str, Any]:
        return {"size": self.reruns.scatter}


@dataclass(frozen=True)
class Hunted(Reran):
    """Many passes, which stand in for a comparison with a baseline."""

    @property
    def kind(self) -> Kind:
        if super().kind is Kind.VARIANCE:
            return Kind.VARIANCE
        return Kind.ROUNDING if self.reruns.differing else Kind.SAME_BITS


Absence = Literal[
    "missing",
    "other-inputs",
    "other-bytes",
    "gpu-only",
    "optional",
    "expected-to-fail",
    "did-not-run",
    "unreadable",
    "against-fails",
]


@dataclass(frozen=True)
class NoBaseline(Finding):
    reason: Absence
    place: str = ""  # where it was looked for, or the name of the --against engine
    error: str = ""
    differences: Mapping[str, tuple[object, object]] | None = None  # then and now
    cause: Finding | None = None  # what the --against engine did
    floor: NoiseFloor | None = None  # of the baseline that does not quite fit

    @property
    def kind(self) -> Kind:
        if self.reason in ("optional", "expected-to-fail", "did-not-run"):
            return Kind.JUDGED_BY_ITSELF
        if self.reason in ("other-bytes", "gpu-only"):  # only because this is another machine
            return Kind.NO_BASELINE_HERE
        return Kind.NO_BASELINE if self.reason in ("missing", "other-inputs") else Kind.BASELINE_UNUSABLE


@dataclass(frozen=True)
class Fallback(Finding):
    """The baseline is not the one that was asked for."""

    used: Literal["shipped", "other-platform", "other-backend"]
    wanted: str
    found: str

    @property
    def kind(self) -> Kind:
        return Kind.OTHER_BACKEND if self.used == "other-backend" else Kind.NOTHING_WRONG


@dataclass(frozen=True)
class Avoided(Finding):
    """The case ran with variables that end a known fault."""

    reason: str
    variables: Mapping[str, str]


@dataclass(frozen=True)
class Compared:
    """Two traces under one noise floor."""

    measures: Sequence[Measure]
    change: Differences
    floor: NoiseFloor
    same_bits: bool
    meaningless: bool  # the limits would pass nearly anything
    would_catch: tuple[float, float]  # nine times in ten: a change in mean NLL, and added scatter, in nats
    untrusted_floor: float | None = None  # the engine's own, higher floor, under which it would pass

    @property
    def failed(self) -> bool:
        return not self.same_bits and any(measure.failed for measure in self.measures)

    @property
    def undecided(self) -> bool:
        return not self.same_bits and (self.untrusted_floor is not None if self.failed else self.meaningless)

    def measure(self, name: str) -> Measure:
        return next(measure for measure in self.measures if measure.name == name)


@dataclass(frozen=True)
class Control:
    """How far two traces are from the float32 control, in nats; or why there is none."""

    distances: tuple[float, float] | None = None
    both_off: bool = False
    chunk: int | None = None  # where only one was scored
    error: str | None = None

    @property
    def moved(self) -> Literal["toward", "away from", "neither toward nor away from"]:
        """The second trace, from the first."""
        before, after = self.distances or (0, 0)
        if after * _CLEAR_MOVE < before:
            return "toward"
        return "away from" if after > before * _CLEAR_MOVE else "neither toward nor away from"


@dataclass(frozen=True)
class Audited(Finding):
    """A sample of the run's ops, against exact arithmetic."""

    audit: Audit
    unjudged: Sequence[str]
    # Beside a reference of the same platform, by group: the method, or the error, then and now.
    new_methods: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    more_exact: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    errors_before: Mapping[str, float] = field(default_factory=dict)
    check: Check | None = field(default="ops", kw_only=True)

    @property
    def judged(self) -> list[Reading]:
        return [each for each in self.audit.readings if not any(n.op in self.unjudged for n in each.nodes)]


@dataclass(frozen=True)
class WrongOp(Finding):
    """The readings of one kind of op that are beyond their limits."""

    readings: Sequence[Reading]
    sample: Sample
    foreign: bool  # its parameters are unlike the bundled engine's, so it may mean something else
    older: bool = False  # that is because its engine is the older, so the doubt can be accepted as a failure
    check: Check | None = field(default="ops", kw_only=True)

    @property
    def kind(self) -> Kind:
        return Kind.DOUBTED_OP if self.foreign else Kind.WRONG_OP

    def _details(self) -> dict[str, Any]:
        worst = max(self.readings, key=lambda each: each.deviation.excess)
        return {"size": worst.deviation.excess, "op": " + ".join(node.op for node in worst.nodes)}

    @property
    def outcome(self) -> Outcome | None:
        return self._outcome(
            "not-measured" if self.foreign and not self.older else "failed", subject=self.readings[0].group
        )


@dataclass(frozen=True)
class ErrorGrew(Finding):
    growth: Growth
    check: Check | None = field(default="baseline", kw_only=True)

    @property
    def kind(self) -> Kind:
        return Kind.ERROR_GREW

    def _details(self) -> dict[str, Any]:
        return {"op": self.growth.worst.nodes[-1].op}


@dataclass(frozen=True)
class Sanitized(Finding):
    check: Check | None = field(default="sanitizer", kw_only=True)


@dataclass(frozen=True)
class Hazardous(Finding):
    hazard: Hazard
    check: Check | None = field(default="sanitizer", kw_only=True)

    @property
    def kind(self) -> Kind:
        return Kind.HAZARD

    def _details(self) -> dict[str, Any]:
        return {"assertion": f"{self.hazard.what} in {self.hazard.kernel}"}

    @property
    def outcome(self) -> Outcome | None:
        return self._outcome("failed", subject=f"{self.hazard.tool} {self.hazard.kernel}")


@dataclass(frozen=True)
class NotAudited(Finding):
    """No device holds a whole operand under a split by tensor."""


@dataclass(frozen=True)
class BaselineCompared(Finding):
    compared: Compared | None  # None for the same bits, where no floor was at hand
    cross_platform: bool = False
    worst_tokens: Sequence[WorstToken] = ()
    control: Control | None = None
    gain: Audited | None = None  # set where it is nearer to exact than the --against engine
    check: Check | None = field(default="baseline", kw_only=True)

    @property
    def kind(self) -> Kind:
        if self.compared is None or self.compared.same_bits:
            return Kind.SAME_BITS
        if self.gain or self.standing == "mended":
            return Kind.MORE_EXACT
        if self.compared.undecided:
            return Kind.LIMIT_TOO_WIDE
        if self.compared.failed:
            return Kind.BEYOND_TOLERANCE
        return Kind.ROUNDING_ACROSS_PLATFORMS if self.cross_platform else Kind.ROUNDING


@dataclass(frozen=True)
class TwinCompared(Finding):
    trace: Trace  # the twin's
    compared: Compared | None  # None where equal bits left nothing to measure
    control: Control | None = None
    wrong_ops: Sequence[WrongOp] = ()  # of the twin's run

    @property
    def kind(self) -> Kind:
        if self.compared and self.compared.undecided:
            return Kind.TOO_NOISY
        return Kind.DISAGREEMENT if self.compared and self.compared.failed else Kind.TWIN_AGREES

    def _details(self) -> dict[str, Any]:
        assert self.compared is not None
        return {"kind": "disagreement", "size": np.sqrt(np.square(self.compared.change.distance).mean())}


@dataclass(frozen=True)
class BitsDiffer(Finding):
    """A twin runs the very same kernels on the same inputs, and yet gives other bits."""

    reruns: Reruns

    @property
    def kind(self) -> Kind:
        return Kind.DISAGREEMENT

    def _details(self) -> dict[str, Any]:
        return {"size": self.reruns.scatter}


@dataclass(frozen=True)
class OverLimit(Finding):
    """A figure of `compare` is beyond the limit that the user set."""

    name: str
    figure: float
    limit: float

    @property
    def kind(self) -> Kind:
        return Kind.BEYOND_TOLERANCE


@dataclass(frozen=True)
class Calibrated(Finding):
    floor: NoiseFloor | None  # None where a perturbation changed no bit, or gave a NaN
    ceiling: float  # nats
    ceiling_is_known: bool  # it holds for this backend, or the case sets it
    nonfinite: bool = False
    vouched: bool = False  # its ops are sound, so a floor over the ceiling is the model's own
    check: Check | None = field(default="floor", kw_only=True)

    @property
    def kind(self) -> Kind:
        if self.floor is None:
            return Kind.FLOOR_TOO_HIGH if self.nonfinite else Kind.ERROR
        if self.floor.scatter > self.ceiling and not self.vouched:
            return Kind.FLOOR_TOO_HIGH if self.ceiling_is_known else Kind.TOO_NOISY
        return Kind.NOTHING_WRONG

    def _details(self) -> dict[str, Any]:
        return {"size": self.floor.scatter} if self.floor else {"kind": "nonfinite"}


@dataclass(frozen=True)
class Variables(Finding):
    differing: Mapping[str, tuple[str | None, str | None]]  # the baseline's value, and this run's
    matter: bool  # the engine may read one of those
    on_both_sides: Mapping[str, str]  # exported under --against

    @property
    def kind(self) -> Kind:
        return Kind.OTHER_VARIABLES if self.matter else Kind.NOTHING_WRONG


@dataclass(frozen=True)
class Offloaded(Finding):
    left_on_cpu: Sequence[str]  # "matmuls", "attention"
    heavy_ops_on_cpu: Sequence[str]
    newly_on_cpu: Sequence[str]

    @property
    def kind(self) -> Kind:
        return Kind.LEFT_THE_GPU if self.newly_on_cpu else Kind.NOTHING_WRONG


@dataclass(frozen=True)
class PassesNow(Finding):
    """The failure that the suite declares had its chance, and did not show."""

    reason: str


@dataclass(frozen=True)
class PassesVaried(Finding):
    """Seen by `locate`, which reruns more often than `check`."""

    check: Check | None = field(default="rerun", kw_only=True)

    @property
    def kind(self) -> Kind:
        return Kind.VARIANCE
