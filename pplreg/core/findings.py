"""What checks find. A finding holds figures: `judge.decide` gives it a verdict, and `report` its words."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal

from pplreg.core.audit import Audit, Growth, Reading
from pplreg.core.baseline import Baseline
from pplreg.core.case import TwinKind
from pplreg.core.records import Identity, NoiseFloor, Provenance
from pplreg.core.result import CorpusSource, Measure, Reruns, WorstToken
from pplreg.core.runs import RunFailure
from pplreg.core.trace import Differences, Trace


class Kind(Enum):
    # Failed.
    CRASH = auto()
    HANG = auto()
    NONFINITE = auto()
    VARIANCE = auto()
    BEYOND_TOLERANCE = auto()
    ERROR_GREW = auto()
    WRONG_OP = auto()
    DISAGREEMENT = auto()
    FLOOR_TOO_HIGH = auto()
    # Not measured.
    ERROR = auto()
    TOO_NOISY = auto()
    LIMIT_TOO_WIDE = auto()
    BASELINE_UNUSABLE = auto()
    NO_BASELINE = auto()
    NO_BASELINE_HERE = auto()
    NO_BASELINE_YET = auto()
    SKIPPED = auto()
    # Passed, though a policy may ask for more.
    OTHER_BACKEND = auto()
    OTHER_VARIABLES = auto()
    LEFT_THE_GPU = auto()
    NOT_AUDITED = auto()
    MORE_EXACT = auto()
    ROUNDING = auto()
    ROUNDING_ACROSS_PLATFORMS = auto()
    SAME_BITS = auto()
    TWIN_AGREES = auto()
    NOTHING_WRONG = auto()


# A baseline is missing through no fault of the user's, so every twin stands in for it.
TWINS_MUST_DO = (Kind.NO_BASELINE_HERE, Kind.NO_BASELINE_YET)
_CLEAR_MOVE = 1.1


@dataclass(frozen=True)
class Twin:
    """Another way to compute a case, which must agree with it."""

    kind: TwinKind
    case_side: str  # what to call each side, as "flash attention on"
    twin_side: str


@dataclass(frozen=True, kw_only=True)
class Finding:
    twin: Twin | None = None  # set where it concerns a twin, not the case's own run
    older: bool = False  # the --against engine has the same fault

    @property
    def kind(self) -> Kind:
        return Kind.NOTHING_WRONG


# Each planned check, with what it found.
Findings = Mapping[str, Sequence[Finding]]


@dataclass(frozen=True)
class NotApplicable(Finding):
    """The check has nothing to look at in this case."""


@dataclass(frozen=True)
class Skipped(Finding):
    requires: str
    cause: str = ""

    @property
    def kind(self) -> Kind:
        return Kind.SKIPPED


@dataclass(frozen=True)
class Interrupted(Finding):
    failure: RunFailure

    @property
    def kind(self) -> Kind:
        return {"crashed": Kind.CRASH, "hung": Kind.HANG}.get(self.failure.kind, Kind.ERROR)


@dataclass(frozen=True)
class Scored(Finding):
    """The case's own run, beside the baseline that it is held against."""

    trace: Trace
    corpus: str | None = None
    corpus_source: CorpusSource | None = None
    identity: Identity | None = None
    provenance: Provenance | None = None
    tokens_per_second: float | None = None
    traits: Sequence[str] = ()
    baseline_trace: Trace | None = None
    baseline: Baseline | None = None

    @property
    def kind(self) -> Kind:
        return Kind.NONFINITE if self.trace.first_nonfinite() else Kind.NOTHING_WRONG


@dataclass(frozen=True)
class Nonfinite(Finding):
    where: Literal["rerun", "twin", "node"]

    @property
    def kind(self) -> Kind:
        return Kind.NONFINITE


@dataclass(frozen=True)
class Reran(Finding):
    reruns: Reruns
    allowed: float | None  # nats of scatter

    @property
    def kind(self) -> Kind:
        tolerated = self.allowed and self.reruns.scatter is not None and self.reruns.scatter <= self.allowed
        return Kind.VARIANCE if self.reruns.differing and not tolerated else Kind.NOTHING_WRONG


