"""Run against run: the first node whose output varies while all before it do not."""

import itertools
from collections import Counter

from pplreg.commands.locate.probe import Budget, Probe, Side, narrow
from pplreg.core.nodes import Node
from pplreg.core.result import Culprit, Result
from pplreg.engine.protocol import Sighting, Watch
from pplreg.exact.error import measure_error
from pplreg.judge.culprits import culprit

_ROUNDS_PER_PROCESS = 4  # some faults differ only between processes, or in a first pass
_LEAST_PATIENCE = 6
_EXPECTED_SIGHTINGS = 4  # a fault that should have shown this often, and did not, is hidden
_CAPTURE_TRIES = 8
_MOST_FIRST_PASSES = 32


class RaceHunt:
    def __init__(self, probe: Probe, result: Result) -> None:
        self._probe, self._result = probe, result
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
            self._sample_unwatched(2 * _ROUNDS_PER_PROCESS)

    def search(self, nodes: list[Node], seen_before: bool, budget: Budget) -> bool:
        """Watched and unwatched passes take turns, so that a fault which watching hides is noticed."""
        probe, rounds = self._probe, 0
        expected = probe.watch(Watch(expected={}))[1].digests
        while not (rounds and budget.spent):
            probe.restart()
            for _ in range(_ROUNDS_PER_PROCESS):
                rounds += 1
                probe.workspace.progress.tick(f"watched pass {rounds}")
                if rounds % _ROUNDS_PER_PROCESS == 0:
                    probe.renew_context()
                sighting = probe.watch(Watch(expected=expected))[1]
                if sighting.varied:
                    self._result.culprits = [self._describe(sighting.varied, sighting)]
                    self._sample_unwatched(_ROUNDS_PER_PROCESS)
                    return True
            self._sample_unwatched(_ROUNDS_PER_PROCESS)
            if self.patience and rounds >= 2 * self.patience:
                self._narrow(nodes, budget)
                return True
        if self.patience or seen_before:
            self._result.notes.append(
                "it varies, but no watched pass did before the budget ended; raise --budget"
            )
        else:
            passes = rounds + self._unwatched.total()
            self._result.notes.append(
                f"nothing varied in {passes} passes and {budget.seconds:g} s; "
                "a rarer fault needs more --budget"
            )
        return bool(self.patience)

    def _sample_unwatched(self, passes: int) -> None:
        self._unwatched.update(itertools.islice(self._probe.varied_passes(), passes))

    def _describe(self, node: Node, odd: Sighting) -> Culprit:
        finding = "it is the first node whose output varies while its inputs do not"
        for attempt in range(_CAPTURE_TRIES):
            if attempt:
                self._probe.restart()
            other = self._probe.watch(Watch(expected=odd.digests, capture=node.key))[1]
            if other.varied == node and other.output is not None and odd.output is not None:
                error = measure_error(other.output, odd.output)
                return culprit(node, f"{finding}: {error.count:,} values differ" if error else finding, error)
        return culprit(node, finding)

    def _narrow(self, nodes: list[Node], budget: Budget) -> None:
        def side_of(before: int, middle: int, last: int) -> Side:
            keys = frozenset(nodes[at].key for at in (before, middle, last) if at >= 0)
            sides: dict[str, Side] = {nodes[middle].key: "left", nodes[last].key: "right"}
            expected: dict[str, int] = {}
            for attempt in range(2 * (self.patience or 0)):
                if attempt % 2:
                    self._probe.renew_context()
                sighting = self._probe.watch(Watch(keys, expected=expected))[1]
                if sighting.varied and sighting.varied.key in sides:
                    return sides[sighting.varied.key]
                if budget.spent:
                    break
                expected = sighting.digests
            return None

        span = narrow(range(len(nodes)), side_of, budget)
        finding = f"it is one of {len(span)} nodes that vary only while they run without a stop between them"
        self._result.culprits = [culprit(nodes[at], finding) for at in span[:8]]
        self._result.notes.append(
            "the variance vanishes when every node is watched, which synchronizes and undoes fusion; "
            f"watching fewer and bisecting narrowed it to {len(span)} of {len(nodes)} nodes"
            + (" before the budget ended" if budget.spent else "")
        )
