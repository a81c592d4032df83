"""Reads assembly that calls the coverage hook in each basic block, and keeps only the calls that matter."""

import re
import sys
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from posixpath import join, normpath

import xxhash

from pplreg.engine.coverage.sought import SourceLine

_HOOK = "__sanitizer_cov_trace_pc"
_LOCAL = ("L", "l") if sys.platform == "darwin" else (".L",)
_DATA = re.compile(r"\.(long|quad|byte|value|short|[hx]?word|string|asci[iz]|zero|space|octa)\b")
_NAME = re.compile(r"[A-Za-z_.][\w.]*")
_DEEPEST_DATA = 3  # a table of strings, say; tables may point to each other


@dataclass
class Function:
    symbol: str
    start: SourceLine | None = None
    entry: int | None = None  # a block is known by the line of the assembly that calls the hook
    blocks: dict[SourceLine, set[int]] = field(default_factory=lambda: defaultdict(set))
    instructions: list[str] = field(default_factory=list)


class Assembly:
    def __init__(self, text: str, tree: Path) -> None:
        self._lines, self._home = text.split("\n"), f"{tree}/"
        self.functions: list[Function] = []
        self.aborting: set[int] = set()  # blocks that no sound run enters
        self._data: dict[str, list[str]] = defaultdict(list)
        self._read()

    def _read(self) -> None:
        files: dict[str, str] = {}
        function, symbol, label = None, "", ""
        # The hook's call comes after the position of its block's first statement, so a position waits.
        waiting: list[SourceLine] = []
        block: int | None = None
        for at, raw in enumerate(self._lines):
            line = raw.strip()
            if found := re.match(r"([\w.$]+):", raw):
                label = found[1]
                symbol = symbol if label.startswith(_LOCAL) else label
            elif line.startswith((".loc\t", ".loc ", ".cfi_endproc")):
                if function and block is not None:
                    for place in waiting:
                        function.blocks[place].add(block)
                    waiting = []
                if line.startswith(".cfi_endproc"):
                    function, waiting = None, []
                else:
                    number, row = line.split()[1:3]
                    waiting.append((files.get(number, ""), int(row)))
            elif line.startswith(".file") and (
                found := re.match(r'\.file\s+(\d+)\s+(?:"([^"]*)"\s+)?"([^"]*)"', line)
            ):
                files[found[1]] = normpath(join(found[2] or "/", found[3])).removeprefix(self._home)
            elif line.startswith(".cfi_startproc"):
                self.functions.append(function := Function(symbol))
                block = None
            elif function and _HOOK in line:
                if block is None:
                    function.entry, function.start = at, next(iter(waiting), None)
                block = at
            elif _DATA.match(line):
                self._data[label].append(line)
            elif found := re.match(r"\.set\s+([\w.]+),(.*)", line):
                self._data[found[1]].append(found[2])
            elif function and line and line[0] not in ".#;":
                function.instructions.append(line)
                if block is not None and "ggml_abort" in line:
                    self.aborting.add(block)

    def digest(self, function: Function) -> str:
        """Of its code and the constants that it reads, whatever their labels are numbered."""
        labels: dict[str, int] = {}

        def steady(text: str, depth: int) -> str:
            def replace(found: re.Match[str]) -> str:
                if (name := found[0]) in self._data and depth < _DEEPEST_DATA:
                    return steady(" ".join(self._data[name]), depth + 1)
                if name.startswith(_LOCAL) and name[-1].isdigit():
                    return str(labels.setdefault(name, len(labels)))
                return re.sub(r"\.\d+$", "", name)

            return xxhash.xxh3_64_hexdigest(_NAME.sub(replace, text).encode())

        return steady("\n".join(function.instructions), 0)

    def calling(self, hooks: Mapping[int, str]) -> str:
        """Each of these blocks calls its own hook, and the others none, so the rest is hardly slowed."""
        return "\n".join(
            line.replace(_HOOK, hooks[at]) if at in hooks else line
            for at, line in enumerate(self._lines)
            if at in hooks or _HOOK not in line
        )
