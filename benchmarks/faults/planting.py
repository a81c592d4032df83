"""Plant changes in a copy of llama.cpp.

One build holds every change. Planted code asks `PLANTED("name")`, which is true when the name is in the
comma-separated environment variable PLANTED, so one compilation serves the whole benchmark.
"""

import os
import re
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

CPU = "ggml/src/ggml-cpu"
CUDA = "ggml/src/ggml-cuda"
GRAPH = f"{CPU}/ggml-cpu.c"
OPS = f"{CPU}/ops.cpp"

_HEADER = Path(CPU, "planted.h")
_HEADER_TEXT = """\
#pragma once

#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

__attribute__((cold, noinline, unused)) static int planted_listed(const char * name) {
    const size_t length = strlen(name);
    for (const char * item = getenv("PLANTED"); item && *item; item += strspn(item, ", ")) {
        const size_t item_length = strcspn(item, ", ");
        if (item_length == length && memcmp(item, name, length) == 0) {
            return 1;
        }
        item += item_length;
    }
    return 0;
}

// Each use caches its answer. Threads that race to fill the cache store the same value.
#define PLANTED(name) __extension__({                                      \\
    static int planted_cache = -1;                                         \\
    int planted_on = __atomic_load_n(&planted_cache, __ATOMIC_RELAXED);    \\
    if (__builtin_expect(planted_on < 0, 0)) {                             \\
        planted_on = planted_listed(name);                                 \\
        __atomic_store_n(&planted_cache, planted_on, __ATOMIC_RELAXED);    \\
    }                                                                      \\
    __builtin_expect(planted_on, 0) != 0;                                  \\
})

// A number in [0, bound), from SplitMix64. Not rand(): the host program may seed that.
__attribute__((unused)) static int64_t planted_random(int64_t bound) {
    static __thread uint64_t state;
    if (state == 0) {
        struct timespec now;
        clock_gettime(CLOCK_REALTIME, &now);
        state = ((uint64_t) now.tv_sec * 1000000000 + now.tv_nsec) ^ ((uint64_t) getpid() << 40);
    }
    uint64_t z = state += 0x9e3779b97f4a7c15;
    z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9;
    z = (z ^ (z >> 27)) * 0x94d049bb133111eb;
    return (z ^ (z >> 31)) % bound;
}
"""


class PlantingError(Exception):
    """The changes do not fit the source, or the target is not safe to overwrite."""


@dataclass(frozen=True)
class Edit:
    """Put `text` before, behind or in place of `anchor` in `file`, a path from the llama.cpp root.

    The anchor must occur once in the file or, given `after`, once between that marker and the next closing
    brace in the first column (the end of the marked function or class).
    """

    file: str
    anchor: str
    text: str
    place: Literal["before", "behind", "replace"] = "before"
    after: str = ""


@dataclass(frozen=True)
class Change:
    """One entry of the catalogue."""

    name: str
    kind: Literal["fault", "harmless", "erratic"]
    area: str
    description: str
    edits: tuple[Edit, ...]
    ops: tuple[str, ...] = ()
    """Acceptable names of the guilty op, as ggml_op_desc() prints them."""
    cmake: tuple[str, ...] = ()
    """Options for a change that is a separate build instead of a switch."""


@dataclass(frozen=True)
class Bug:
    """A fault that llama.cpp once had."""

    name: str
    pull_request: int | None
    """The fix, in ggml-org/llama.cpp. One that llama.cpp never had has none."""
    description: str
    edits: tuple[Edit, ...]
    ops: tuple[str, ...]
    """What to give `test-backend-ops -o`."""
    witness: Mapping[str, Any] = field(default_factory=dict, compare=False)
    """Arguments of `pplreg.score` under which it changes bits, where no case of the suite shows that."""
    needs_gpu: bool = False
    """It lies in the host's code, but shows only beside a GPU."""

    @property
    def backend(self) -> str:
        return "cuda" if self.needs_gpu or any(edit.file.startswith(CUDA) for edit in self.edits) else "cpu"


@contextmanager
def switched_on(*names: str) -> Iterator[None]:
    os.environ["PLANTED"] = ",".join(names)
    try:
        yield
    finally:
        del os.environ["PLANTED"]


def after_node(name: str, condition: str, body: str) -> Edit:
    """Run `body` on one thread once an unfused `node` that meets `condition` is complete.

    This reaches an op whichever kernel computed it, and however an evaluation callback splits the graph.
    `out` is the node's data as floats. Every thread must agree on `condition`, as a barrier follows it.
    """
    text = f"""
        if (PLANTED("{name}") && !ggml_is_empty(node) && ({condition})) {{
            ggml_barrier(params.threadpool);
            if (params.ith == 0) {{
                float * out = (float *) node->data;
                GGML_UNUSED(out);
                {body}
            }}
        }}"""
    return Edit(GRAPH, "ggml_compute_forward(&params, node);", text, "behind")


