"""How a batch of chunks becomes engine calls, with what a server does to the cache between them.

Every script leaves each sequence with the very tokens that plain decoding gives it, in the same order. So the
same case without its cache operation is its twin. `traffic` does everything, and the others one thing each.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate, cycle, pairwise, takewhile, zip_longest

from pplreg.core.errors import Unsupported
from pplreg.core.settings import DRAFT, Settings
from pplreg.core.steps import EVERYTHING, CacheCan, Call, Edit, Span, Step
from pplreg.core.traffic import Server

_REPEATS = 8  # a GPU needs a few equal calls before it replays a recorded graph


def _pieces(start: int, stop: int, size: int) -> list[range]:
    return [range(at, min(at + size, stop)) for at in range(start, stop, size)]


def _steps(settings: Settings, size: int) -> list[range]:
    """The scored part of a chunk."""
    sizes = cycle(range(1 if settings.ramp else size, size + 1))
    starts = takewhile(lambda at: at < settings.ctx_size, accumulate(sizes, initial=settings.first_scored))
    return [range(start, stop) for start, stop in pairwise([*starts, settings.ctx_size])]


def _together(chunks: int, pieces: list[range]) -> list[Call]:
    return [tuple(Span(chunk, piece, chunk) for chunk in range(chunks)) for piece in pieces]


def _mixed(settings: Settings, chunks: int, target: int) -> Iterator[Call]:
    """One sequence generates, while each of the others is read from its start in pieces of its own size."""
    first, size = settings.first_scored, settings.ctx_size
    yield (Span(target, range(first), target),)
    sizes = {chunk: 5 + 6 * chunk for chunk in range(chunks)}
    plans = [
        _steps(settings, settings.step or 1) if chunk == target else _pieces(0, size, sizes[chunk])
        for chunk in range(chunks)
    ]
    for pieces in zip_longest(*plans):
        yield tuple(Span(chunk, piece, chunk) for chunk, piece in enumerate(pieces) if piece)


def _edited_prompt(settings: Settings, chunks: int, target: int) -> Iterator[Step]:
    first, spare = settings.first_scored, settings.sequences
    draft = Span(target, range(first, min(first + DRAFT, settings.ctx_size)), target, decoy=True)

    def prompt(stop: int = first, **changes: int) -> Iterator[Call]:
        for call in _together(chunks, _pieces(0, stop, settings.call_size)):
            yield tuple(replace(span, **changes) if span.chunk == target else span for span in call)  # type: ignore[arg-type]

    match settings.cache_op:
        case "shift":
            yield from prompt(offset=settings.ctx_size // 2)
            yield Edit("shift", target, -(settings.ctx_size // 2))
        case "rewind":  # as when a draft is rejected
            yield from prompt(first - 1)
            (last,) = _together(chunks, [range(first - 1, first)])
            yield (*last, draft)
            yield Edit("drop", target, start=first)
        case "copy":  # the original then goes its own way
            yield from prompt(sequence=spare)
            yield Edit("copy", target, spare)
            yield (replace(draft, sequence=spare),)
        case _:  # into a sequence that held something else
            yield from prompt(sequence=spare)
            yield (replace(draft, tokens=range(len(draft.tokens))),)
            yield from (Edit("save", spare), Edit("load", target, spare), Edit("drop", spare))


def _traffic(settings: Settings, chunks: int, can: CacheCan) -> Sequence[Step]:
    steps = (server := Server(settings, can)).serve(chunks)
    if settings.traffic_events and not server.struck and chunks == settings.sequences:
        raise Unsupported(
            "setting",
            f"this traffic has none of {settings.traffic_events}, or this model's cache can do none of them",
            "Name other traffic_events, or score more tokens.",
        )
    return steps


@lru_cache(maxsize=256)
def script(settings: Settings, chunks: int, can: CacheCan = EVERYTHING) -> Sequence[Step]:
    """The steps for a batch of this many chunks. The last is always a call."""
    first, size, target = settings.first_scored, settings.ctx_size, settings.cache_sequence % chunks
    if settings.cache_op == "traffic":
        return _traffic(settings, chunks, can)
    if settings.cache_op == "mixed":
        return list(_mixed(settings, chunks, target))
    if not settings.cache_op and not settings.step:
        return list(_together(chunks, _pieces(0, size, settings.call_size)))
    prompt = _together(chunks, _pieces(0, first, settings.call_size))
    scored = _together(chunks, _steps(settings, settings.step or settings.call_size))
    return [*(_edited_prompt(settings, chunks, target) if settings.cache_op else prompt), *scored]


def in_brief(steps: Sequence[Step], first_scored: int) -> Sequence[Step]:
    """Up to where the engine has been given the same sizes for some calls in a row."""
    sizes = [None if isinstance(step, Edit) else [len(span.tokens) for span in step] for step in steps]
    for end in range(_REPEATS, len(steps)):
        last = steps[end - _REPEATS]
        scored = not isinstance(last, Edit) and all(span.scored(first_scored) for span in last)
        if scored and sizes[end - _REPEATS : end] == [sizes[end - 1]] * _REPEATS:
            return steps[:end]
    return steps
