"""Standard streams that are closed or full must not change the exit code into that of a failure."""

import io
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, suppress
from typing import TextIO

BROKEN_PIPE = 128 + signal.SIGPIPE


def silence(stream: TextIO) -> None:
    """Also drops what is buffered, which would fail again when Python exits."""
    with suppress(OSError), open(os.devnull, "w") as nowhere:  # noqa: PTH123
        os.dup2(nowhere.fileno(), stream.fileno())


class _Forgiving(io.TextIOBase):
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return self._stream.encoding

    def isatty(self) -> bool:
        return self._stream.isatty()

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError:
            silence(self._stream)
        return len(text)


@contextmanager
def harmless_stderr() -> Iterator[None]:
    """It carries only progress and messages, so the run goes on without it."""
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:  # closed: the next file to be opened would take its place
            setattr(sys, name, open(os.devnull, "r+"))  # noqa: PTH123, SIM115
    with redirect_stderr(_Forgiving(sys.stderr)):
        yield
