"""Reads the versioned JSON files: baselines and results."""

import json
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from pplreg.core.errors import PplregError
from pplreg.core.records import Record, first_problem
from pplreg.store.files import read_text


class FormatTooNew(PplregError):
    """Unlike a corrupt file, this one must not be overwritten."""


R = TypeVar("R", bound=Record)


def read_record(kind: type[R], path: Path, what: str, version: int, limit: int, remedy: str) -> R:
    return parse_record(kind, read_text(path, what, limit), path, what, version, remedy)


def parse_record(kind: type[R], text: str, path: Path, what: str, version: int, remedy: str) -> R:
    """Parse versioned JSON. A later format gets its migration here."""
    try:
        document = json.loads(text)
        found = document.get("format") if isinstance(document, dict) else None
        if isinstance(found, int) and found > version:
            raise FormatTooNew(
                f"{what} {path} has format {found}, but this pplreg reads {version}. Upgrade pplreg."
            )
        if found != version:
            raise ValueError("it names no format version")
        return kind.model_validate(document, extra="ignore")  # a later release may add fields
    except (ValueError, RecursionError) as error:
        cause = first_problem(error) if isinstance(error, ValidationError) else str(error)
        if "\n<<<<<<< " in f"\n{text}":
            cause = "it holds merge conflict markers"
        raise PplregError(f"{what} {path} is corrupt: {cause}. {remedy}") from error
