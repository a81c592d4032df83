"""Decodes for the clock alone."""

import time
from collections.abc import Callable

import numpy as np

from pplreg.core.steps import Edit
from pplreg.core.trace import Array
from pplreg.engine.child.context import Context
from pplreg.engine.child.nodes import Hook

_NODE_SECONDS, _MOST_REPEATS = 0.002, 512


class _OpClock(Hook):
    """Runs each node of an op again and again by itself, as one run is too short to time."""

    def __init__(self, context: Context, op: str) -> None:
        super().__init__(context.model.library)
        self._op, self._threads, self.seconds = op.encode(), context.settings.threads, 0.0

    def wants(self, tensor: int) -> bool:
        return bool(self.api.pr_op(tensor) == self._op)

    def computed(self, tensor: int) -> None:
        once = self.api.pr_time_node(tensor, self._threads, 1)
        repeats = min(int(_NODE_SECONDS / max(once, 1e-9)) + 1, _MOST_REPEATS)
        self.seconds += self.api.pr_time_node(tensor, self._threads, repeats) / repeats


def _entries(tokens: Array, start: int, size: int) -> Array:
    """With logits only for the last token, as a server asks for them."""
    positions = np.arange(start, start + size)
    columns = (tokens[positions % len(tokens)], positions, 0 * positions, positions == positions[-1])
    return np.stack(columns, axis=1).astype(np.int32)


def _fill(context: Context, tokens: Array, depth: int, on_call: Callable[[], None]) -> None:
    """The first time by decoding, and then from the saved state."""
    context.clear()
    if depth and context.has_saved(0):
        context.edit(Edit("load", 0, 0))
    elif depth:
        for start in range(0, depth, context.settings.call_size):
            context.decode(_entries(tokens, start, min(context.settings.call_size, depth - start)))
            on_call()
        context.edit(Edit("save", 0))


def seconds_to_decode(
    context: Context,
    tokens: Array,
    size: int,
    calls: int,
    depth: int,
    op: str | None,
    on_call: Callable[[], None],
) -> float:
    """Of so many calls, after `depth` tokens; or of one op's nodes in them, in a context that is watched."""
    context.hook = None
    _fill(context, tokens, depth, on_call)
    entries = [_entries(tokens, depth + size * call, size) for call in range(calls)]
    context.hook = clock = _OpClock(context, op) if op else None
    started = time.perf_counter()
    for call in entries:
        context.decode(call)
        on_call()
    return clock.seconds if clock else time.perf_counter() - started
