"""Makes a failing case as small and as plain as it can be while it still fails.

The caller's `fails` says whether a candidate has the same failure. Three things hold:
- What is returned is the choice that was given, or one for which `fails` was true.
- Each step drops a value or an event, or takes an earlier one of its axis, so the search ends.
- Nothing is remembered here, so `fails` may cache its answers, and may say no once time is up.
"""

from collections.abc import Callable, Iterator
from typing import Any

from pplreg.core.steps import EVERYTHING
from pplreg.core.traffic import Server
from pplreg.inputs.suite import make_case
from pplreg.inputs.zoo import space
from pplreg.inputs.zoo.recipe import parameters_of, parent_of, recipe_of
from pplreg.inputs.zoo.space import Choice

Fails = Callable[[Choice], bool]
SIZES = ("layers", "width", "hidden", "expert_hidden", "experts", "vocabulary", "ctx_size")
_VALUES_TRIED = 3  # of each axis, from its plainest


def without(choice: Choice, axes: list[str]) -> Choice:
    return {axis: value for axis, value in choice.items() if axis not in axes}


def _drop(choice: Choice, axes: list[str], fails: Fails) -> Choice:
    """All of them at once if that can be, or else each half in turn."""
    if not axes or fails(without(choice, axes)):
        return without(choice, axes)
    if len(axes) == 1:
        return choice
    half = len(axes) // 2
    return _drop(_drop(choice, axes[:half], fails), axes[half:], fails)


def _plainer_models(choice: Choice) -> Iterator[Choice]:
    for name in dict.fromkeys(("llama", "qwen3-moe", parent_of(choice["model"]))):
        if name == choice["model"]:
            return
        if name:
            sizes = {*space.PARAMETERS, *parameters_of(choice["model"])}
            lacking = [axis for axis in sizes if axis not in space.axes_of(name, False)]
            yield {**without(choice, lacking), "model": name}


def _plainer_values(choice: Choice, axis: str) -> list[Any]:
    values = list(space.AXES.get(axis, ()))
    if axis in choice:
        plainer = values[: values.index(choice[axis])] if choice[axis] in values else values
        return plainer[: len(space.PLAIN_TYPES) if axis == "quantize" else _VALUES_TRIED]
    usual = (
        space.keys_of(choice)["ctx_size"]
        if axis == "ctx_size"
        else recipe_of(choice["model"]).parameters[axis]
    )
    return [value for value in values if value < usual][:_VALUES_TRIED]


def _fewest_events(choice: Choice, fails: Fails) -> Choice:
    """A traffic's events are dropped as axes are. One stays, so that the script is still a traffic."""
    settings = make_case({"id": "traffic", **space.keys_of(choice)}, "a traffic").settings
    (server := Server(settings, EVERYTHING)).serve(settings.sequences)

    def with_only(events: Choice) -> Choice:
        return {**choice, "traffic_events": ",".join(events)}

    left = _drop(
        dict.fromkeys(server.struck), server.struck, lambda some: bool(some) and fails(with_only(some))
    )
    return with_only(left) if len(left) < len(server.struck) else choice


def plainest(choice: Choice, fails: Fails) -> Choice:
    """What is left of the choice is the fault's trigger."""
    choice = _drop(choice, [axis for axis in choice if axis != "model"], fails)
    choice = next(filter(fails, _plainer_models(choice)), choice)
    for axis in [axis for axis in choice if axis != "model"]:
        choice = next(
            filter(fails, ({**choice, axis: value} for value in _plainer_values(choice, axis))), choice
        )
    choice = _drop(choice, [axis for axis in choice if axis != "model"], fails)
    return _fewest_events(choice, fails) if choice.get("cache_op") == "traffic" else choice


def smallest(choice: Choice, fails: Fails) -> Choice:
    for axis in SIZES:
        if axis not in choice and axis in space.axes_of(choice["model"], False):
            smaller = ({**choice, axis: value} for value in _plainer_values(choice, axis))
            choice = next(filter(fails, smaller), choice)
    return choice