def plant(pristine: Path, target: Path, changes: Iterable[Change | Bug]) -> None:
    """Make `target` a copy of `pristine` with `changes` applied, rewriting only the files that differ."""
    pristine, target = pristine.resolve(), target.resolve()
    if pristine.is_relative_to(target) or target.is_relative_to(pristine):
        raise PlantingError(f"{target} overlaps the pristine source {pristine}")
    # Stray files are deleted below, so a mistyped target must not get that far.
    if target.exists() and any(target.iterdir()) and not (target / _HEADER).is_file():
        raise PlantingError(f"{target} is neither empty nor a planted tree")

    planted = {_HEADER: _HEADER_TEXT}
    for file, edits in _edits_by_file(changes).items():
        if not (pristine / file).is_file():
            raise PlantingError(f"{edits[0][0]}: {pristine / file} does not exist")
        header = os.path.relpath(_HEADER, Path(file).parent)
        planted[Path(file)] = f'#include "{header}"\n{_apply(pristine / file, edits)}'

    for path, text in planted.items():
        _write(target / path, text.encode())
    originals = _files(pristine)
    for path in originals - planted.keys():
        if _write(target / path, (pristine / path).read_bytes()):
            shutil.copymode(pristine / path, target / path)
    for path in _files(target) - originals - planted.keys():
        (target / path).unlink()


def as_an_edit(pristine: Path, bug: Bug) -> dict[str, str]:
    """The text of each file as a branch with this bug would have it: with no switch."""
    return {
        file: _apply(pristine / file, edits).replace(f'PLANTED("{bug.name}")', "1")
        for file, edits in _edits_by_file([bug]).items()
    }


def _edits_by_file(changes: Iterable[Change | Bug]) -> dict[str, list[tuple[str, Edit]]]:
    by_file: dict[str, list[tuple[str, Edit]]] = defaultdict(list)
    names: set[str] = set()
    for change in changes:
        if change.name in names:
            raise PlantingError(f"{change.name}: two changes have this name")
        names.add(change.name)
        # A misspelt switch would never turn on, and pass for a fault that the gate missed.
        switches = {name for edit in change.edits for name in re.findall(r'PLANTED\("(.*?)"\)', edit.text)}
        if change.edits and switches != {change.name}:
            raise PlantingError(f"{change.name}: its edits test {sorted(switches)}, not just its own name")
        for edit in change.edits:
            if Path(edit.file).is_absolute() or ".." in Path(edit.file).parts:
                raise PlantingError(f"{change.name}: {edit.file} is outside the source")
            by_file[edit.file].append((change.name, edit))
    return by_file


def _apply(file: Path, edits: list[tuple[str, Edit]]) -> str:
    source = file.read_text(encoding="utf-8")
    # Anchors are looked up in the pristine text, so that no edit can match another's planted code.
    located = sorted(((_span(source, name, edit), name, edit) for name, edit in edits), key=lambda e: e[0])
    pieces, done, previous = list[str](), 0, ""
    for (start, end), name, edit in located:
        if start < done:
            raise PlantingError(f"{name}: {edit.anchor!r} in {edit.file} is also replaced by {previous}")
        pieces += [source[done:start], edit.text]
        done, previous = end, name
    return "".join([*pieces, source[done:]])


def _span(source: str, name: str, edit: Edit) -> tuple[int, int]:
    """The part of `source` that the edit's text takes the place of: empty for an insertion."""

    def find_once(needle: str, low: int, high: int, where: str) -> int:
        count = source.count(needle, low, high)
        if count != 1:
            problem = f"is ambiguous ({count} matches)" if count else "is missing"
            raise PlantingError(f"{name}: {needle!r} {problem} in {where}")
        return source.index(needle, low, high)

    low, high, where = 0, len(source), edit.file
    if edit.after:
        low = find_once(edit.after, low, high, where)
        closing = source.find("\n}", low)
        high = closing + 2 if closing >= 0 else high
        where = f"{edit.file} after {edit.after!r}"
    start = find_once(edit.anchor, low, high, where)
    end = start + len(edit.anchor)
    return {"before": (start, start), "behind": (end, end), "replace": (start, end)}[edit.place]


def _files(root: Path) -> set[Path]:
    found = (path.relative_to(root) for path in root.rglob("*") if path.is_file())
    return {path for path in found if ".git" not in path.parts}


def _write(path: Path, content: bytes) -> bool:
    if path.is_file() and path.read_bytes() == content:
        return False
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return True
