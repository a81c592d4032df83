"""Errors meant for users. Each message names the cause and the way out."""

import difflib
from collections.abc import Iterable


class PplregError(Exception):
    """Something could not be measured."""

    exit_code = 125


class UsageError(PplregError):
    """The command line or the suite file is wrong."""

    exit_code = 2


class Unsupported(PplregError):
    """The model or the engine does not have the path that a setting asks for."""


class CheckFailed(AssertionError):
    """A result did not pass. The message is its report."""

    def __init__(self, report: str, exit_code: int = 1) -> None:
        super().__init__(report)
        self.exit_code = exit_code


def suggest(word: str, known: Iterable[str]) -> str:
    """The likeliest intended spelling, or else all the choices."""
    choices = sorted(known)
    close = difflib.get_close_matches(word, choices, n=1)
    return f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(choices)}"
