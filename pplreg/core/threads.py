"""Work on many items side by side."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Answer = TypeVar("Answer")


def side_by_side(work: Callable[[Item], Answer], items: Iterable[Item], jobs: int) -> list[Answer]:
    """Ctrl-C ends it at once, where a plain pool would first finish every item."""
    threads = ThreadPoolExecutor(jobs)
    try:
        return list(threads.map(work, items))
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
