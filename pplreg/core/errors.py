"""Errors meant for users. Each message names the cause and the way out."""

import difflib
from collections.abc import Iterable
from typing import Literal


class PplregError(Exception):
    """Something could not be measured."""


class UsageError(PplregError):
    """The command line or the suite file is wrong."""


class OutOfMemory(PplregError):
    """It may work once nothing else is loaded."""


# What an engine lacks. An "op" is one that the device says it lacks. With "model" the engine only refuses
# the file, as it also would a broken one.
Lack = Literal["architecture", "type", "setting", "op", "model"]


class Unsupported(PplregError):
    """The engine itself says that it cannot run this."""

    def __init__(self, lack: Lack, reason: str, advice: str) -> None:
        super().__init__(lack, reason, advice)
        self.lack, self.reason, self.advice = lack, reason, advice

    def __str__(self) -> str:
        return f"{self.reason}. {self.advice}"


class CheckFailed(AssertionError):
    """A result did not pass. The message is its report."""

    def __init__(self, report: str, exit_code: int = 1) -> None:
        super().__init__(report)
        self.exit_code = exit_code


def suggest(word: str, known: Iterable[str], listed_by: str | None = None) -> str:
    """The likeliest intended spelling, or else all the choices, or the command that lists many."""
    choices = sorted(known)
    close = difflib.get_close_matches(word, choices, n=1)
    if not close and listed_by and len(choices) > 20:
        return f"`{listed_by}` shows them"
    return f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(choices)}"
