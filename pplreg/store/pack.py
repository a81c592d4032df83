"""One file that holds many small baselines: a line of JSON for each, so that a diff shows which changed."""

import json
import re
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from pplreg.store.documents import Corrupt
from pplreg.store.files import read_text, stamp

_MAX_BYTES = 256 << 20
_CASE = re.compile(r'\{\s*"format":\s*\d+,\s*"case":\s*("(?:[^"\\]|\\["\\/]|\\u[\da-f]{4})*")')
_CONFLICT_MARKER = re.compile(r"([<=>|])\1{6}")


class Line(NamedTuple):
    number: int
    text: str


class Pack(NamedTuple):
    """A line that is cut short still begins with its case, so only that case is lost."""

    lines: Mapping[str, list[Line]]  # by case; a merge conflict leaves one twice
    strays: list[Line]  # these name no case, so any that is missing may have been there


def _case_of(text: str) -> str | None:
    try:
        return str(json.loads(found[1]) if (found := _CASE.match(text)) else json.loads(text)["case"])
    except (ValueError, KeyError, TypeError, RecursionError):
        return None


@lru_cache(maxsize=8)
def _parse(path: Path, _stamp: str) -> Pack:
    lines, strays = dict[str, list[Line]](), list[Line]()
    for number, text in enumerate(read_text(path, "the baselines", _MAX_BYTES).split("\n"), 1):
        if (case := _case_of(text)) is not None:
            lines.setdefault(case, []).append(Line(number, text))
        elif text.strip():
            strays.append(Line(number, text))
    if any(len(found) > 1 for found in lines.values()):  # the case that stands twice tells of the conflict
        strays = [each for each in strays if not _CONFLICT_MARKER.match(each.text)]
    return Pack(lines, strays)


def read(path: Path) -> Pack:
    return _parse(path, stamp([path])) if path.exists() else Pack({}, [])


def _stray(path: Path, line: Line) -> Corrupt:
    remedy = "Restore the file from version control, or delete that line."
    return Corrupt(str(path), f"line {line.number} is no baseline", remedy)


def line_of(path: Path, case: str, remedy: str) -> Line | None:
    pack = read(path)
    if pack.strays:
        raise _stray(path, pack.strays[0])
    if not pack.lines and path.exists():
        raise Corrupt(str(path), "line 1 is empty, and there is no other", remedy)
    if len(found := pack.lines.get(case, [])) > 1:
        numbers = " and ".join(str(each.number) for each in found)
        raise Corrupt(str(path), f"lines {numbers} hold {case}, as after a merge conflict", remedy)
    return found[0] if found else None


def updated(path: Path, new: Mapping[str, str]) -> bytes:
    """The file's content with these lines put in. Those of other cases stay, damaged or not."""
    pack = read(path)
    if strays := [each for each in pack.strays if not _CONFLICT_MARKER.match(each.text)]:
        raise _stray(path, strays[0])
    lines = {case: [each.text for each in found] for case, found in pack.lines.items()}
    lines |= {case: [text] for case, text in new.items()}
    return "".join(f"{text}\n" for case in sorted(lines) for text in lines[case]).encode()
