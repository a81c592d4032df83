"""What is asked of an engine, and what comes back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Literal, NamedTuple

import xxhash

from pplreg.core.audit import Sample
from pplreg.core.errors import Lack, PplregError
from pplreg.core.models import Model, ModelFacts, StoredTensor
from pplreg.core.settings import Settings
from pplreg.core.trace import Array, Trace


class Role(StrEnum):
    """The part that an engine plays in a command."""

    TESTED = "tested"
    AGAINST = "against"
    BUNDLED = "bundled"  # it quantizes and serves as the control, on the CPU
    TRACED = "traced"  # one that is made to tell which code runs; its numbers are never used


@dataclass(frozen=True)
class Job:
    """What a context is opened with."""

    model: Path
    settings: Settings  # with `threads` filled in
    backend: str
    env: tuple[tuple[str, str], ...] = ()
    adapter: Model | None = field(default=None, hash=False)
    devices: tuple[str, ...] = ()  # those that --device names
    gpu_bytes: int = 0  # what its case says that it needs
    tensor_bytes: int = 0  # likewise, in one tensor
    dirty: bool = False  # the compute buffers are full of NaN before each call, and the cache of other values
    guarded: bool = True  # an op that needs more of the CPU's scratch space than it planned aborts


@dataclass(frozen=True)
class Nudge:
    """A harmless perturbation: each input embedding value is scaled by up to 1 +/- size."""

    size: float
    seed: int


@dataclass(frozen=True)
class Tokens:
    """Whole chunks of a text, which compare by their content."""

    ids: Array = field(compare=False, repr=False)  # [chunk, position]
    digest: str

    @staticmethod
    def of(ids: Array) -> "Tokens":
        return Tokens(ids, xxhash.xxh3_64_hexdigest(ids.data))

    def __len__(self) -> int:
        return len(self.ids)


@dataclass(frozen=True)
class RunRequest:
    """One pass over some batches, in a fresh context. Equal requests are run once."""

    role: Role
    job: Job
    tokens: Tokens
    batches: tuple[range, ...]
    model: ModelFacts = field(compare=False)
    nudge: Nudge | None = None
    census: bool = False  # list which op ran on which backend
    brief: bool = False  # leave out the later ones of many equal steps
    repeat: int = 0  # tells reruns apart from the first run, and from each other
    avoid_process: int | None = field(default=None, compare=False)

    @property
    def chunks(self) -> list[int]:
        return [chunk for batch in self.batches for chunk in batch]


@dataclass(frozen=True)
class AuditRequest:
    """The ops of a run's first batch, computed again exactly."""

    run: RunRequest
    sample: Sample
    weights: Mapping[str, StoredTensor] = field(compare=False)

    @property
    def model(self) -> ModelFacts:
        return self.run.model


@dataclass(frozen=True)
class RunInfo:
    """What really ran, as the live context and its log tell it."""

    backend: str
    devices: list[str]
    layers_offloaded: int
    layers: int
    flash_attn: bool | None
    threads: int
    env: dict[str, str]
    ops: dict[str, list[str]] = field(default_factory=dict)  # by backend, as "MUL_MAT(q4_0)"


@dataclass(frozen=True)
class Usage:
    decode_seconds: float
    tokens: int
    host_bytes: int
    device_bytes: int | None


class Reach(NamedTuple):
    """What a traced engine tells of one run."""

    signs: frozenset[str] = frozenset()  # of the code that ran
    shapes: frozenset[str] = frozenset()  # each an op and a hash of a node's parameters, types and layout


@dataclass(frozen=True)
class Run:
    trace: Trace
    info: RunInfo
    usage: Usage
    process: int | None = None  # None for one that was read from the cache
    repacked: bool = False  # some weights were laid out anew for the CPU
    reach: Reach = field(default_factory=Reach)

    @property
    def tokens_per_second(self) -> float:
        return self.usage.tokens / max(self.usage.decode_seconds, 1e-9)


Tool = Literal["racecheck", "memcheck"]


class Hazard(NamedTuple):
    """What a sanitizer reports of one kernel."""

    tool: Tool
    kernel: str
    what: str
    place: str | None  # FILE:LINE, of a build with line information


class Assertion(NamedTuple):
    text: str  # with its file but not its line, which any edit moves
    of_the_model: bool  # a condition outside the backends, where architectures state what they need


@dataclass(frozen=True)
class RunFailure:
    """Why there is no run. Only a crash or a hang says anything about the kernels."""

    kind: Literal["crashed", "hung", "unsupported", "error"]
    cause: str
    log: tuple[str, ...] = ()  # its last lines, after a crash or a hang
    chunks: range | None = None  # those being scored at the time
    signal: str | None = None
    assertion: Assertion | None = None
    lack: Lack | None = None  # of an unsupported run, whose cause has the advice apart
    advice: str = ""

    @property
    def is_death(self) -> bool:
        return self.kind in ("crashed", "hung")

    @property
    def may_be_refusal(self) -> bool:
        """An architecture may also assert what it needs of a model's sizes, before any kernel runs."""
        return bool(self.lack or (self.assertion and self.assertion.of_the_model and self.chunks is None))


class RunFailed(PplregError):
    def __init__(self, failure: RunFailure) -> None:
        super().__init__(failure.cause)
        self.failure = failure
