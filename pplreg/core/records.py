"""The records that baselines and results share."""

from dataclasses import asdict
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from pplreg.core.models import Model
from pplreg.core.runs import RunInfo
from pplreg.core.settings import Settings

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
# Nothing that is measured lies outside this range, and the square of any number inside it is finite.
Limit = Annotated[Positive, AfterValidator(lambda value: min(max(value, 1e-30), 1e30))]
Share = Annotated[float, Field(ge=0, le=1)]


def later() -> Any:
    """A field that is written only where it says something."""
    return Field(default=None, exclude_if=lambda value: value is None)


class Record(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)


class Tolerance(Record):
    """What a suite sets in place of calibrated limits."""

    total: Limit | None = None  # percent of perplexity
    chunk: Limit | None = None  # percent of perplexity
    scatter: Limit | None = None  # times the noise floor
    variance: Limit | None = None  # nats of scatter between reruns
    floor: Limit | None = None  # nats: the highest noise floor to accept
    ops: Limit | None = None  # times the error that an op is allowed against exact arithmetic


class NoiseFloor(Record):
    """What harmless perturbations do to a case. Sizes are in nats."""

    scatter: Positive  # the mean distance of a token from its unperturbed self
    spread: Positive  # the standard deviation of that distance, as a share of the mean
    window_peak: Positive
    token_peak: Positive
    nll: Positive  # root mean square of the change
    entropy: Positive
    nll_correlation: Share  # between tokens of one chunk
    entropy_correlation: Share
    samples: Annotated[int, Field(gt=0)]
    heavy_tails: bool = False


class Identity(Record):
    """Everything that must match for two traces to be compared."""

    weights: str
    quantized_from: str | None
    tokens: str
    settings: dict[str, int | float | str | bool | None]
    env: dict[str, str]

    @staticmethod
    def settings_of(settings: Settings, adapter: Model | None = None) -> dict[str, Any]:
        """Without the threads, which vary by machine, or defaults, so that a new setting breaks nothing."""
        defaults = asdict(Settings())
        given = vars(settings) | {"threads": None, "lora": adapter and adapter.facts.weights}
        return {key: value for key, value in given.items() if value != defaults.get(key)}

    def differences(self, other: "Identity") -> dict[str, tuple[object, object]]:
        mine, theirs = (
            {
                "weights": side.weights,
                **(asdict(Settings()) | side.settings),
                **{f"env.{name}": value for name, value in side.env.items()},
                "tokens": side.tokens,
            }
            for side in (self, other)
        )
        pairs = {key: (mine.get(key), theirs.get(key)) for key in mine | theirs}
        return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}


class EngineInfo(Record):
    name: str
    version: str | None
    commit: str | None
    dirty: bool | None
    libraries: str  # a hash of their content
    cpu_features: list[str]
    branch: str | None = later()
    ggml: str | None = later()  # its version

    def __str__(self) -> str:
        commit = (
            self.commit and f"commit {self.commit[:10]}{', with uncommitted edits' if self.dirty else ''}"
        )
        details = ", ".join(filter(None, (self.version, self.branch and f"branch {self.branch}", commit)))
        details = details or f"libraries {self.libraries[:10]}"
        return f"{self.name} ({details})"


class Setup(Record):
    platform: str
    engine: EngineInfo


class Provenance(Setup):
    run: RunInfo
    tensor_types: dict[str, int]


def first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    place = ".".join(str(part) for part in problem["loc"] if "[" not in str(part))
    if problem["type"] == "value_error":
        return f"{'' if place in ('settings', '') else f'{place}: '}{problem['ctx']['error']}"
    got = "" if problem["type"] == "missing" else f" (got {str(problem['input'])[:40]!r})"
    return f"{place}: {problem['msg'].lower()}{got}"
