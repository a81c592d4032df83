"""Ctrl-C and SIGTERM unwind the command, but do not wait for its threads. Every write is atomic."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_UNWIND_SECONDS = 1.5
_deadlines: list[threading.Timer] = []


def _leave() -> None:
    with suppress(OSError):
        os.write(2, b"\x1b[?25h" if os.isatty(2) else b"")  # the status line hid the cursor
    os._exit(128 + signal.SIGINT)


def _leave_soon() -> None:
    _deadlines.append(deadline := threading.Timer(_UNWIND_SECONDS, _leave))
    deadline.daemon = True
    deadline.start()


def _interrupt(*_: object) -> None:
    _leave_soon()
    raise KeyboardInterrupt


def catch() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, _interrupt)


@contextmanager
def deadline_postponed() -> Iterator[None]:
    """While what had finished is saved. A second Ctrl-C sets a new one."""
    postponed = bool(_deadlines)
    while _deadlines:
        _deadlines.pop().cancel()
    try:
        yield
    finally:
        if postponed:
            _leave_soon()
