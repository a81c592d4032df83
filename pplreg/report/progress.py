"""Progress on standard error: a status line in a terminal, plain lines in a log."""

from typing import Self

from rich.text import Text

from pplreg.core.progress import Progress
from pplreg.report.figures import printable
from pplreg.report.terminal import line, make_console


class TerminalProgress(Progress):
    def __init__(self) -> None:
        self._console = make_console(stderr=True)
        self._status = self._console.status("starting") if self._console.is_terminal else None

    def __enter__(self) -> Self:
        if self._status:
            self._status.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._status:
            self._status.stop()

    def tick(self, text: str) -> None:
        if self._status:
            self._status.update(Text(printable(text)))

    def step(self, text: str) -> None:
        if self._status:
            self.tick(text)
        else:
            line(self._console, text)

    def note(self, text: str) -> None:
        line(self._console, f"note: {text}", "yellow")
