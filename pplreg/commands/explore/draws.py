"""Draws valid cases. They follow from the seed alone, never from timing, so every run and shard agrees."""

import itertools
import math
import random
from collections import Counter
from collections.abc import Iterator, Sequence

from pplreg.core.case import Case
from pplreg.core.errors import UsageError
from pplreg.inputs.models import GENERATED
from pplreg.inputs.suite import make_case
from pplreg.inputs.zoo import space
from pplreg.inputs.zoo.recipe import parse_address, recipe_of
from pplreg.inputs.zoo.space import Choice

_CANDIDATES = 12  # of which the one that is most unlike the earlier draws is taken
_CHANCES = {
    "quantize": 0.95,
    "step": 0.75,
    "threads": 0.5,
    "cache_op": 0.3,
    "hidden": 0.6,
    "expert_hidden": 0.5,
}
_USUAL_CHANCE, _RARE_CHANCE = 0.25, 0.08
_RARE = ("lora", "magnitude", "vocabulary", "scales", "repack", *space.OFFLOAD)
_MOST_EXPERT_WEIGHTS = 3_000_000  # of one matrix; more only slow the search
_COMMON_TYPES = ("F16", "Q8_0", "Q4_0", "Q4_K_M")  # they have the most kernels of their own
_CACHE_BLOCK = 32


def case_of(choice: Choice, name: str = "drawn") -> Case | None:
    """None where the values do not go together."""
    try:
        case = make_case({"id": name, **space.keys_of(choice)}, name)
    except UsageError:
        return None
    recipe = recipe_of(case.model.removeprefix(GENERATED))
    sizes, routed = recipe.parameters, any("ffn_gate_inp.weight" in layer for layer in recipe.layers)
    too_large = routed and sizes["experts"] * sizes["expert_hidden"] * sizes["width"] > _MOST_EXPERT_WEIGHTS
    unfit_cache = case.settings.quantized_cache and sizes["head_size"] % _CACHE_BLOCK
    idle = "cache_sequence" in choice and "cache_op" not in choice
    return None if too_large or unfit_cache or idle else case


def _features(choice: Choice) -> set[object]:
    """What picks a kernel: each value, and each pair of values or of a value and a part of the model."""
    recipe = recipe_of(space.keys_of(choice)["model"].removeprefix(GENERATED))
    parts = {name for layer in recipe.layers for name in layer} | set(recipe.keys)
    values = [(axis, str(value)) for axis, value in sorted(choice.items())]
    return {
        *values,
        *itertools.combinations(values, 2),
        *itertools.product(_rarest(frozenset(parts)), values),
    }


def _rarest(parts: frozenset[str]) -> set[str]:
    """A stand-in for the model's own ops: the parts that Llama lacks, by their first word."""
    usual = recipe_of("llama")
    return {
        name.partition("_")[0].partition(".")[0] for name in parts - set(usual.layers[0]) - set(usual.keys)
    }


def _value(axis: str, chance: random.Random) -> object:
    if axis == "quantize" and chance.random() < 0.3:
        return chance.choice(_COMMON_TYPES)
    return "ramp" if axis == "step" and chance.random() < 0.3 else chance.choice(space.AXES[axis])


def _random_choice(chance: random.Random, on_gpu: bool, kept: Choice) -> Choice:
    choice = {"model": chance.choice(space.models()), **kept}
    axes = [axis for axis in space.axes_of(choice["model"], on_gpu) if axis not in kept]
    chance.shuffle(axes)
    for axis in sorted(
        axes, key=lambda axis: axis in ("cache_op", "cache_sequence")
    ):  # these need the others
        wanted = chance.random() < _CHANCES.get(axis, _RARE_CHANCE if axis in _RARE else _USUAL_CHANCE)
        if wanted and case_of(more := choice | {axis: _value(axis, chance)}):
            choice = more
    return choice


def choice_like(case: Case) -> Choice:
    """What most likely makes this case reach its kernels."""
    name, _ = parse_address(case.model.removeprefix(GENERATED))
    settings, usual = case.settings, space.keys_of({"model": "llama"})
    choice = {"model": name if name in space.models() else "llama", "quantize": case.quantize or "F32"}
    given = {"step": "ramp" if settings.ramp else settings.step, "cache_op": settings.cache_op}
    given["flash_attn"] = settings.flash_attn if settings.flash_attn != usual["flash_attn"] else None
    given["cache_type_k"] = settings.cache_type_k if settings.cache_type_k != "f16" else None
    for axis, value in given.items():
        if value and case_of(more := choice | {axis: value}):
            choice = more  # type: ignore[assignment]
    return choice


def draws(seed: int, on_gpu: bool, favoured: Sequence[Choice] = ()) -> Iterator[Choice]:
    """Three in four are variations on one of the favoured, if there are any."""
    chance, seen = random.Random(seed), Counter[object]()

    def novelty(features: set[object]) -> float:
        return sum(seen[each] == 0 for each in features) / math.pow(len(features), 0.9)

    for number in itertools.count():
        kept = chance.choice(favoured) if favoured and number % 4 != 3 else {}
        candidates = (_random_choice(chance, on_gpu, kept) for _ in range(_CANDIDATES))
        choice, features = max(
            ((each, _features(each)) for each in candidates), key=lambda pair: novelty(pair[1])
        )
        seen.update(features)
        yield choice
