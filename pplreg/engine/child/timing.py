"""Decodes for the clock alone."""

import time
from collections.abc import Callable

import numpy as np

from pplreg.core.trace import Array
from pplreg.engine.child.context import Context


def seconds_to_decode(
    context: Context, tokens: Array, size: int, calls: int, on_call: Callable[[], None]
) -> float:
    """From an empty cache, with logits only for each call's last token, as a server asks for them."""
    positions = np.arange(size * calls)
    columns = (tokens[positions], positions, np.zeros_like(positions), positions % size == size - 1)
    entries = np.stack(columns, axis=1).astype(np.int32).reshape(calls, size, -1)
    context.clear()
    started = time.perf_counter()
    for call in entries:
        context.decode(call)
        on_call()
    return time.perf_counter() - started
