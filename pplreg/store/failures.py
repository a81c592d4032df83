"""The cases that last failed. It is only a hint of which to try first, so losing it is harmless."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pplreg.core.errors import PplregError
from pplreg.store.files import cache_root, key_of, write_together


def _path(suite: str, engine: str) -> Path:
    return cache_root() / "failures" / f"{key_of(Path.cwd(), suite, engine)}.txt"


def recall(suite: str, engine: str) -> list[str]:
    try:
        return _path(suite, engine).read_text(encoding="utf-8", errors="replace").splitlines()
    except OSError:
        return []


def remember(suite: str, engine: str, ids: Sequence[str]) -> None:
    with suppress(PplregError):
        write_together({_path(suite, engine): "\n".join(ids).encode()})
