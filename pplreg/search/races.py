"""Finds the first node whose output varies while all before it do not, bisecting where watching hides it."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from pplreg.core.nodes import Node, patch_of
from pplreg.core.result import Culprit
from pplreg.engine.protocol import Sighting, Watch
from pplreg.judge.culprits import culprit
from pplreg.search.passes import Turn, passes, unfailing
from pplreg.search.probe import Budget, Probe

# Some faults differ only between processes, in a first pass, or in a later context.
_TURNS = (Turn("alone", 3), Turn("new-context", 2))
_ROUND = sum(turn.passes for turn in _TURNS)
_LEAST_PATIENCE = 6
_EXPECTED_SIGHTINGS = 4  # a fault that should have shown this often, and did not, is hidden
_CAPTURE_TRIES, _SPLITS_TRIED, _MOST_FIRST_PASSES = 8, 3, 32
_MOST_SUSPECTS = 8  # of a longer stretch of the graph, the first are no likelier than the rest
Side = Literal["left", "right"] | None


@dataclass(frozen=True)
class Race:
    varies: bool
    culprits: list[Culprit] = field(default_factory=list)
    note: str | None = None


def digests(probe: Probe, count: int) -> Iterator[tuple[str, ...]]:
    """Of so many unwatched passes."""
    found = unfailing(passes(probe, itertools.cycle(_TURNS)))
    return (each.trace.digests for each in itertools.islice(found, count))


def narrow(span: range, side_of: Callable[[int, int, int], Side], budget: Budget) -> range:
    """Bisect the span. `side_of(before, middle, last)` is None if watching `middle` hides it all."""
    while len(span) > 1 and not budget.spent:
        centre = (span.start + span.stop - 2) / 2
        for middle in sorted(span[:-1], key=lambda at: abs(at - centre))[:_SPLITS_TRIED]:
            if side := side_of(span.start - 1, middle, span[-1]):
                span = range(span.start, middle + 1) if side == "left" else range(middle + 1, span.stop)
                break
        else:
            break
    return span


class RaceHunt:
    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._unwatched: Counter[tuple[str, ...]] = Counter()

    @property
    def patience(self) -> int | None:
        """How many clean passes show that the fault is gone; None if it never showed unwatched."""
        total = self._unwatched.total()
        odd = total - max(self._unwatched.values(), default=0)
        return max(_LEAST_PATIENCE, _EXPECTED_SIGHTINGS * total // odd) if odd else None

    def show_unwatched(self, budget: Budget) -> None:
        """Until the passes have varied enough to tell how often they do."""
        while not budget.spent and self._unwatched.total() < _MOST_FIRST_PASSES and not self.patience:
            self._unwatched.update(digests(self._probe, 2 * _ROUND))

    def _first_to_vary(self, keys: frozenset[str] | None, count: int, budget: Budget) -> Sighting | None:
        """Each of so many watched passes is held against the first."""
        expected: dict[str, int] = {}
        watched = passes(self._probe, itertools.cycle(_TURNS), Watch(keys, expected=expected))
        for number, each in enumerate(itertools.islice(unfailing(watched), count), 1):
            if each.sighting.varied:
                return each.sighting
            expected.update(each.sighting.digests)
            if budget.spent and number >= _ROUND:
                break
        return None

    def search(self, nodes: list[Node], budget: Budget, meanwhile: Callable[[], None]) -> Race:
        """Watched and unwatched passes take turns, so that a fault which watching hides is noticed.

        `meanwhile` is called after each round, for work that must not wait until the budget is spent.
        """
        watched = 0
        while not (watched and budget.spent):
            odd, watched = self._first_to_vary(None, _ROUND, budget), watched + _ROUND
            self._unwatched.update(digests(self._probe, _ROUND))
            meanwhile()
            if odd and odd.varied:
                return Race(True, [self._describe(odd.varied, odd)])
            if self.patience and watched >= 2 * self.patience:
                return self._narrowed(nodes, budget)
        if self.patience:
            return Race(
                True, note="it varies, but no watched pass did before the budget ended; raise --budget"
            )
        tried = f"{watched + self._unwatched.total()} passes and {budget.seconds:g} s"
        return Race(False, note=f"nothing varied in {tried}; a rarer fault needs more --budget")

    def _describe(self, node: Node, odd: Sighting) -> Culprit:
        finding = "it is the first node whose output varies while its inputs do not"
        watched = passes(self._probe, itertools.cycle(_TURNS), Watch(expected=odd.digests, capture=node.key))
        for each in itertools.islice(unfailing(watched), _CAPTURE_TRIES):
            other = each.sighting
            if other.varied == node and other.output is not None and odd.output is not None:
                where = patch_of(other.output != odd.output)
                return culprit(node, f"{finding}: {where.count:,} values differ" if where else finding, where)
        return culprit(node, finding)

    def _narrowed(self, nodes: list[Node], budget: Budget) -> Race:
        def side_of(before: int, middle: int, last: int) -> Side:
            keys = frozenset(nodes[at].key for at in (before, middle, last) if at >= 0)
            sides: dict[str, Side] = {nodes[middle].key: "left", nodes[last].key: "right"}
            odd = self._first_to_vary(keys, 2 * (self.patience or 0), budget)
            return sides.get(odd.varied.key) if odd and odd.varied else None

        span = narrow(range(len(nodes)), side_of, budget)
        finding = f"it is one of {len(span)} nodes that vary only while they run without a stop between them"
        note = (
            "the variance vanishes when every node is watched, which synchronizes and undoes fusion; "
            f"watching fewer and bisecting narrowed it to {len(span)} of {len(nodes)} nodes"
        )
        note += " before the budget ended" * budget.spent
        if len(span) > _MOST_SUSPECTS:
            ends = f"from {nodes[span[0]].tensor} to {nodes[span[-1]].tensor}"
            return Race(True, note=f"{note}. They run {ends}, which is too many to blame an op")
        return Race(True, [culprit(nodes[at], finding) for at in span], note)
