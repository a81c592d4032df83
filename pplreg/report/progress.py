"""Progress on standard error: one line with a bar in a terminal, and a plain line now and then in a log."""

import threading
import time
from typing import Self

from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from pplreg.core.progress import Progress
from pplreg.report.figures import printable
from pplreg.report.terminal import line, make_console

_LOG_EVERY = 10  # seconds
_BAR_WIDTH = 20
_SETTLED = 0.02  # the share of the work from which its pace tells something


class TerminalProgress(Progress):
    def __init__(self) -> None:
        self._console = make_console(stderr=True)
        self._status = self._console.status("starting") if self._console.is_terminal else None
        self._lock, self._doing, self._logged = threading.Lock(), "", 0.0
        self.expect(0, 0)

    def __enter__(self) -> Self:
        if self._status:
            self._status.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._status:
            self._status.stop()

    def expect(self, cases: int, weight: float) -> None:
        self._cases, self._weight, self._started = cases, weight, time.monotonic()
        self._cases_done, self._weight_done = 0, 0.0

    def _count(self) -> str:
        count, share = f"[{self._cases_done}/{self._cases}]", self._weight_done / self._weight
        if not _SETTLED <= share < 1:
            return count
        left = (time.monotonic() - self._started) * (1 - share) / share
        return f"{count} about {f'{left / 60:.0f} min' if left > 100 else f'{max(left, 1):.0f} s'} left"

    def _draw(self) -> None:
        if not self._status:
            return
        row = Table.grid(padding=(0, 1))
        doing = Text(printable(self._doing), no_wrap=True, overflow="ellipsis")
        if self._cases_done < self._cases:
            row.add_column(width=_BAR_WIDTH)
            row.add_column(no_wrap=True)
            row.add_row(ProgressBar(self._weight, self._weight_done), Text(self._count()), doing)
        else:
            row.add_row(doing)
        self._status.update(row)

    def advance(self, weight: float) -> None:
        with self._lock:
            self._cases_done, self._weight_done = self._cases_done + 1, self._weight_done + weight
            if not self._status and time.monotonic() > self._logged + _LOG_EVERY:
                self._logged = time.monotonic()
                line(self._console, self._count())
        self._draw()

    def tick(self, text: str) -> None:
        self._doing = text
        self._draw()

    def step(self, text: str) -> None:
        if self._status:
            self.tick(text)
        else:
            line(self._console, text)

    def note(self, text: str) -> None:
        line(self._console, f"note: {text}", "yellow")
