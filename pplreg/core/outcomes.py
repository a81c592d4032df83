"""What became of each check of a case. A baseline stores these, and only they can excuse a later failure."""

from collections.abc import Iterable
from typing import Annotated, Literal

from pydantic import AfterValidator, ConfigDict, Field

from pplreg.core.errors import Lack
from pplreg.core.records import Record, later

Check = Literal["run", "rerun", "ops", "baseline", "floor", "twin", "sanitizer"]
State = Literal["sound", "failed", "unsupported", "not-measured"]
FailureKind = Literal[
    "crash", "hang", "nonfinite", "variance", "wrong-op", "change", "disagreement", "noise", "hazard"
]
# What an outcome amounts to beside the reference's. Most have none: they stand as they are.
Standing = Literal["inherited", "known", "declared", "mended", "lost", "skipped"]
# Three digits are kept. An error that is no number counts as the largest.
Size = Annotated[float, AfterValidator(lambda size: float(f"{size if size < 1e30 else 1e30:.3g}"))]

EXCUSED: tuple[Standing, ...] = ("inherited", "known", "declared")
OWN_RUN: tuple[Check, ...] = ("run", "rerun", "floor")  # a failure of these leaves no logits to trust
# How far harmless changes can move the size of a failure. A race has another size each time that it strikes.
_AS_LARGE: dict[FailureKind, float] = {"disagreement": 1.25, "wrong-op": 1.5, "noise": 1.5, "variance": 4}


class Signature(Record):
    model_config = ConfigDict(frozen=True)

    kind: FailureKind
    signal: str | None = later()
    assertion: str | None = later()
    op: str | None = later()
    size: Size | None = later()  # of a wrong op, in times what rounding explains; otherwise in nats

    @property
    def without_size(self) -> "Signature":
        return self.model_copy(update={"size": None})

    def covers(self, other: "Signature") -> bool:
        """Whether the other is the same failure, and no larger."""
        most = (self.size or 0) * _AS_LARGE.get(self.kind, 1)
        return self.without_size == other.without_size and (other.size or 0) <= most


class Outcome(Record):
    model_config = ConfigDict(frozen=True)

    check: Check
    subject: str = Field(default="", exclude_if=lambda text: not text)  # the twin, kind of op, or kernel
    state: State
    signature: Signature | None = later()
    lack: Lack | None = later()
    standing: Standing | None = later()

    @property
    def twin(self) -> str | None:
        return self.subject.partition(" ")[0] if self.check == "twin" else None

    def covers(self, other: "Outcome") -> bool:
        same_check = (self.check, self.subject, self.state) == (other.check, other.subject, other.state)
        return bool(
            same_check and self.signature and other.signature and self.signature.covers(other.signature)
        )


def hides_the_case(outcomes: Iterable[Outcome]) -> bool:
    return any(each.check in OWN_RUN and each.state != "sound" for each in outcomes)


def of_check(outcomes: Iterable[Outcome], like: Outcome) -> list[Outcome]:
    """Those of the same check. An audit that ran vouches for each kind of op that it does not list."""
    outcomes = list(outcomes)
    same_check = [each for each in outcomes if each.check == like.check]
    found = [
        each for each in same_check if each.subject == like.subject or not (each.subject and like.subject)
    ]
    if found or not hides_the_case(outcomes):
        return found
    return [Outcome(check=like.check, subject=like.subject, state="not-measured")]
