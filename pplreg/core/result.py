"""A run's verdicts and traces: the one object behind every report, and the exit code."""

import base64
from collections.abc import Sequence
from datetime import UTC, datetime
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, PlainSerializer, PlainValidator

from pplreg.core import trace_codec
from pplreg.core.records import EngineInfo, Identity, NoiseFloor, Provenance, Record, read_record
from pplreg.core.trace import Trace

FORMAT = 1
MAX_RESULT_BYTES = 1 << 30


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
        if self in (Verdict.IDENTICAL, Verdict.EQUIVALENT, Verdict.SKIPPED):
            return 0
        return 125 if self in (Verdict.INCOMPARABLE, Verdict.ERROR) else 1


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
    chunk_limit: float  # of the change in one chunk's mean NLL

    @property
    def failed(self) -> bool:
        return any(measure.failed for measure in self.measures)


class Parity(Record):
    """The case against a twin that must agree with it."""

    twin: Literal["cpu", "whole-chunk", "flash-attn"]
    comparison: Comparison
    trace: StoredTrace | None = None  # the twin's
    floor: NoiseFloor | None = None
    control: str | None = None
    at_fault: Literal["case", "twin", "both"] | None = None


class Outcome(Record):
    digest: str
    count: int
    threads: int
    ppl: float | None
    trace: StoredTrace | None = None  # kept for the odd ones


class Reruns(Record):
    """Passes over identical input."""

    passes: int
    processes: int
    differing: int = 0
    hangs: int = 0
    crashes: int = 0
    outcomes: list[Outcome] = Field(default_factory=list)
    pattern: Literal["race", "per-process", "first-pass", "state-leak"] | None = None
    first_chunk: int | None = None  # counted from 1
    first_position: int | None = None
    scatter: float | None = None  # nats, in the pass that differed most


class WorstToken(Record):
    chunk: int  # counted from 1
    position: int
    before: str
    token: str
    nll: float
    baseline_nll: float
    distance: float


class CaseResult(Record):
    id: str
    verdict: Verdict | None = None  # `score` gives none
    ppl: float | None = None
    ppl_error: float | None = None
    baseline_ppl: float | None = None
    chunks: list[Chunk] = Field(default_factory=list)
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

    @property
    def change(self) -> float | None:
        """Of perplexity, as a fraction of the baseline's."""
        return self.ppl / self.baseline_ppl - 1 if self.ppl and self.baseline_ppl else None

    @property
    def exit_code(self) -> int:
        return self.verdict.exit_code if self.verdict and not self.update else 0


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


class OpError(Record):
    """The largest own error of one op in one layer."""

    op: str
    layer: int | None
    error: float
    times_rounding: float


class Rung(Record):
    type: str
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


class Result(Record):
    format: int = FORMAT
    command: Literal["check", "refresh", "score", "variance", "locate", "ladder"]
    suite: str
    created: str = Field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))
    platform: str | None = None
    engine: EngineInfo | None = None
    against: EngineInfo | None = None
    shard: tuple[int, int] | None = None
    planned: list[str] = Field(default_factory=list)  # the cases of all shards
    notes: list[str] = Field(default_factory=list)
    cases: list[CaseResult] = Field(default_factory=list)
    culprits: list[Culprit] = Field(default_factory=list)
    op_errors: list[OpError] = Field(default_factory=list)
    rungs: list[Rung] = Field(default_factory=list)

    @property
    def exit_code(self) -> int:
        codes = {case.exit_code for case in self.cases}
        if 1 in codes:
            return 1
        nothing_ran = all(case.verdict is Verdict.SKIPPED for case in self.cases)
        return 125 if 125 in codes or nothing_ran else 0

    def to_json(self) -> str:
        unjudged = {index: {"verdict"} for index, case in enumerate(self.cases) if case.verdict is None}
        return self.model_dump_json(indent=1, exclude={"cases": unjudged}) + "\n"


def load_result(path: str | Path) -> Result:
    remedy = "Name a file that --json wrote."
    return read_record(Result, Path(path), "the result", FORMAT, MAX_RESULT_BYTES, remedy)


def chunks_of(trace: Trace, baseline: Trace | None = None) -> list[Chunk]:
    others: Sequence[float | None] = baseline.chunk_ppl if baseline else [None] * len(trace.digests)
    return [
        Chunk(ppl=finite(ppl), baseline_ppl=other, digest=digest)
        for ppl, other, digest in zip(trace.chunk_ppl, others, trace.digests, strict=True)
    ]


def finite(value: float) -> float | None:
    return value if abs(value) < float("inf") else None
