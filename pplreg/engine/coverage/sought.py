"""A changed kernel, and the signs by which a traced engine tells that it ran."""

import re
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Literal

from pplreg.core.changes import ops_named_by
from pplreg.engine.build.discovery import Build
from pplreg.engine.coverage.diff import Edit
from pplreg.engine.coverage.source import without_arguments

SourceLine = tuple[str, int]  # a file and a number
_NO_OPS = {"NONE", "COUNT", "UNARY", "GLU"}  # test-backend-ops knows the last two by their members


@dataclass
class Sought:
    name: str
    file: str | None = None
    instances: list[set[str]] = field(default_factory=list)  # any of its signs shows that one ran
    lines: dict[SourceLine, set[str]] = field(default_factory=dict)
    obstacle: Literal["not-built", "unseen"] | None = None
    remark: str | None = None
    symbols: set[str] = field(default_factory=set)  # what the base calls its instances

    @property
    def signs(self) -> set[str]:
        return set().union(*self.instances)


@dataclass(frozen=True)
class Traced:
    """A build which, loaded with the tracers, reports signs as its code runs."""

    build: Build
    tracers: Sequence[Path] = ()
    symbols: Mapping[str, str] = field(default_factory=dict)  # of the signs that are not symbols themselves


def obstructed(
    edit: Edit, obstacle: Literal["not-built", "unseen"], remark: str, lines: Iterable[int] | None = None
) -> list[Sought]:
    """Named from the source alone: the functions that hold the lines, or else the file."""
    numbers = [touch.number for touch in edit.touches] if lines is None else lines
    holders = (edit.new.definition_at(number) for number in numbers)
    names = dict.fromkeys(each.name for each in holders if each and each.is_function)
    return [Sought(name, edit.path, obstacle=obstacle, remark=remark) for name in names or [edit.path]]


@cache
def ggml_header(tree: Path) -> str:
    path = next(path for path in (tree / "ggml/include/ggml.h", tree / "include/ggml.h") if path.is_file())
    return path.read_text(encoding="utf-8", errors="replace")


@cache
def _ops(tree: Path) -> list[str]:
    """The longest first."""
    names = set(re.findall(r"GGML_(?:UNARY_|GLU_)?OP_(\w+),", ggml_header(tree))) - _NO_OPS
    return sorted(names, key=lambda op: (-len(op), op))


def op_named_in(kernel: str, tree: Path) -> str | None:
    named = ops_named_by([kernel], _ops(tree))
    return next((op for op in _ops(tree) if op in named), None)


def demangled(symbols: Iterable[str]) -> dict[str, str]:
    """Without -n, Apple's older c++filt would take an underscore off each."""
    names = list(symbols)
    plain = subprocess.run(
        ["c++filt", "-n"], input="\n".join(names), capture_output=True, text=True, check=True
    )
    return dict(zip(names, plain.stdout.replace("(anonymous namespace)::", "").splitlines(), strict=True))


def family(signature: str) -> str:
    """A function's name alone, without the suffix that a compiler gives to its copies."""
    return without_arguments(signature).partition("(")[0].split()[-1].partition(".")[0]


def kernel_name(signature: str, tree: Path) -> str:
    """Its family, with the weight types among its template arguments."""
    numbers = re.findall(r"\(ggml_type\)(\d+)", signature)
    types: Mapping[str, str] = _type_names(tree) if numbers else {}
    names = ", ".join(dict.fromkeys(types.get(number, number) for number in numbers))
    return family(signature) + (f"<{names}>" if names else "")


@cache
def _type_names(tree: Path) -> dict[str, str]:
    return {number: name for name, number in re.findall(r"GGML_TYPE_(\w+) *= *(\d+)", ggml_header(tree))}
