"""A case: a model, a corpus, and the settings that choose a kernel path."""

import unicodedata
from dataclasses import fields
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from pplreg.core.backends import GPU_BACKENDS
from pplreg.core.errors import suggest
from pplreg.core.models import weight_type
from pplreg.core.outcomes import FailureKind, Outcome
from pplreg.core.records import EngineInfo, Tolerance
from pplreg.core.settings import Settings

WIKITEXT, SAMPLE = "wikitext-2", "sample"
FIXED = "fixed"  # the sample too, but -f leaves it alone, and its baselines share one file
GENERATED, GENERATED_ADAPTER = "generated://", "generated"
SETTING_KEYS = tuple(field.name for field in fields(Settings))
TwinKind = Literal[
    "cpu",
    "whole-chunk",
    "flash-attn",
    "plain",
    "alone",
    "repack",
    "fusion",
    "graphs",
    "threads",
    "ubatches",
    "dirty",
    "switches",
]
# A switch's twin takes a process of its own, and says nothing more of the path that the case takes.
USUAL_TWINS = tuple(kind for kind in get_args(TwinKind) if kind != "switches")
DeclaredKind = Literal["wrong", "nondeterministic", "nonfinite", "crashed", "hung"]
_DECLARED: dict[DeclaredKind, tuple[FailureKind, ...]] = {
    "wrong": ("change", "wrong-op", "disagreement", "noise"),
    "nondeterministic": ("variance",),
    "nonfinite": ("nonfinite",),
    "crashed": ("crash",),
    "hung": ("hang",),
}

Text = Annotated[str, Field(pattern=r"\S")]
Patterns = Annotated[tuple[Text, ...], BeforeValidator(lambda one: (one,) if isinstance(one, str) else one)]


def _safe_id(text: str) -> str:
    if not 0 < len(text) <= 120 or not text.isprintable() or text != text.strip():
        raise ValueError("an id is 1 to 120 printable characters, with no space at either end")
    return unicodedata.normalize("NFC", text)


def _setting(name: str) -> str:
    if name not in SETTING_KEYS:
        raise ValueError(f"it is no setting; {suggest(name, SETTING_KEYS)}")
    return name


def _requirement(name: str) -> str:
    if name not in (known := ("cpu", "gpu", "multi-gpu", *GPU_BACKENDS)):
        raise ValueError(f"there is no requirement {name!r}; {suggest(name, known)}")
    return name


def _matches(patterns: tuple[str, ...], *names: str | None) -> bool:
    return not patterns or any(
        fnmatchcase(name.lower(), pattern.lower()) for name in names if name for pattern in patterns
    )


class Case(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    id: Annotated[str, AfterValidator(_safe_id)]
    model: str
    quantize: Annotated[str, AfterValidator(weight_type)] | None = None
    imatrix: str | None = None
    lora: str | None = None
    purpose: str | None = None
    family: Text | None = None  # reports fold the cases of one; by default it is the model's name
    corpus: str = WIKITEXT
    offline_corpus: str | None = None
    settings: Settings = Settings()
    env: dict[Annotated[str, Field(pattern=r"^\w+$")], Annotated[str, Field(pattern=r"^[^\x00]*$")]] = {}
    requires: Annotated[str, AfterValidator(_requirement)] | None = None
    gpu_memory: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None  # in GiB, that must be free
    largest_tensor: Annotated[float, Field(gt=0, le=2**20)] | None = None  # in GiB, that the GPU must take
    parity: tuple[TwinKind, ...] = USUAL_TWINS
    recheck_unchanged: bool = True  # if not, its reference's bits spare a run its twins and rerun
    # Some engines cannot run it, and some baselines lack it. Without a reference it is judged by itself.
    optional: bool = False
    needs_architecture: Text | None = None  # an engine that does not know it is too old for the case
    tolerance: Tolerance = Tolerance()
    known: Text | None = None  # the reason for a declared failure
    known_as: DeclaredKind = "wrong"
    known_platforms: Patterns = ()
    known_engines: Patterns = ()
    # Settings that the case once had. A baseline that was recorded with them still serves.
    formerly: dict[Annotated[str, AfterValidator(_setting)], int | str | bool] = {}

    @model_validator(mode="after")
    def _limits_need_a_reason(self) -> Self:
        if (self.known_platforms or self.known_engines or self.known_as != "wrong") and not self.known:
            raise ValueError('the keys known_* describe a known failure. Add known = "reason"')
        return self

    @property
    def generated(self) -> bool:
        return self.model.startswith(GENERATED)

    @property
    def keys(self) -> dict[str, Any]:
        """What decides its runs and their checks, as a suite file would give it."""
        own = {"id", "model", "quantize", "imatrix", "lora", "corpus", "offline_corpus", "env", "requires"}
        own |= {"parity", "tolerance", "settings"}
        keys = self.model_dump(mode="json", include=own, exclude_defaults=True, exclude_none=True)
        keys.pop("settings", None)
        usual = vars(Settings())
        return keys | {name: value for name, value in vars(self.settings).items() if value != usual[name]}

    def is_declared_on(self, platform: str, engine: EngineInfo) -> bool:
        return (
            self.known is not None
            and _matches(self.known_platforms, platform)
            and _matches(self.known_engines, engine.version, engine.commit, engine.libraries, engine.name)
        )

    def declares(self, outcome: Outcome, engine: EngineInfo, own: str, host: str) -> bool:
        """`own` is the case's platform, and `host` that of its CPU twin."""
        platforms = (own, host) if outcome.twin == "cpu" else (own,)
        kind = outcome.signature.kind if outcome.signature and outcome.state == "failed" else None
        return kind in _DECLARED[self.known_as] and any(
            self.is_declared_on(each, engine) for each in platforms
        )
