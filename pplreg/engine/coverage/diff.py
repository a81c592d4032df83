"""The files and lines in which two trees of llama.cpp differ."""

import copy
import filecmp
import re
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cached_property
from pathlib import Path

from pplreg.engine.build.trees import BUILD_SCRIPT, ENGINE_FOLDERS
from pplreg.engine.coverage.source import Source

_CODE = re.compile(r"\.(c|cc|cpp|cu|cuh|h|hpp|inc|m|mm|metal|comp|glsl|cl|wgsl|tmpl|S)$")
# A comment, a bracketed or quoted argument, or a word.
_CMAKE_TOKEN = re.compile(
    r'(?s)#\[(=*)\[.*?\]\1\]|#[^\n]*|\[(=*)\[.*?\]\2\]|"(?:\\.|[^"\\])*"|(?:\\.|[^\s#"])+'
)
# Given the same tokens and weights, none of these can change a logit.
NO_KERNELS = re.compile(
    r"src/(unicode|llama-(chat|grammar|model-saver|quant|sampler|sampling|vocab)\.)|ggml/(examples|tests)/"
)


@dataclass(frozen=True)
class Touch:
    """A line of the new file that was written, or before which lines were deleted."""

    number: int
    indentation: int
    deletion: bool = False


class Edit:
    """One file that differs."""

    def __init__(self, path: str, base: Path, tested: Path) -> None:
        self.path, self.old, self.new = path, Source(base / path), Source(tested / path)

    @property
    def is_build_script(self) -> bool:
        """Not so if only comments and spacing differ. In a template, # starts no comment."""
        if not BUILD_SCRIPT.search(self.path):
            return False
        old, new = (
            [word[0] for word in _CMAKE_TOKEN.finditer("\n".join(side.lines)) if word[0][0] != "#"]
            for side in (self.old, self.new)
        )
        return old != new or self.path.endswith(".in")

    @property
    def is_kernel_code(self) -> bool:
        """Not so if only comments and spacing differ, or if the file is gone."""
        return bool(not NO_KERNELS.match(self.path) and any(self.new.code) and self.touches)

    @property
    def backend(self) -> str | None:
        """As cuda for a file of ggml/src/ggml-cuda."""
        found = re.match(r"ggml/src/ggml-(\w+)/", self.path)
        return found[1] if found else None

    def only(self, touches: list[Touch]) -> "Edit | None":
        part = copy.copy(self)
        part.touches = touches
        return part if touches else None

    @cached_property
    def touches(self) -> list[Touch]:
        if not _CODE.search(self.path):
            return []
        old, new = (
            {number: "".join(line.split()) for number, line in enumerate(side.code, 1) if line.strip()}
            for side in (self.old, self.new)
        )
        old_numbers, numbers = list(old), list(new)
        touches = []
        matcher = SequenceMatcher(None, list(old.values()), list(new.values()))
        for kind, old_start, _, start, stop in matcher.get_opcodes():
            # Where new lines end as the old ones before them do, those old ones are not the new ones.
            while kind == "insert" and stop < len(numbers) and new[numbers[start]] == new[numbers[stop]]:
                start, stop = start + 1, stop + 1
            if kind in ("replace", "insert"):
                touches += [Touch(number, self.new.indentation(number)) for number in numbers[start:stop]]
            elif kind == "delete" and numbers:
                whole = self.old.definition_at(first := old_numbers[old_start])
                # What used a deleted function has changed too, and its neighbour has not.
                if not (whole and whole.is_function and whole.lines.start == first):
                    touches.append(
                        Touch(numbers[min(start, len(numbers) - 1)], self.old.indentation(first), True)
                    )
        return touches


def _files(tree: Path) -> set[str]:
    found = (path for name in ENGINE_FOLDERS for path in (tree / name).rglob("*") if path.is_file())
    names = {path.relative_to(tree).as_posix() for path in found}
    return {name for name in (*names, "CMakeLists.txt") if _CODE.search(name) or BUILD_SCRIPT.search(name)}


def edits(base: Path, tested: Path) -> list[Edit]:
    """Of the files that the engine's libraries can be made from."""
    _, differing, lone = filecmp.cmpfiles(base, tested, _files(base) | _files(tested), shallow=False)
    return [Edit(path, base, tested) for path in sorted((*differing, *lone))]
