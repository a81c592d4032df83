"""A run's verdicts and traces: the one object behind every report, and the exit code."""

import base64
from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime
from enum import StrEnum
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PlainSerializer, PlainValidator, model_validator

from pplreg.core import offload, trace_codec
from pplreg.core.audit import KnownRounding
from pplreg.core.case import TwinKind
from pplreg.core.changes import Changes
from pplreg.core.divergence import Divergence
from pplreg.core.errors import UsageError
from pplreg.core.exploration import Exploration
from pplreg.core.outcomes import Outcome, hides_the_case
from pplreg.core.records import EngineInfo, Identity, NoiseFloor, Provenance, Record, later
from pplreg.core.speed import Speed
from pplreg.core.trace import Trace

FORMAT = 2
PASS, FAIL, USAGE, UNMEASURED, INTERRUPTED = 0, 1, 2, 125, 130
_RAISED = ((UsageError, USAGE), (KeyboardInterrupt, INTERRUPTED), (BrokenPipeError, 141))
_JUDGING = ("check", "refresh", "variance", "locate", "explore")


class Verdict(StrEnum):
    IDENTICAL = "identical"
    EQUIVALENT = "equivalent"
    SKIPPED = "skipped"
    REGRESSED = "regressed"
    INCONSISTENT = "inconsistent"
    NONDETERMINISTIC = "nondeterministic"
    NONFINITE = "nonfinite"
    CRASHED = "crashed"
    HUNG = "hung"
    INCOMPARABLE = "incomparable"
    ERROR = "error"

    @property
    def exit_code(self) -> int:
        return exit_code(self)


def _to_trace(value: Any) -> Trace:
    return (
        value if isinstance(value, Trace) else trace_codec.decode(base64.b64decode(str(value), validate=True))
    )


StoredTrace = Annotated[
    Trace,
    PlainValidator(_to_trace),
    PlainSerializer(lambda trace: base64.b64encode(trace_codec.encode(trace)).decode(), return_type=str),
]


class Chunk(Record):
    ppl: float | None  # None where it is not finite
    baseline_ppl: float | None = None
    digest: str


class Measure(Record):
    """One test against the noise floor. It fails when abs(value) is over the limit."""

    name: Literal["scatter", "total", "sharpness", "chunk", "window", "token"]
    value: float  # total and chunk: change in mean NLL; sharpness: in entropy; others: times the floor
    limit: float

    @property
    def failed(self) -> bool:
        return abs(self.value) > self.limit


class Comparison(Record):
    measures: list[Measure]  # empty for the same bits
    evidence: list[str]
    chunk_limit: float  # of the change in one chunk's mean NLL; 0 where equal bits needed no floor

    @property
    def failed(self) -> bool:
        return any(measure.failed for measure in self.measures)


class Parity(Record):
    """The case against a twin that must agree with it."""

    twin: TwinKind
    comparison: Comparison
    trace: StoredTrace | None = None  # the twin's
    floor: NoiseFloor | None = None
    control: str | None = None
    at_fault: Literal["case", "twin", "both"] | None = None
    switch: str | None = later()  # the variable that a twin of the kind `switches` sets


class Variant(Record):
    """The bits that some passes gave."""

    digest: str
    count: int
    threads: int
    ppl: float | None
    trace: StoredTrace | None = None  # kept for the odd ones


Condition = Literal["alone", "new-context", "beside-a-process", "after-a-model"]


class Reruns(Record):
    """Passes over identical input."""

    passes: int
    processes: int
    differing: int = 0
    hangs: int = 0
    crashes: int = 0
    outcomes: list[Variant] = Field(default_factory=list)
    pattern: Literal["race", "per-process", "first-pass", "state-leak"] | None = None
    first_chunk: int | None = None  # counted from 1
    first_position: int | None = None
    scatter: float | None = None  # nats, in the pass that differed most
    conditions: dict[Condition, tuple[int, int]] | None = (
        later()
    )  # of a hunt: passes, and those that differed


class WorstToken(Record):
    chunk: int  # counted from 1
    position: int
    before: str
    token: str
    nll: float
    baseline_nll: float
    distance: float


class CorpusSource(Record):
    declared: str  # the corpus that the suite names, which -f or a fallback may have replaced
    digest: str  # of the text that was scored


class Culprit(Record):
    op: str
    tensor: str
    layer: int | None
    weight_type: str | None
    shape: list[int]
    backend: str
    finding: str
    error: float | None = None  # relative to the reference's output
    times_rounding: float | None = None
    layers: list[int] = Field(default_factory=list)  # all where this op is wrong
    rows: tuple[int, int] | None = None
    columns: tuple[int, int] | None = None
    cases: list[str] | None = later()  # the failing cases that show it, in a check


