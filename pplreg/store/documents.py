"""Reads the versioned JSON files: baselines and results."""

import json
from collections.abc import Callable
from typing import TypeVar

from pydantic import ValidationError

from pplreg.core.errors import PplregError
from pplreg.core.records import Record, first_problem
from pplreg.core.result import FORMAT
from pplreg.store.migration import Document


class FormatTooNew(PplregError):
    """Unlike a corrupt file, this one must not be overwritten."""


class Corrupt(PplregError):
    def __init__(self, what: str, cause: object, remedy: str) -> None:
        self.damage = f"{what} is corrupt: {cause}"
        super().__init__(f"{self.damage}. {remedy}")


R = TypeVar("R", bound=Record)


def parse(
    text: str,
    what: str,
    remedy: str,
    migrate: Callable[[Document], None],
    kind: Callable[[Document], type[R]],
) -> R:
    try:
        document = json.loads(text)
        found = document.get("format") if isinstance(document, dict) else None
        if isinstance(found, int) and found > FORMAT:
            raise FormatTooNew(f"{what} has format {found}, but this pplreg reads {FORMAT}. Upgrade pplreg.")
        if found == 1:
            migrate(document)
        elif found != FORMAT:
            raise ValueError("it names no format version")
        # A later release may add fields.
        return kind(document).model_validate(document | {"format": FORMAT}, extra="ignore")
    except (KeyError, TypeError, AttributeError) as error:
        raise Corrupt(what, f"a field is missing or of another type ({error})", remedy) from error
    except (ValueError, RecursionError) as error:
        cause = first_problem(error) if isinstance(error, ValidationError) else str(error)
        if "\n<<<<<<< " in f"\n{text}":
            cause = "it holds merge conflict markers"
        raise Corrupt(what, cause, remedy) from error
