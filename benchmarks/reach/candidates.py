"""Turns each family into cases that hold every pair of its axes' values, not the whole product."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from urllib.parse import urlencode

from benchmarks.reach.families import FAMILIES, Family
from benchmarks.reach.known_faults import APART, Keys, around_faults
from benchmarks.reach.limits import REFUSED, for_older_engines
from pplreg.core.case import FIXED, Case
from pplreg.inputs.suite import make_case
from pplreg.inputs.zoo.recipe import recipe_of

DEFAULTS: Keys = {
    "corpus": FIXED,
    "optional": True,
    "quantize": "F16",
    "ctx_size": 96,
    "batch_size": 96,
    "chunks": 1,
    "threads": 1,
    "flash_attn": "on",
    "split_mode": "none",
    "parity": ["cpu", "whole-chunk", "repack"],
}
_CACHE_BLOCK = 32
Choice = tuple[tuple[str, str], ...]  # a label of each axis


@dataclass(frozen=True)
class Candidate:
    keys: Keys  # those that are not DEFAULTS
    demanded: frozenset[str]  # what it holds that `default` must
    pairs: frozenset[str]
    only_in_full: bool

    @property
    def id(self) -> str:
        return str(self.keys["id"])

    @property
    def case(self) -> Case:
        return make_case(DEFAULTS | self.keys, self.id)


def _pairs(choice: Choice) -> set[Choice]:
    return set(itertools.combinations(choice, min(2, len(choice))))


def _covering(family: Family) -> Iterator[Choice]:
    axes = ([(axis, label) for label in values] for axis, values in family.axes.items())
    choices = {
        choice: _pairs(choice)
        for choice in itertools.product(*axes)
        if not any(labels <= {label for _, label in choice} for labels in (*REFUSED, *APART))
    }
    left = set().union(*choices.values())
    while left:
        yield (best := max(choices, key=lambda choice: len(choices[choice] & left)))
        left -= choices[best]


def _candidate(number: int, family: Family, choice: Choice) -> Candidate:
    keys = {"model": "llama", **family.keys}
    for axis, label in choice:
        keys |= family.axes[axis][label]
    query = urlencode({key[1:]: str(keys.pop(key)).lower() for key in sorted(keys) if key[0] == "?"})
    address = f"{keys.pop('model')}{'?' if query else ''}{query}"
    labels, recipe = dict(choice), recipe_of(address)
    if recipe.parameters["head_size"] % _CACHE_BLOCK:  # the engine refuses to quantize such a cache
        keys = {key: value for key, value in keys.items() if not key.startswith("cache_type")}
    if family.name != "known":
        plain = make_case(DEFAULTS | keys | {"id": "plain", "model": f"generated://{address}"}, family.name)
        keys |= around_faults(plain)
    keys |= for_older_engines({family.name, recipe.architecture, *labels.values()})
    head = {
        "id": "-".join(filter(None, ("zoo", family.name, *labels.values()))),
        "family": family.name or "architectures",
        "purpose": family.purpose.format(about=recipe.about),
        "model": f"generated://{address}",
    }
    groups = [group.split() for group in (*family.axes, *family.crossed)]
    demanded = [[labels[axis] for axis in group] for group in groups]
    return Candidate(
        head | {key: value for key, value in keys.items() if DEFAULTS.get(key) != value},
        frozenset(f"{number} {values}" for values in demanded if not set(values) & set(family.spare)),
        frozenset(f"{number} {pair}" for pair in _pairs(choice)),
        family.only_in_full,
    )


def candidates() -> list[Candidate]:
    return [
        _candidate(number, family, choice)
        for number, family in enumerate(FAMILIES)
        for choice in _covering(family)
    ]
