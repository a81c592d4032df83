"""A seeded script of what a server does while it generates.

The scored requests arrive one after another, with prompts of unequal length. Each round is one call, and
every few rounds an event strikes one of them. Visitors are requests with other tokens, which are not scored.
An event draws from a seed of its own, so that a script can be shrunk by leaving events out.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import NamedTuple

from numpy.random import RandomState  # its stream is the same in every numpy

from pplreg.core.settings import DRAFT, Settings
from pplreg.core.steps import EVERY, CacheCan, Call, Edit, Form, Span, Step

_ROUNDS_FOR_AN_EVENT = 3  # the engine reuses a graph, and a GPU records one, only after equal calls
_SHIFT = 32  # a model that attends to blocks of tokens must keep its blocks
_DIVIDED = 3  # tokens
_LONGEST_VISIT = 90


class Event(NamedTuple):
    kind: str
    form: Form = "memory"


# Each script goes through these, in an order of its own.
_DECK = (
    *[Event("visit")] * 3,
    *[Event("draft")] * 3,
    *[Event("shift")] * 2,
    *map(Event, ("discard", "divide", "copy", "move", "keep")),
    *(Event("restore", form) for form in ("memory", "file", "device")),
    Event("checkpoint", "partial"),
    *(Event("reload", form) for form in ("memory", "file")),
)
_NEEDS = {
    "draft": CacheCan.REWIND,
    "shift": CacheCan.SHIFT,
    "divide": CacheCan.SHIFT,
    "discard": CacheCan.SHIFT | CacheCan.RANGES,
}


@dataclass(eq=False)
class _Request:
    chunk: int
    sequence: int
    prompt: int  # the tokens that are read in large pieces
    length: int
    piece: int
    done: int = 0
    offset: int = 0
    visitor: bool = False
    shares_cells: bool = False

    @property
    def end(self) -> int:
        return self.done + self.offset

    def read(self, tokens: int) -> Span:
        self.done += tokens
        return Span(
            self.chunk, range(self.done - tokens, self.done), self.sequence, self.offset, self.visitor
        )

    def guess(self, tokens: int) -> Span:
        return Span(self.chunk, range(self.done, self.done + tokens), self.sequence, self.offset, decoy=True)


class Server:
    def __init__(self, settings: Settings, can: CacheCan) -> None:
        self._settings, self._can = settings, can
        self._live: list[_Request] = []
        self._drafts = 0  # rounds
        self._chance = RandomState(settings.traffic_seed)
        self.struck: list[str] = []  # the events so far, each as KIND@NUMBER

    def _draw(self, low: int, high: int) -> int:
        return int(self._chance.randint(low, max(low, high) + 1))

    def _leave(self, request: _Request) -> Iterator[Step]:
        self._live.remove(request)
        yield Edit("drop", request.sequence)
        yield Edit("confirm", request.sequence, -1)

    def _make_room(self) -> Iterator[Step]:
        if not self._free():
            yield from self._leave(next(each for each in self._live if each.visitor))

    def _free(self) -> list[int]:
        taken = {each.sequence for each in self._live}
        return [n for n in range(self._settings.sequences + self._settings.spare_sequences) if n not in taken]

    def _free_sequence(self) -> int:
        return (free := self._free())[self._draw(0, len(free) - 1)]

    def _arrive(self, chunk: int, prompt: int, length: int, visitor: bool = False) -> Iterator[Step]:
        yield from self._make_room()
        piece = self._draw(prompt // 3 + 1, prompt)
        self._live.append(_Request(chunk, self._free_sequence(), prompt, length, piece, visitor=visitor))

    def _round(self) -> Iterator[Step]:
        """Each request gets at least one token, so that the engine carries out what is pending for it."""
        left, spans = self._settings.call_size - len(self._live), []
        for each in self._live:
            is_prompt = each.done < each.prompt
            wanted = min(each.piece, each.prompt - each.done) if is_prompt else self._settings.step or 1
            spans.append(each.read(tokens := min(wanted, each.length - each.done, left + 1)))
            left -= tokens - 1
        yield tuple(sorted(spans, key=lambda span: span.sequence))

    def _drafted_round(self) -> Iterator[Step]:
        """The drafts fill one ubatch evenly. Over several, a sliding or recurrent cache cannot go back."""
        room = min(self._settings.ubatch_size, self._settings.call_size) // (DRAFT + 1)
        drafting = [each for each in self._generating() if each.done + DRAFT < each.length - 1][:room]
        call: Call = ()
        for each in sorted(drafting, key=lambda each: each.sequence):
            accepted = self._draw(1, DRAFT)
            call += (each.read(accepted), each.guess(DRAFT + 1 - accepted))
        yield from [call] if call else self._round()
        for each in drafting:
            bounded = CacheCan.RANGES in self._can and self._draw(0, 1)
            yield Edit("drop", each.sequence, start=each.end, stop=each.end + DRAFT if bounded else EVERY)

    def _generating(self) -> list[_Request]:
        return [each for each in self._live if not each.visitor and each.done >= each.prompt]

    def _visit(self, _: _Request, __: Form) -> Iterator[Step]:
        length = self._draw(2, min(_LONGEST_VISIT, self._settings.ctx_size))
        yield from self._arrive(0, max(1, length - self._draw(1, 12)), length, visitor=True)

    def _draft(self, _: _Request, __: Form) -> Iterator[Step]:
        self._drafts = _ROUNDS_FOR_AN_EVENT - 1
        yield from ()

    def _unshare(self) -> Iterator[Step]:
        """A cell moves for every sequence that has it."""
        for each in [each for each in self._live if each.shares_cells]:
            yield from self._leave(each)

    def _shift(self, request: _Request, _: Form) -> Iterator[Step]:
        yield from self._unshare()
        offset = (request.offset + _SHIFT * self._draw(1, 4)) % (5 * _SHIFT)
        yield Edit("shift", request.sequence, offset - request.offset)
        request.offset = offset

    def _discard(self, request: _Request, _: Form) -> Iterator[Step]:
        """A context shift drops the middle, which here is a gap, and moves the rest down."""
        yield from self._unshare()
        kept, gap = request.offset + self._draw(1, request.done - 1), self._draw(1, request.done)
        yield Edit("shift", request.sequence, gap, start=kept)
        yield Edit("drop", request.sequence, start=kept, stop=kept + gap)
        yield Edit("shift", request.sequence, -gap, start=kept + gap, stop=request.end + gap)

    def _divide(self, request: _Request, _: Form) -> Iterator[Step]:
        yield from self._unshare()
        if (first := request.end - _DIVIDED) >= max(_DIVIDED, request.offset):
            for position in reversed(range(first, request.end)):
                yield Edit("shift", request.sequence, position, start=position, stop=position + 1)
            yield Edit("divide", request.sequence, 2, start=2 * first)

    def _copied(self, request: _Request) -> Iterator[Step]:
        source, request.sequence = request.sequence, self._free_sequence()
        copy = Edit("copy", request.sequence, source)
        if self._settings.kv_unified and CacheCan.RANGES in self._can and self._draw(0, 1):
            cut = request.offset + self._draw(1, request.done)
            yield from (replace(copy, start=cut), replace(copy, start=0, stop=cut))
        else:
            yield copy

    def _copy(self, request: _Request, _: Form) -> Iterator[Step]:
        """The copy is scored, and the original goes on with other tokens."""
        yield from self._make_room()
        length = min(request.length, request.done + self._draw(2, 12))
        self._live.append(replace(request, length=length, visitor=True, shares_cells=True))
        yield from self._copied(request)

    def _move(self, request: _Request, _: Form) -> Iterator[Step]:
        yield from self._make_room()
        source = request.sequence
        yield from self._copied(request)
        yield Edit("drop", source)

    def _restore(self, request: _Request, form: Form) -> Iterator[Step]:
        """Over a visitor's tokens, if there is one."""
        source = request.sequence
        if visitor := next((each for each in self._live if each.visitor), None):
            self._live.remove(visitor)
        request.sequence = visitor.sequence if visitor else self._free_sequence()
        yield Edit("save", source, form=form)
        yield Edit("drop", source, start=0)
        yield Edit("load", request.sequence, source, form=form)

    def _checkpoint(self, request: _Request, form: Form) -> Iterator[Step]:
        """How a server goes back where the cache cannot rewind."""
        tokens = min(self._draw(1, 30), request.length - request.done, self._settings.call_size)
        yield Edit("save", request.sequence, form=form)
        yield (request.guess(tokens),)
        yield Edit("load", request.sequence, request.sequence, form=form)
        yield Edit("drop", request.sequence, start=request.end)

    def _reload(self, _: _Request, form: Form) -> Iterator[Step]:
        yield Edit("save", form=form)
        way = self._draw(0, 1 + (CacheCan.RANGES in self._can))
        yield Edit("drop") if way == 2 else Edit("clear", argument=way)
        yield from (Edit("confirm", each.sequence, -1) for each in self._live)
        yield Edit("load", argument=EVERY, form=form)

    def _keep(self, request: _Request, _: Form) -> Iterator[Step]:
        """The others wait outside the cache, as idle requests do."""
        others = [each.sequence for each in self._live if each is not request]
        yield from (Edit("save", sequence) for sequence in others)
        yield Edit("keep", request.sequence)
        yield from (Edit("confirm", sequence, -1) for sequence in others if self._settings.kv_unified)
        yield from (Edit("load", sequence, sequence) for sequence in others)

    def _strike(self, number: int, event: Event) -> Iterator[Step]:
        self._chance, generating = RandomState([self._settings.traffic_seed, number]), self._generating()
        name, needs = f"{event.kind}@{number}", _NEEDS.get(event.kind, CacheCan(0))
        if generating and needs in self._can and self._settings.has_event(name):
            self.struck.append(name)
            yield from _EVENTS[event.kind](self, generating[self._draw(0, len(generating) - 1)], event.form)
            yield from (Edit("confirm", each.sequence, each.end - 1) for each in self._live)

    def _serve(self, chunks: int) -> Iterator[Step]:
        first, size = self._settings.first_scored, self._settings.ctx_size
        deck = [_DECK[at] for at in self._chance.permutation(len(_DECK))]
        prompts = [self._draw(max(1, first - 8), first + (size - first) // 4) for _ in range(chunks)]
        waiting = list(enumerate(prompts))
        for rounds in count():
            number, phase = divmod(rounds, _ROUNDS_FOR_AN_EVENT)
            if waiting and not phase:
                yield from self._arrive(*waiting.pop(0), size)
            if not waiting and all(each.visitor for each in self._live):
                return
            if phase == 1:
                yield from self._strike(number, deck[number % len(deck)])
            if self._live:
                yield from self._drafted_round() if self._drafts else self._round()
            self._drafts = max(0, self._drafts - 1)
            for each in [each for each in self._live if each.done == each.length]:
                yield from self._leave(each)

    def serve(self, chunks: int) -> Sequence[Step]:
        steps = list(self._serve(chunks))
        while isinstance(steps[-1], Edit):
            steps.pop()
        return steps


_EVENTS: Mapping[str, Callable[[Server, _Request, Form], Iterator[Step]]] = {
    event.kind: getattr(Server, f"_{event.kind}") for event in _DECK
}
