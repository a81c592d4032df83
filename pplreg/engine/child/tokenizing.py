"""Tokenizes a text in overlapping windows: only as much as is needed, on several threads, in flat memory."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from pplreg.core.trace import Array

WINDOW, OVERLAP = 1 << 15, 1 << 12  # characters
_EDGE = 128  # tokens at the end of a window, which its cut may have changed
_ANCHOR = 128  # tokens before those, which the next window must repeat
_USUALLY_ENOUGH = 2  # windows
_THREADS = 4

Tokenizer = Callable[[str], Array]


def _windows(tokenizer: Tokenizer, text: str) -> Iterator[Array]:
    starts = range(0, max(len(text) - OVERLAP, 1), WINDOW - OVERLAP)
    yield from (tokenizer(text[start : start + WINDOW]) for start in starts[:_USUALLY_ENOUGH])
    with ThreadPoolExecutor(_THREADS) as pool:
        for at in range(_USUALLY_ENOUGH, len(starts), _THREADS):
            yield from pool.map(
                tokenizer, [text[start : start + WINDOW] for start in starts[at : at + _THREADS]]
            )


def _after(anchor: Array, tokens: Array) -> Array | None:
    """What follows the anchor, if that occurs exactly once."""
    places = [
        at
        for at in np.flatnonzero(tokens == anchor[0])
        if np.array_equal(tokens[at : at + anchor.size], anchor)
    ]
    return tokens[places[0] + anchor.size :] if len(places) == 1 else None


def _from_the_start(tokenizer: Tokenizer, text: str, needed: int | None) -> Array:
    """Ever longer starts of the text, until two agree on all that is needed."""
    length, earlier = WINDOW, None
    while needed is not None and length < len(text):
        tokens = tokenizer(text[:length])[: needed + _EDGE]
        if earlier is not None and tokens.size == needed + _EDGE and np.array_equal(tokens, earlier):
            return tokens[:needed]
        length, earlier = 2 * length, tokens
    return tokenizer(text)[:needed]


def tokenize(tokenizer: Tokenizer, text: str, needed: int | None) -> Array:
    """The first tokens that the whole text gives. Windows are joined only where two of them agree."""
    windows = _windows(tokenizer, text)
    settled: list[Array] = []
    count, rest = 0, next(windows)
    for window in windows:
        kept = rest[:-_EDGE]
        following = _after(kept[-_ANCHOR:], window) if kept.size >= _ANCHOR else None
        if following is None:  # a text that repeats itself, or a tokenizer that looks far ahead
            return _from_the_start(tokenizer, text, needed)
        settled.append(kept)
        count, rest = count + kept.size, following
        if needed is not None and count >= needed:
            break
    return np.concatenate([*settled, rest])[:needed]
