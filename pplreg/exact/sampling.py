"""Chooses the stretches of a graph to audit. Each ends where no backend fuses, so it runs as usual."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from pplreg.core.audit import Sample
from pplreg.core.steps import Edit, Step
from pplreg.exact.rounding import STORABLE
from pplreg.exact.table import DEFINITIONS, Placing

# In values. Of a heavy op only a sample is widened and computed.
_LARGEST, _LARGEST_HEAVY = 1 << 23, 1 << 27
_MOST_VALUES = 1 << 25  # beyond the first of each kind, and for each unit of effort


@dataclass(frozen=True)
class Entry:
    """A node that computes. It refers to other nodes by their index in the list of entries."""

    call: int  # the number of the decoding call that ran it
    piece: int  # numbers the parts of a graph that run on one device; outputs stay in memory within a part
    asked: int  # its index among all the nodes of that call
    op: str
    type: str
    kind: int
    group: str
    backend: str
    largest: int
    memory: int | None  # the node whose output it writes: itself, one that it works on in place, or none
    sources: tuple[int | None, ...]

    @property
    def role(self) -> Placing | None:
        """None where it cannot be judged."""
        definition = DEFINITIONS.get(self.op)
        if not definition or self.type not in STORABLE:
            return None
        if self.largest > (_LARGEST_HEAVY if definition.role == "heavy" else _LARGEST):
            return None
        return "alone" if self.op == "CPY" and self.type in ("i32", "i64") else definition.role


def calls_to_audit(steps: Sequence[Step]) -> tuple[set[int], set[int]]:
    """The last call of each size, and of those the ones that are audited whole: the smallest and the largest.

    Sizes choose kernels. A second of the smallest leaves room for its fused products beside the plain ones.
    """
    by_size: dict[int, list[int]] = defaultdict(list)
    for number, step in enumerate(steps):
        if not isinstance(step, Edit):
            by_size[sum(len(span.tokens) for span in step)].append(number)
    smallest, largest = by_size[min(by_size)], by_size[max(by_size)]
    whole = {*smallest[-2:], largest[-1]}
    return whole | {numbers[-1] for numbers in by_size.values()}, whole


def _may_go_on(graph: Sequence[Entry], start: int, at: int) -> bool:
    """Whether the node `at` can join a stretch. Only plain values that the stretch made can be followed."""
    before, entry = graph[at - 1], graph[at]
    followed = before.type in ("f32", "i32") and before.memory is not None and before.memory >= start
    return followed and (before.call, before.piece) == (entry.call, entry.piece)


def _light_runs(graph: Sequence[Entry]) -> Iterator[range]:
    for light, members in groupby(range(len(graph)), lambda at: graph[at].role in ("pointwise", "light")):
        indices = list(members)
        start = indices[0]
        for at in (*indices[1:], indices[-1] + 1) if light else ():
            if at > indices[-1] or not _may_go_on(graph, start, at):
                yield range(start, at)
                start = at


def _with_epilogue(graph: Sequence[Entry], start: int) -> range:
    """A heavy op and the pointwise ones after it; or a gate and an up product, with their activation."""
    end, second = start + 1, None
    for at in range(start + 1, len(graph)):
        entry, first = graph[at], graph[start]
        if not _may_go_on(graph, start, at):
            break
        if entry.role == "pointwise" and any(
            source is not None and source >= start for source in entry.sources
        ):
            second = None if "GLU" in entry.op else second
            end = end if second else at + 1
        elif entry.role == "heavy" and not second and end == at and _shares_activations(first, entry):
            second = at
        else:
            break
    return range(start, end)


def _shares_activations(first: Entry, second: Entry) -> bool:
    return (
        first.op == second.op and DEFINITIONS[first.op].is_product and first.sources[1] == second.sources[1]
    )


def _candidates(graph: Sequence[Entry], whole_calls: set[int]) -> Iterator[tuple[object, range]]:
    """Each stretch with its kind. Of the other calls, one node stands for each heavy or new op."""
    singles = [range(at, at + 1) for at, entry in enumerate(graph) if entry.role in ("heavy", "alone")]
    heavy = [span.start for span in singles if graph[span.start].role == "heavy"]
    fused = [span for at in heavy if len(span := _with_epilogue(graph, at)) > 1]
    for span in (*singles, *_light_runs(graph), *fused):
        if graph[span.start].call in whole_calls:
            yield tuple(graph[at].kind for at in span), span
    others: dict[tuple[int, str], list[int]] = defaultdict(list)
    met = {entry.op for entry in graph if entry.call in whole_calls}
    for at, entry in enumerate(graph):
        if entry.call not in whole_calls and entry.role and (entry.role == "heavy" or entry.op not in met):
            others[entry.call, entry.group].append(at)
    for (call, group), indices in others.items():
        at = indices[call % len(indices)]
        yield (call, group), range(at, at + 1)


def choose(graph: Sequence[Entry], whole_calls: set[int], sample: Sample) -> list[range]:
    """Stretches that do not overlap. Late ones come first: they have the far positions and the outliers."""
    kinds: dict[object, list[range]] = defaultdict(list)
    for kind, span in _candidates(graph, whole_calls):
        if not sample.ops or any(graph[at].op in sample.ops for at in span):
            kinds[kind].append(span)
    chosen: list[range] = []
    taken: set[int] = set()
    budget = sample.effort * _MOST_VALUES
    for turn in range(sample.each_kind):
        for spans in kinds.values():
            while spans and (not turn or budget > 0):
                span = spans.pop(-1 if turn % 2 == 0 else 0 if turn == 1 else len(spans) // 2)
                if taken.isdisjoint(span):
                    chosen.append(span)
                    taken.update(span)
                    budget -= sum(graph[at].largest for at in span) if turn else 0
                    break
    return sorted(chosen, key=lambda span: span.start)


def outputs(graph: Sequence[Entry], span: range, last_reader: dict[int, int]) -> list[int]:
    """The nodes of a stretch that any kernel must leave in memory: those that outlive it."""
    writers = {at if (memory := graph[at].memory) is None else memory: at for at in span}
    return [
        at
        for memory, at in writers.items()
        if at == span[-1] or not at < last_reader.get(memory, at) < span.stop
    ]
