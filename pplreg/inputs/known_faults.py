"""The registry of the pinned engine's faults, which data/known-faults.toml holds."""

import tomllib
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

from pydantic import Field

from pplreg.core.case import GENERATED, Case, TwinKind
from pplreg.core.outcomes import FailureKind, Outcome
from pplreg.core.records import Record
from pplreg.inputs.zoo.recipe import evaluate, recipe_of
from pplreg.store.files import shipped

_DERIVED = ("sequences", "quantized_cache", "first_scored", "shifts", "event_kinds")


class Pattern(Record):
    """The signatures that one fault can have. A key that is left out matches anything."""

    kinds: list[FailureKind]
    twins: list[TwinKind] | None = None
    switch: str | None = None  # the variable of a `switches` twin
    op: str | None = None
    signals: list[str] | None = None
    assertion: str | None = None  # a part of its text

    def fits(self, outcome: Outcome) -> bool:
        found = outcome.signature
        return (
            found is not None
            and found.kind in self.kinds
            and (self.twins is None or outcome.twin in self.twins)
            and (self.switch is None or outcome.subject == f"switches {self.switch}")
            and (self.op is None or self.op in (found.op or "").split(" + "))
            and (self.signals is None or found.signal in self.signals)
            and (self.assertion or "") in (found.assertion or "")
        )


class KnownFault(Record):
    """The head of the file explains the keys."""

    name: str
    reason: str
    about: str
    platforms: list[str]
    when: str
    command: str
    signatures: tuple[Pattern, ...] = ()
    ended_by: dict[str, str] = Field(default_factory=dict)
    where: str | None = None
    intermittent: bool = False
    case: dict[str, Any] | None = None
    around: dict[str, Any] | None = None
    needed: str = "False"
    apart: tuple[frozenset[str], ...] = ()


def meets(case: Case, condition: str, platform: str = "") -> bool:
    """Only a generated model's sizes are known."""
    if not case.generated:
        return False
    recipe, settings = recipe_of(case.model.removeprefix(GENERATED)), case.settings
    names = {
        **recipe.parameters,
        **vars(settings),
        **{name: getattr(settings, name) for name in _DERIVED},
        "ubatch_tokens": max(
            min(each.ubatch_size, each.call_size) for each in (settings, settings.whole_chunk())
        ),
        "quantize": case.quantize or "F32",
        "quantized_weights": case.quantize not in (None, "F32", "F16", "BF16"),
        "architecture": recipe.architecture,
        "has_adapter": case.lora is not None,
        "tensors": {name.removesuffix(".weight") for layer in recipe.layers for name in layer},
        "platform": platform,
        "parity": case.parity,
        "env": case.env,
    }
    return bool(evaluate(condition, names))


@cache
def known_faults() -> list[KnownFault]:
    table = tomllib.loads((shipped("data") / "known-faults.toml").read_text(encoding="utf-8"))
    return [KnownFault.model_validate(keys) for keys in table["fault"]]


def _sets_off(case: Case, fault: KnownFault, platform: str) -> bool:
    return any(fnmatchcase(platform, each) for each in fault.platforms) and meets(case, fault.when, platform)


def awaiting(case: Case, *platforms: str) -> list[KnownFault]:
    """The faults that this case sets off on any of these platforms, and that no variable ends."""
    faults = (fault for fault in known_faults() if not fault.ended_by)
    return [fault for fault in faults for platform in platforms if _sets_off(case, fault, platform)]


def avoided(case: Case, platform: str) -> list[KnownFault]:
    """Those that it would set off but for their variables. An excuse would leave the case unmeasured."""
    return [fault for fault in known_faults() if fault.ended_by and _sets_off(case, fault, platform)]


def may_fail(case: Case, platform: str) -> bool:
    return bool(case.known or awaiting(case, platform))


def explaining(case: Case, outcome: Outcome, own: str, host: str) -> KnownFault | None:
    """`own` is the case's platform, and `host` that of its CPU twin."""
    on_host = outcome.twin == "cpu"
    either_side = outcome.signature is not None and outcome.signature.kind == "disagreement"
    platforms = [own] if not on_host else [host, own] if either_side else [host]
    fitting = (f for f in awaiting(case, *platforms) if any(each.fits(outcome) for each in f.signatures))
    return next(fitting, None)
