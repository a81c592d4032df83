"""Standard streams. No text steers a CI runner, and none that cannot be written passes for a failed run."""

import io
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import TextIO

# The first character of what GitHub, Azure or TeamCity would take for a command in a log.
_COMMAND = re.compile(r"(?m)^[^\S\n]*:(?=:)|#(?=#\w*\[)")


def silence(stream: TextIO) -> None:
    """Also drops what is buffered, which would fail again when Python exits."""
    with suppress(OSError), open(os.devnull, "w") as nowhere:  # noqa: PTH123
        os.dup2(nowhere.fileno(), stream.fileno())


class _Inert(io.TextIOBase):
    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return self.stream.encoding

    def isatty(self) -> bool:
        return self.stream.isatty()

    def fileno(self) -> int:
        return self.stream.fileno()

    def write_as_is(self, text: str) -> None:
        encoding = self.encoding or "utf-8"
        self.stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        self.stream.flush()

    def write(self, text: str) -> int:
        self.write_as_is(_COMMAND.sub(lambda found: f"{found[0][:-1]}\\x{ord(found[0][-1]):x}", text))
        return len(text)


class _Forgiving(_Inert):
    """Standard error carries only progress and messages, so the run goes on without it."""

    def write_as_is(self, text: str) -> None:
        try:
            super().write_as_is(text)
        except OSError:
            silence(self.stream)


def command_the_runner(text: str) -> None:
    assert isinstance(sys.stdout, _Inert)
    sys.stdout.write_as_is(text)


@contextmanager
def guarded() -> Iterator[None]:
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:  # closed: the next file to be opened would take its place
            setattr(sys, name, open(os.devnull, "r+"))  # noqa: PTH123, SIM115
    with redirect_stdout(_Inert(sys.stdout)), redirect_stderr(_Forgiving(sys.stderr)):
        yield