class OpFigures(Record):
    """The relative error of one kind of op against float64, in the root mean square of its audited nodes."""

    error: float
    before: float | None = None  # on the --against engine
    shapes: list[list[int]]


class OpsAudit(Record):
    """A sample of the case's ops, against exact arithmetic."""

    nodes: int
    times_rounding: float  # the largest error, as a share of what sound kernels may show
    unjudged: list[str]  # ops with no reference that fits
    roundings: dict[str, KnownRounding] | None = later()  # for a baseline
    ops: dict[str, OpFigures] | None = later()


class CaseResult(Record):
    id: str
    verdict: Verdict | None = None  # `score` gives none
    ppl: float | None = None
    ppl_error: float | None = None
    baseline_ppl: float | None = None
    chunks: list[Chunk] = Field(default_factory=list)
    outcomes: list[Outcome] = Field(default_factory=list)
    evidence: list[str] = Field(default_factory=list)
    warnings: list[str] = Field(default_factory=list)
    next_command: str | None = None
    failed_chunk: int | None = None  # counted from 1: the first being scored at a crash or a hang
    log: list[str] = Field(default_factory=list)  # the end of the engine's, after a crash or a hang
    traits: list[str] = Field(default_factory=list)
    corpus: str | None = None
    tokens_per_second: float | None = None
    baseline_tokens_per_second: float | None = None  # with --against
    comparison: Comparison | None = None
    parity: list[Parity] = Field(default_factory=list)
    reruns: Reruns | None = None
    worst_tokens: list[WorstToken] = Field(default_factory=list)
    fallbacks: list[str] = Field(default_factory=list)  # ops that have newly left the GPU
    identity: Identity | None = None
    provenance: Provenance | None = None
    baseline_provenance: Provenance | None = None
    floor: NoiseFloor | None = None  # measured in this run; a baseline needs it
    baseline_floor: NoiseFloor | None = None  # the one that it was judged against
    update: Literal["new", "changed", "unchanged"] | None = None  # set once `refresh` finds the run sound
    trace: StoredTrace | None = None
    baseline_trace: StoredTrace | None = None
    corpus_source: CorpusSource | None = later()
    known: str | None = later()  # why its failure does not fail the run
    acceptable: bool | None = later()  # as a baseline; set where the run was calibrated
    audit: OpsAudit | None = later()
    culprits: list[Culprit] | None = later()
    family: str | None = later()
    random_weights: bool | None = later()
    needs: str | None = later()  # what a skipped case lacks
    definition: dict[str, Any] | None = later()  # of a case that failed: its keys, as in a suite

    def __repr_args__(self) -> list[tuple[str, object]]:
        return [("id", self.id), ("verdict", self.verdict and str(self.verdict)), ("ppl", self.ppl)]

    @property
    def change(self) -> float | None:
        """Of perplexity, as a fraction of the baseline's."""
        return self.ppl / self.baseline_ppl - 1 if self.ppl and self.baseline_ppl else None

    @property
    def exit_code(self) -> int:
        return exit_code(self)

    @property
    def inherited(self) -> bool:
        return any(each.standing == "inherited" for each in self.outcomes)

    @property
    def is_hidden(self) -> bool:
        """Whether it was skipped, or a failure that is excused left nothing else to see."""
        return self.verdict is Verdict.SKIPPED or bool(self.known and hides_the_case(self.outcomes))

    @property
    def left_on_cpu(self) -> list[str]:
        """Which of "matmuls" and "attention" the GPU did none of."""
        return offload.left_on_cpu(self.provenance.run) if self.provenance else []


class OpError(Record):
    """The largest own error of one op in one layer."""

    op: str
    layer: int | None
    error: float
    times_rounding: float


class Rung(Record):
    type: str  # of `compare`, the file's or the build's name
    problem: str | None = None  # set for a broken rung, which is not ranked
    rank: int | None = None  # 1 is nearest to the reference
    reference: bool = False
    tensor_types: dict[str, int] = Field(default_factory=dict)
    file_bytes: int | None = None
    host_bytes: int | None = None
    device_bytes: int | None = None
    tokens_per_second: float | None = None
    ppl: float | None = None
    change: float | None = None  # of perplexity, as a fraction of the reference's
    change_interval: tuple[float, float] | None = None  # at 95% confidence
    kl_divergence: float | None = None
    top_token_agreement: float | None = None


Command = Literal["check", "refresh", "score", "variance", "locate", "ladder", "compare", "speed", "explore"]

Narrowing = Literal["--quick", "--op", "--skip", "interrupted"]


