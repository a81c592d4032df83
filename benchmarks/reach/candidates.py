"""Turns each family into cases that hold every pair of its axes' values, not the whole product."""

import itertools
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from urllib.parse import urlencode

from benchmarks.reach import families, serving
from benchmarks.reach.axes import Family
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
    "parity": ["cpu", "whole-chunk", "repack", "dirty"],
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


def _triples(family: Family, choice: Choice) -> set[Choice]:
    groups = (group.split() for group in family.crossed)
    return {tuple(pair for pair in choice if pair[0] in group) for group in groups if len(group) > 2}


def _covering(family: Family) -> Iterator[Choice]:
    axes = ([(axis, label) for label in values] for axis, values in family.axes.items())
    product = list(itertools.product(*axes))
    if family.shuffled:
        product.sort(key=lambda choice: zlib.crc32(str(choice).encode()))
    choices = {
        choice: _pairs(choice) | _triples(family, choice)
        for choice in product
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
    if keys.get("flash_attn") == "off" and keys.get("cache_type_v", "").startswith("q"):  # nor such values
        del keys["cache_type_v"]
    if "parity" in keys:
        keys["parity"] = list(dict.fromkeys([*keys["parity"], "dirty"]))
    if family.name == "traffic":
        keys["traffic_seed"] = zlib.crc32(" ".join(labels.values()).encode()) % 1000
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
        for number, family in enumerate((*families.FAMILIES, *serving.FAMILIES))
        for choice in _covering(family)
    ]
