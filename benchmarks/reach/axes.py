"""A family of candidates, and the axes along which its cases differ.

A value of an axis is a label and some keys of a case. Keys that start with "?" are parameters of the model.
"""

from dataclasses import dataclass, field
from typing import Any

from benchmarks.reach.known_faults import Keys

Axis = dict[str, Keys]


@dataclass(frozen=True)
class Family:
    name: str
    purpose: str
    axes: dict[str, Axis]
    keys: Keys = field(default_factory=dict)
    # Groups of axes whose every combination `default` must hold. Elsewhere it holds each value once.
    crossed: tuple[str, ...] = ()
    # Values that `default` takes only for the code that they add.
    spare: tuple[str, ...] = ()
    only_in_full: bool = False
    # Of many axes, most are free in most cases. They then take any value, and not always their first.
    shuffled: bool = False


def models(names: str) -> Axis:
    return {name: {"model": name} for name in names.split()}


def values(key: str, values: Any, prefix: str = "") -> Axis:
    return {f"{prefix}{value}".lower(): {key: value} for value in values}


def long_prompt(tokens: int, **more: Any) -> Keys:
    """A long prompt, with as few scored tokens as the others have."""
    return {"ctx_size": tokens, "batch_size": tokens, "score_from": tokens - 48, **more}


def steps(labels: str) -> Axis:
    named = {"whole": {}, "ramp": {"step": 9, "ramp": True}}
    return {name: named[name] if name in named else {"step": int(name[4:])} for name in labels.split()}


def sequences(count: int, **more: Any) -> Keys:
    return {"ctx_size": 64, "score_from": 40, "batch_size": 64 * count, "chunks": count, **more}


Q8_CACHE = {"cache_type_k": "q8_0", "cache_type_v": "q8_0"}
FLASH: Axis = {"fa": {}, "nofa": {"flash_attn": "off"}}
SINKS: Axis = {"gpt-oss": {"model": "gpt-oss", "?yarn": 0}}  # with YaRN, its shift is a known failure
