"""Work that several threads may ask for, and that is done only once."""

import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")


class Once(Generic[K]):
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._outcomes: dict[K, Future[Any]] = {}

    def __call__(self, key: K, work: Callable[[], T]) -> T:
        """A thread that asks for work in progress waits for it. An error is kept too, and raised again."""
        mine: Future[T] = Future()
        with self._lock:
            outcome: Future[T] = self._outcomes.setdefault(key, mine)
        if outcome is mine:
            try:
                mine.set_result(work())
            except BaseException as error:
                mine.set_exception(error)
        return outcome.result()

    def forget(self, unwanted: Callable[[K], bool]) -> None:
        with self._lock:
            for key in [key for key in self._outcomes if unwanted(key)]:
                del self._outcomes[key]
