"""One file that holds many small baselines: a line of JSON for each, so that a diff shows which changed."""

import json
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from pplreg.store.files import read_text, stamp

_MAX_BYTES = 256 << 20


class Pack(NamedTuple):
    lines: Mapping[str, str]  # by case
    damaged: bool  # some line names no case, so one that is missing may have been there


@lru_cache(maxsize=8)
def _parse(path: Path, _stamp: str) -> Pack:
    lines, damaged = {}, False
    for line in filter(None, read_text(path, "the baselines", _MAX_BYTES).split("\n")):
        try:
            case = str(json.loads(line)["case"])
        except (ValueError, KeyError, TypeError, RecursionError):
            damaged = True
        else:  # a merge conflict leaves a case twice, and neither line can be trusted
            lines[case] = line if case not in lines else f"<<<<<<< {line}"
    return Pack(lines, damaged)


def read(path: Path) -> Pack:
    return _parse(path, stamp([path])) if path.exists() else Pack({}, damaged=False)


def updated(path: Path, new: Mapping[str, str]) -> bytes:
    """The file's content with these lines put in."""
    lines = {**read(path).lines, **new}
    return "".join(f"{lines[case]}\n" for case in sorted(lines)).encode()
