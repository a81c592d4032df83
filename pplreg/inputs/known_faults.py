"""The faults that the pinned engine is known to have, each with what sets it off."""

import re
import tomllib
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache

from pplreg.core.case import Case
from pplreg.inputs.models import GENERATED
from pplreg.inputs.zoo.recipe import evaluate, recipe_of
from pplreg.store.files import shipped


@dataclass(frozen=True)
class KnownFault:
    reason: str
    symptom: str  # a pattern
    when: str  # an expression over a case's settings, its model's parameters, `tensors` and `architecture`
    platforms: str = "*"

    def explains(self, case: Case, symptom: str, platform: str) -> bool:
        if not (fnmatchcase(platform, self.platforms) and re.search(self.symptom, symptom)):
            return False
        recipe = recipe_of(case.model.removeprefix(GENERATED))
        names = {
            **recipe.parameters,
            **vars(case.settings),
            "sequences": case.settings.sequences,
            "quantized_cache": case.settings.quantized_cache,
            "quantize": case.quantize or "F32",
            "quantized_weights": case.quantize not in (None, "F32", "F16", "BF16"),
            "lora": case.lora,
            "architecture": recipe.architecture,
            "tensors": {name.removesuffix(".weight") for layer in recipe.layers for name in layer},
        }
        return bool(evaluate(self.when, names))


@cache
def known_faults() -> list[KnownFault]:
    table = tomllib.loads((shipped("data") / "known-faults.toml").read_text(encoding="utf-8"))
    return [KnownFault(**keys) for keys in table["fault"]]