@dataclass(frozen=True)
class Hunted(Reran):
    """Many passes, which stand in for a comparison with a baseline."""

    @property
    def kind(self) -> Kind:
        if super().kind is Kind.VARIANCE:
            return Kind.VARIANCE
        return Kind.ROUNDING if self.reruns.differing else Kind.SAME_BITS


@dataclass(frozen=True)
class NoBaseline(Finding):
    reason: Literal[
        "missing", "other-inputs", "other-bytes", "gpu-only", "newer", "unreadable", "against-fails"
    ]
    place: str = ""  # where it was looked for, or the name of the --against engine
    error: str = ""
    differences: Mapping[str, tuple[object, object]] | None = None  # then and now
    cause: Finding | None = None  # what the --against engine did
    floor: NoiseFloor | None = None  # of the baseline that does not quite fit

    @property
    def kind(self) -> Kind:
        if self.reason == "newer":
            return Kind.NO_BASELINE_YET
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
    wrong: Sequence[Reading]
    unjudged: Sequence[str]
    # Beside a reference of the same platform, by group: the method, or the error, then and now.
    grown: Sequence[Growth] = ()
    new_methods: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    more_exact: Mapping[str, tuple[float, float]] = field(default_factory=dict)

    @property
    def judged(self) -> list[Reading]:
        return [
            each
            for each in self.audit.readings
            if not any(node.op in self.unjudged for node in each.nodes) or each in self.wrong
        ]

    @property
    def kind(self) -> Kind:
        return Kind.WRONG_OP if self.wrong else Kind.ERROR_GREW if self.grown else Kind.NOTHING_WRONG


@dataclass(frozen=True)
class NotAudited(Finding):
    cause: str
    by_design: bool = False

    @property
    def kind(self) -> Kind:
        return Kind.NOTHING_WRONG if self.by_design else Kind.NOT_AUDITED


@dataclass(frozen=True)
class BaselineCompared(Finding):
    compared: Compared | None  # None for the same bits, where no floor was at hand
    cross_platform: bool = False
    worst_tokens: Sequence[WorstToken] = ()
    control: Control | None = None
    gain: Audited | None = None  # set where it is nearer to exact than the --against engine

    @property
    def kind(self) -> Kind:
        if self.compared is None or self.compared.same_bits:
            return Kind.SAME_BITS
        if self.gain:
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

    @property
    def kind(self) -> Kind:
        if self.compared and self.compared.undecided:
            return Kind.TOO_NOISY
        return Kind.DISAGREEMENT if self.compared and self.compared.failed else Kind.TWIN_AGREES


@dataclass(frozen=True)
class TwinLeftOut(Finding):
    """The model or the engine does not have that path."""

    cause: str


@dataclass(frozen=True)
class Calibrated(Finding):
    floor: NoiseFloor | None  # None where a perturbation changed no bit, or gave a NaN
    ceiling: float  # nats
    ceiling_is_known: bool  # it holds for this backend, or the case sets it
    nonfinite: bool = False
    vouched: bool = False  # its ops are sound, so a floor over the ceiling is the model's own

    @property
    def kind(self) -> Kind:
        if self.floor is None:
            return Kind.FLOOR_TOO_HIGH if self.nonfinite else Kind.ERROR
        if self.floor.scatter > self.ceiling and not self.vouched:
            return Kind.FLOOR_TOO_HIGH if self.ceiling_is_known else Kind.TOO_NOISY
        return Kind.NOTHING_WRONG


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
class OpDiffers(Finding):
    """Seen by `locate`, which can find what the logits did not show."""

    other: str

    @property
    def kind(self) -> Kind:
        return Kind.DISAGREEMENT


@dataclass(frozen=True)
class PassesVaried(Finding):
    """Seen by `locate`, which reruns more often than `check`."""

    @property
    def kind(self) -> Kind:
        return Kind.VARIANCE
