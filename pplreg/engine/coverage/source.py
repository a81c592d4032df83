"""A rough reading of C-like source: its code without comments, its definitions and its #if branches."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

_COMMENT_OR_LITERAL = re.compile(r"""//[^\n]*|/\*[\s\S]*?\*/|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'""")
_LITERAL = re.compile(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])'""")
_SCOPE = re.compile(r'(namespace\b[\w:\s]*|extern\s*"C"\s*)\{')
_DECORATION = re.compile(r"\[\[.*?\]\]|\b(__\w+__|alignas|layout)\s*\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)")


@dataclass(frozen=True)
class Definition:
    """Something at the top level: a function, a type, a macro or a table."""

    name: str
    lines: range  # counted from 1
    text: str
    is_function: bool

    @cached_property
    def head(self) -> str:
        return self.text.partition("{")[0]

    @cached_property
    def words(self) -> frozenset[str]:
        return frozenset(re.findall(r"\w+", self.text))


def without_arguments(text: str) -> str:
    """Without whatever stands in angle brackets."""
    while (shorter := re.sub(r"<[^<>]*>", "", text)) != text:
        text = shorter
    return text


def _definition(lines: range, text: str) -> Definition:
    if macro := re.match(r"\s*#\s*define\s+(\w+)", text):
        return Definition(macro[1], lines, text, False)
    head = without_arguments(_DECORATION.sub(" ", re.sub(r"(?m)^\s*#.*", "", text.partition("{")[0])))
    declared = head.partition("=")[0] if "operator" not in head else head
    if called := re.search(r"([\w:~]+)\s*\(", declared):
        return Definition(called[1], lines, text, "{" in text)
    named = re.search(r"\b(?:struct|class|enum|union)\s+(\w+)\s*(?::|$)", declared)
    named = named or re.search(r"(\w+)[\s;]*(\[[^=]*)?$", declared if "typedef" not in head else text)
    return Definition(named[1] if named else "", lines, text, False)


class Source:
    def __init__(self, path: Path) -> None:
        """A file that does not exist is empty."""
        text = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
        code = _COMMENT_OR_LITERAL.sub(lambda m: m[0] if m[0][0] != "/" else "\n" * m[0].count("\n"), text)
        self.lines, self.code = text.split("\n"), code.split("\n")

    def _spans(self) -> Iterator[range]:
        start, depth, continued = None, 0, False
        for number, line in enumerate(self.code, 1):
            bare = _LITERAL.sub("", line).strip()
            directive, continued = continued or bare.startswith("#"), line.rstrip().endswith("\\")
            if start is None:
                outside = bare.startswith("}") or _SCOPE.fullmatch(line.strip())
                if not bare or outside or (directive and not re.match(r"#\s*define", bare)):
                    continue
                start, is_macro = number, directive
            if not directive:
                # Branches of an #if can leave braces unbalanced, so one in the first column ends it.
                closes = line.startswith("}") and "{" not in bare
                depth = 0 if closes else depth + bare.count("{") - bare.count("}")
            if not continued if is_macro else not directive and depth <= 0 and bare.endswith((";", "}")):
                yield range(start, number + 1)
                start, depth = None, 0

    @cached_property
    def definitions(self) -> list[Definition]:
        return [
            _definition(span, "\n".join(self.code[span.start - 1 : span.stop - 1])) for span in self._spans()
        ]

    def definition_at(self, number: int) -> Definition | None:
        return next((each for each in self.definitions if number in each.lines), None)

    @cached_property
    def _branches(self) -> list[tuple[range, str]]:
        found, opened = [], list[tuple[int, str]]()
        for number, line in enumerate(self.code, 1):
            if not (directive := re.match(r"\s*#\s*(if|el|endif)", line)):
                continue
            condition = " ".join(line.split())
            if directive[1] != "if" and opened:
                start, before = opened.pop()
                found.append((range(start + 1, number), before))
                condition = f"the #else of {before}" if condition.endswith("else") else condition
            if directive[1] != "endif":
                opened.append((number, condition))
        return found

    def branches_at(self, number: int) -> list[tuple[range, str]]:
        """The lines and the condition of each branch that holds this line, the innermost first."""
        return [branch for branch in self._branches if number in branch[0]]

    def indentation(self, number: int) -> int:
        return len(line := self.code[number - 1]) - len(line.lstrip())
