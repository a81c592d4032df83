"""How much that is new a draw brings, for its cost. A fault mostly takes two things together."""

import bisect
import itertools
import math
from collections import Counter
from functools import cache
from typing import Any

from pplreg.core.models import needs_tables
from pplreg.inputs.zoo import space
from pplreg.inputs.zoo.recipe import recipe_of
from pplreg.inputs.zoo.space import Choice

_TABLES = 6  # what a quantizer's tables cost, once
_ROW_LENGTHS = ("width", "hidden", "expert_hidden")
_ALIGNMENTS = (256, 64, 32, 8, 1)  # a K-quant's block, a pair of small blocks, one of them, a vector
# Kernels tell these apart by ranges, which start here.
_RANGES = {
    "step": (2, 9),
    "ctx_size": (65, 257),
    "sequences": (),
    "ubatch_size": (9,),
    "threads": (8,),
    "heads": (2,),
    "kv_heads": (2,),
    "window": (),
    "experts": (32,),
    "used": (2,),
    "state_heads": (),
    "state_groups": (2,),
}


def _kind(axis: str, value: Any) -> object:
    """What is left of a value once those that take the same kernels count as one."""
    if axis in _ROW_LENGTHS:
        return next(size for size in _ALIGNMENTS if not value % size)
    if axis in _RANGES and isinstance(value, int):
        return bisect.bisect(_RANGES[axis], value)
    return value in ("f32", "bf16") if axis == "cache_type_k" else value


@cache
def _parts(model: str) -> frozenset[str]:
    recipe = recipe_of(model)
    return frozenset({*(name for layer in recipe.layers for name in layer), *recipe.keys})


@cache
def _kin(model: str) -> set[frozenset[str]]:
    """For each part of a model, the models that have it. It stands for the ops that only they run."""
    names = space.models()
    return {frozenset(name for name in names if part in _parts(name)) for part in _parts(model)}


def rarity(model: str) -> float:
    """Each part is shared out among the models that have it. This is one model's sum."""
    return math.fsum(1 / len(models) for models in _kin(model))


def _cost(choice: Choice) -> float:
    """Roughly, in units of the cheapest case."""
    recipe, keys = space.recipe(choice), space.keys_of(choice)
    weights, tensors = recipe.weights, sum(map(len, recipe.layers))
    searched = keys.get("quantize", "").startswith(("IQ1", "IQ2", "IQ3"))  # their quantizers search a grid
    step = keys.get("step", 1 if keys.get("cache_op") == "traffic" else keys["ctx_size"])
    steps = (keys["ctx_size"] - keys["score_from"]) / step
    calls = steps + keys["batch_size"] / keys.get("ubatch_size", 512)
    waiting = tensors * (1 + calls) * max(1, keys["threads"] / 4) / 600
    return float(1 + weights / 2e6 * (1 + 3 * searched + keys["batch_size"] / 100) + waiting)


class Novelty:
    def __init__(self) -> None:
        self._seen = Counter[object]()

    @staticmethod
    def _groups(choice: Choice) -> list[list[object]]:
        """Its values; their pairs; and the pairs of a value and a part of the model."""
        values = sorted(
            (axis, value) for axis, value in choice.items() if axis not in ("model", "traffic_seed")
        )
        kinds = [(axis, _kind(axis, value)) for axis, value in values]
        return [
            list(values),
            list(itertools.combinations(kinds, 2)),
            list(itertools.product(_kin(choice["model"]), kinds)),
        ]

    def merit(self, choice: Choice) -> float:
        """Each value counts for itself, for its mean pair, and for its mean part of the model."""
        shares = (1, len(choice), len(_kin(choice["model"])))
        new = sum(
            math.fsum(1 / (1 + self._seen[each]) ** 2 for each in group) / share
            for group, share in zip(self._groups(choice), shares, strict=True)
        )
        weight_type = choice.get("quantize", "")
        tables = needs_tables(weight_type) and not self._seen["quantize", weight_type]
        return new / math.sqrt(_cost(choice) + _TABLES * tables)

    def add(self, choice: Choice) -> None:
        self._seen.update(itertools.chain.from_iterable(self._groups(choice)))
