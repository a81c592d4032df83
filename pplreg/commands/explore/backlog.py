"""Failing draws that wait to be confirmed and shrunk."""

import threading
from collections.abc import Callable
from typing import NamedTuple

from pplreg.commands.explore.retrial import Retrial
from pplreg.inputs.zoo.space import Choice


class FailingDraw(NamedTuple):
    choice: Choice
    retrial: Retrial
    seconds: float  # into the search
    likely_cause: object


class Backlog:
    """Several jobs may work on it, but never two on failures that are likely to have one cause."""

    def __init__(self) -> None:
        self.waiting: list[FailingDraw] = []
        self._in_hand, self._lock = set[object](), threading.Lock()

    def _take(self, most_in_hand: int) -> FailingDraw | None:
        with self._lock:
            free = (each for each in self.waiting if each.likely_cause not in self._in_hand)
            if len(self._in_hand) >= most_in_hand or not (failure := next(free, None)):
                return None
            self.waiting.remove(failure)
            self._in_hand.add(failure.likely_cause)
            return failure

    def work_off(
        self, follow_up: Callable[[FailingDraw], None], jobs: int, stops: Callable[[], bool]
    ) -> None:
        """Returns at once if so many jobs are at it already."""
        while not stops() and (failure := self._take(jobs)):
            try:
                follow_up(failure)
            finally:
                self._in_hand.remove(failure.likely_cause)