class Result(Record):
    format: int = FORMAT
    command: Command
    suite: str
    created: str = Field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))
    platform: str | None = None
    engine: EngineInfo | None = None
    against: EngineInfo | None = None
    shard: tuple[int, int] | None = None
    planned: list[str] = Field(default_factory=list)  # the cases of all shards
    notes: list[str] = Field(default_factory=list)
    errors: list[str] = Field(default_factory=list)  # what went wrong outside any case
    cases: list[CaseResult] = Field(default_factory=list)
    culprits: list[Culprit] = Field(default_factory=list)
    op_errors: list[OpError] = Field(default_factory=list)
    rungs: list[Rung] = Field(default_factory=list)
    divergences: list[Divergence] | None = later()
    changes: Changes | None = later()
    speeds: list[Speed] | None = later()
    exploration: Exploration | None = later()
    suite_size: int | None = later()  # set where some of its cases were left out
    partial: list[Narrowing] | None = later()  # what left them out, other than -k
    repeat: list[str] | None = later()  # the commands that give it again
    engine_options: dict[str, str | bool | list[str]] | None = (
        later()
    )  # those that chose its engines and text

    @model_validator(mode="after")
    def _every_case_is_judged(self) -> Self:
        for case in self.cases:
            if case.verdict is None and self.command in _JUDGING:
                raise ValueError(f"the case {case.id} has no verdict")
            if case.update and self.command != "refresh":
                raise ValueError(f"the case {case.id} has an update, which only `refresh` gives")
        return self

    @property
    def interrupted(self) -> bool:
        return "interrupted" in (self.partial or ())

    @property
    def nothing_ran(self) -> bool:
        if self.exploration:
            return not self.exploration.judged
        if self.command == "check":
            return all(case.is_hidden for case in self.cases)
        return self.command != "speed" and all(case.verdict is Verdict.SKIPPED for case in self.cases)

    @property
    def idle_gpus(self) -> list[str]:
        """The platforms on which every case left its matmuls or its attention to the CPU."""
        ran = [(case.provenance.platform, case.left_on_cpu) for case in self.cases if case.provenance]
        ran = [] if self.exploration else ran  # its cases are only those that failed
        return sorted({platform for platform, _ in ran} - {platform for platform, left in ran if not left})

    @property
    def untested(self) -> bool:
        """A shard leaves that to the merged result, since another may have run the change."""
        return bool(self.changes and self.changes.untested and not (self.shard and self.shard[1] > 1))

    @property
    def exit_code(self) -> int:
        return exit_code(self)

    def __repr_args__(self) -> list[tuple[str, object]]:
        verdicts = Counter(str(case.verdict or "scored") for case in self.cases)
        return [
            ("command", self.command),
            ("suite", self.suite),
            ("exit_code", self.exit_code),
            ("cases", dict(verdicts)),
        ]

    def __bool__(self) -> bool:
        """True only for a pass, so that `assert pplreg.check()` is a gate."""
        return self.exit_code == 0

    def to_json(self) -> str:
        unjudged = {index: {"verdict"} for index, case in enumerate(self.cases) if case.verdict is None}
        return self.model_dump_json(indent=1, exclude={"cases": unjudged}) + "\n"


class Stopped(KeyboardInterrupt):
    """Ctrl-C, with the result of the cases that had finished."""

    def __init__(self, result: Result) -> None:
        super().__init__()
        self.result = result.model_copy(update={"partial": [*(result.partial or ()), "interrupted"]})


def exit_code(*parts: Result | CaseResult | Verdict | Speed | BaseException) -> int:
    """Of every command, from its result and from whatever was raised. Only Ctrl-C outranks a failure."""
    codes = set()
    for part in parts:
        match part:
            case Result():
                unmeasured = (
                    part.errors or part.interrupted or part.nothing_ran or part.idle_gpus or part.untested
                )
                codes |= {exit_code(*part.cases, *(part.speeds or ())), UNMEASURED if unmeasured else PASS}
            case CaseResult(verdict=verdict):
                codes.add(exit_code(verdict) if verdict and not (part.update or part.known) else PASS)
            case Speed(least=least) if least is not None and part.low < least:
                codes.add(FAIL if part.high < least else UNMEASURED)
            case Speed() | Verdict.IDENTICAL | Verdict.EQUIVALENT | Verdict.SKIPPED:
                codes.add(PASS)
            case Verdict():
                codes.add(UNMEASURED if part in (Verdict.INCOMPARABLE, Verdict.ERROR) else FAIL)
            case _:
                codes.add(next((code for kind, code in _RAISED if isinstance(part, kind)), UNMEASURED))
    return INTERRUPTED if INTERRUPTED in codes else min(codes - {PASS}, default=PASS)


def chunks_of(trace: Trace, baseline: Trace | None = None) -> list[Chunk]:
    others: Sequence[float | None] = baseline.chunk_ppl if baseline else [None] * len(trace.digests)
    return [
        Chunk(ppl=finite(ppl), baseline_ppl=other, digest=digest)
        for ppl, other, digest in zip(trace.chunk_ppl, others, trace.digests, strict=True)
    ]


def finite(value: float) -> float | None:
    return value if abs(value) < float("inf") else None
