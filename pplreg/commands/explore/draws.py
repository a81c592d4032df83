"""Draws valid cases. They follow from the seed alone, never from timing, so every run and shard agrees."""

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from typing import Any

from pplreg.commands.explore.novelty import Novelty, rarity
from pplreg.core.case import GENERATED, Case
from pplreg.core.errors import UsageError
from pplreg.inputs.suite import make_case
from pplreg.inputs.zoo import space
from pplreg.inputs.zoo.recipe import parameters_of, parse_address, recipe_of
from pplreg.inputs.zoo.space import Choice

_CANDIDATES = 12  # of which the one that brings most that is new, for its cost, is taken
# These are primes, so that such draws fall to every twin's turn and, mostly, to every shard.
_LARGE_EVERY = 19  # draws, on a GPU; their cost would never let them win otherwise
_THIN_EVERY = 11
_UNFAVOURED_EVERY = 5
# The cache is padded to 256 cells, so a shorter context sees all of it at once. To a GPU they cost the same.
_PAST_THE_PADDING = [size for size in space.AXES["ctx_size"] if size > 256]
_CHANCES = {
    "quantize": 0.95,
    "step": 0.75,
    "threads": 0.5,
    "cache_op": 0.35,
    "traffic_seed": 1,
    "sequences": 0.35,
    "layers": 0.7,
    "hidden": 0.8,
    "expert_hidden": 0.6,
}
_USUAL_CHANCE, _RARE_CHANCE = 0.25, 0.08
_RARE = ("lora", "magnitude", "vocabulary", "scales", "repack", "cache_size", "usual_mix", *space.OFFLOAD)
_COMMON_TYPES = ("F16", "Q8_0", "Q4_0", "Q4_K_M")  # they have the most kernels of their own
_OF_THE_HOST = ("threads", "repack")  # they change nothing where all is offloaded
_DRAWN_LAST = ("cache_op", "cache_sequence", "traffic_seed", *_OF_THE_HOST)  # they depend on the others
_NOT_OF_A_CHOICE = ("id", "model", "corpus", "offline_corpus", "parity", "tolerance", "ctx_size", "threads")
_CACHE_BLOCK = 32
_MOST_WEIGHTS = 200_000_000  # a larger model would hold a job for minutes, and fill the disk


def case_of(choice: Choice, name: str = "drawn") -> Case | None:
    """None where the values do not go together."""
    try:
        case = make_case({"id": name, **space.keys_of(choice)}, name)
    except UsageError:
        return None
    recipe, block = space.recipe(choice), space.block_of(case.quantize or "F32")
    sizes = recipe.parameters
    # For rows that fill no block, the quantizer takes another type. It has none for some.
    rows = ("width", *(("hidden", "expert_hidden") if block in (64, 128) else ()))
    faults = (
        any(sizes[name] % block for name in rows if name in parameters_of(choice["model"])),
        case.settings.quantized_cache and sizes["head_size"] % _CACHE_BLOCK,
        space.heads_fill_the_width(choice["model"]) and sizes["heads"] * sizes["head_size"] != sizes["width"],
        "cache_sequence" in choice and choice.get("cache_op", "traffic") == "traffic",
        recipe.weights > _MOST_WEIGHTS,
    )
    return None if any(faults) else case


def _value(axis: str, chance: random.Random) -> Any:
    if axis == "quantize" and chance.random() < 0.3:
        return chance.choice(_COMMON_TYPES)
    if axis == "cache_op" and chance.random() < 0.5:
        return "traffic"
    return "ramp" if axis == "step" and chance.random() < 0.5 else chance.choice(space.AXES[axis])


def _with(choice: Choice, axis: str, value: Any, chance: random.Random) -> Choice:
    """Another width may need another size of head."""
    fitting = [size for size in range(32, 257, 2) if axis == "width" and not value % size]
    wider = (
        [{"head_size": chance.choice(fitting)}]
        if fitting and "head_size" in space.axes_of(choice["model"], False)
        else []
    )
    return next(filter(case_of, ({**choice, axis: value, **more} for more in ({}, *wider))), choice)


def _random_choice(chance: random.Random, on_gpu: bool, kept: Choice) -> Choice:
    choice = kept
    axes = [axis for axis in space.axes_of(choice["model"], on_gpu) if axis not in kept]
    chance.shuffle(axes)
    for axis in sorted(axes, key=lambda axis: _DRAWN_LAST.index(axis) if axis in _DRAWN_LAST else -1):
        if axis == "traffic_seed" and choice.get("cache_op") != "traffic":
            continue
        if on_gpu and axis in _OF_THE_HOST and not choice.keys() & space.OFFLOAD:
            continue
        wanted = chance.random() < _CHANCES.get(axis, _RARE_CHANCE if axis in _RARE else _USUAL_CHANCE)
        if wanted:
            choice = _with(choice, axis, _value(axis, chance), chance)
    return choice


def _enlarged(choice: Choice, sizes: Sequence[Choice], chance: random.Random) -> Choice:
    """The type is a plain one, since the others take up to minutes to quantize at that size."""
    choice = {"quantize": chance.choice(space.PLAIN_TYPES), **choice}
    for axis, value in chance.choice(sizes).items():
        if axis in space.axes_of(choice["model"], True):
            choice = _with(choice, axis, value, chance)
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


def choice_of(case: Case, threads: int) -> Choice:
    """The very case, if its model is a generated one, or else its settings on a plain model."""
    address, settings = case.model.removeprefix(GENERATED) if case.generated else "llama", case.settings
    name, given = parse_address(address)
    own = {key: value for key, value in case.keys.items() if key not in _NOT_OF_A_CHOICE}
    own |= {"env": tuple(case.env.items())} if case.env else {}
    stated = ("score_from", "chunks", "batch_size", "split_mode", "flash_attn", "cache_type_v")
    return {
        "model": name,
        **{key: vars(settings)[key] for key in stated if vars(settings)[key] is not None},
        **own,
        **{key: recipe_of(address).parameters[key] for key in given},
        # These come last, so that the keys that depend on them are dropped first.
        "threads": settings.threads or threads,
        "sequences": settings.sequences,
        "ctx_size": settings.ctx_size,
    }


def draws(seed: int, on_gpu: bool, favoured: Sequence[Choice] = ()) -> Iterator[Choice]:
    """Four in five are variations on one of the favoured, if there are any."""
    chance, novelty = random.Random(seed), Novelty()
    # Every model runs the common kernels, so those with kernels of their own get more turns.
    names = [name for name in space.models() for _ in range(math.ceil(rarity(name)))]
    models = itertools.chain.from_iterable(chance.sample(names, len(names)) for _ in itertools.count())
    for number in itertools.count(1):
        kept: Choice = chance.choice(favoured) if favoured and number % _UNFAVOURED_EVERY else {}
        kept = {"model": next(models), **kept}
        if on_gpu and not number % _LARGE_EVERY:
            kept = _enlarged(kept, space.LARGE, chance)
        elif not number % _THIN_EVERY:
            kept = _enlarged(kept, space.THIN, chance)
        elif on_gpu and chance.random() < 0.5:
            kept = {"ctx_size": chance.choice(_PAST_THE_PADDING), **kept}
        choice = max((_random_choice(chance, on_gpu, kept) for _ in range(_CANDIDATES)), key=novelty.merit)
        novelty.add(choice)
        yield choice
