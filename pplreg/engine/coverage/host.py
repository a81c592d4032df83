"""Changed C and C++. Only the files that hold a change are compiled again, with the compiler's coverage."""

import gzip
import json
import re
import shutil
import sys
import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from pplreg.core.errors import PplregError
from pplreg.engine import native
from pplreg.engine.build.discovery import Build, CMakeBuild, cmake_cache, library_name
from pplreg.engine.coverage import units
from pplreg.engine.coverage.assembly import Assembly, Function
from pplreg.engine.coverage.diff import Edit, Touch
from pplreg.engine.coverage.sought import Place, Sought, demangled, kernel_name, obstructed
from pplreg.engine.coverage.source import Definition
from pplreg.engine.coverage.units import Unit
from pplreg.engine.machine import usable_cpus
from pplreg.store.files import cache_dir, key_of, made_once

MOST_UNITS = 48  # each takes seconds, for both trees
# So that a line's code stays in its own block and function, and does not follow the line's number.
_PLAIN = ["-w", "-Og", "-g1", "-fno-inline-functions", "-fno-optimize-sibling-calls", "-D__LINE__=0"]
_HEADER = re.compile(r"\.(h|hpp|inc)$")
_NO_ASSEMBLY = (".cu", ".S", ".s")


def _coverage_flags(compiler: str, folder: Path) -> list[str]:
    is_clang = "clang" in units.run([compiler, "--version"], folder)  # which drops blocks that others imply
    return [*_PLAIN, "-fsanitize-coverage=trace-pc" + ",bb,no-prune" * is_clang]


def _host_command(unit: Unit, tree: Path, scratch: Path) -> list[str]:
    command = unit.command(tree, scratch)
    if unit.file.suffix != ".cu":
        return command
    units.run([*command, "--cuda", "-o", host := scratch / "host.ii"], unit.folder)
    compiler = cmake_cache(unit.build.folder)["CMAKE_CXX_COMPILER"][1]
    return [compiler, "-fPIC", *(flag for flag in command if flag.startswith("-std=")), str(host)]


class _Compiled:
    """One unit of one tree."""

    def __init__(self, unit: Unit, tree: Path, scratch: Path) -> None:
        self.unit, self._tree, self._scratch = unit, tree, Path(tempfile.mkdtemp(dir=scratch))
        self.command = _host_command(unit, tree, self._scratch)
        is_plain = self.command[-1].endswith(".ii")
        flags = ["-E", "-dD", *_PLAIN]
        text = (
            Path(self.command[-1]).read_text()
            if is_plain
            else units.run([*self.command, *flags], unit.folder)
        )
        self.active = units.active_lines(text, tree)
        self._key = key_of(unit.flags, _PLAIN, text.replace(str(self._scratch), ""))

    def assembly(self) -> Assembly:
        def compile_it(target: Path) -> None:
            flags = [*_coverage_flags(self.command[0], self.unit.folder), f"-fmacro-prefix-map={self._tree}="]
            text = units.run([*self.command, *flags, "-S", "-o", "-"], self.unit.folder)
            target.write_bytes(gzip.compress(text.encode(), 1))

        path = made_once(cache_dir("coverage") / f"{self._key}.s.gz", compile_it)
        return Assembly(gzip.decompress(path.read_bytes()).decode(), self._tree)

    def digests(self) -> dict[str, str]:
        def write(target: Path) -> None:
            assembly = self.assembly()
            target.write_text(json.dumps({each.symbol: assembly.digest(each) for each in assembly.functions}))

        return dict(json.loads(made_once(cache_dir("coverage") / f"{self._key}.json", write).read_text()))

    def assemble(self, text: str) -> Path:
        (source := self._scratch / "traced.s").write_text(text)
        target = [flag for flag in self.command if flag.startswith(("-march=", "-mcpu=", "--target="))]
        units.run([self.command[0], *target, "-c", source, "-o", source.with_suffix(".o")], self.unit.folder)
        return source.with_suffix(".o")


@dataclass
class _Changed:
    compiled: _Compiled
    assembly: Assembly
    other_code: set[str]  # the symbols whose code is not the base's


def _anchor(edit: Edit, touch: Touch, with_code: Collection[int]) -> int | None:
    """The line whose running stands for this one's: itself, or its neighbour in the same block."""
    if touch.number in with_code and not touch.deletion:
        return touch.number
    holder = edit.new.definition_at(touch.number)
    if not holder or (touch.deletion and not touch.indentation):
        return None
    before = [number for number in range(holder.lines.start, touch.number) if number in with_code]
    after = [number for number in range(touch.number, holder.lines.stop) if number in with_code]
    is_within = before and edit.new.indentation(before[-1]) >= touch.indentation
    return before[-1] if is_within or (before and not after) else next(iter(after), None)


def _runs_at_run_time(holder: Definition | None) -> bool:
    return bool(holder and holder.is_function and not re.search(r"\bconst(expr|eval)\b", holder.head))


class HostCode:
    def __init__(self, build: Build, loaded: Collection[str], base: Path, scratch: Path) -> None:
        """`loaded` names the libraries in use, since a build may hold a CPU backend for each kind of CPU."""
        assert build.source is not None
        self._build, self._base, self._tree, self._scratch = build, base, build.source, scratch
        self._loaded = loaded
        self._changed: list[_Changed] = []
        self._hooks: dict[tuple[int, int], int] = {}  # by unit and block

    def _cmake(self) -> CMakeBuild:
        if not self._build.cmake:
            raise PplregError("the engine is no CMake build folder; pass --build")
        return self._build.cmake

    def _candidates(self, edit: Edit, everything: Sequence[Unit]) -> list[Unit]:
        """Nearly all of libllama includes its headers, so one is looked at through the file of its name."""
        if not _HEADER.search(edit.path):
            return [unit for unit in everything if unit.holds(edit.path)]
        usable = [unit for unit in everything if unit.file.suffix not in _NO_ASSEMBLY]
        if not edit.path.startswith("ggml/"):
            return [unit for unit in usable if unit.holds(f"src/{Path(edit.path).stem}.cpp")]
        own = f"ggml-{edit.backend or ''}".rstrip("-")
        return [unit for unit in usable if unit.target.startswith(own) and not unit.is_generated]

    def _compare(self, unit: Unit, paths: Collection[str]) -> _Changed | None:
        new = _Compiled(unit, self._tree, self._scratch)
        if not any(path in new.active for path in paths):
            return None
        assembly, before = new.assembly(), None
        if unit.file.suffix != ".cu":  # whose device code would be compiled once more
            try:
                before = _Compiled(unit, self._base, self._scratch).digests()
            except PplregError:  # it is new, or needs other flags, so its changed lines must do
                before = None
        differing = (
            f.symbol for f in assembly.functions if before and before.get(f.symbol) != assembly.digest(f)
        )
        return _Changed(new, assembly, set(differing))

    def _lines(self, edit: Edit, has_candidates: bool) -> tuple[set[Place], list[Sought]]:
        """The lines to watch, and what has no code in this build."""
        active = set().union(*(each.compiled.active.get(edit.path, ()) for each in self._changed))
        if not any(edit.path in each.compiled.active for each in self._changed):
            if _HEADER.search(edit.path) and not edit.path.startswith("ggml/") and not has_candidates:
                return set(), obstructed(
                    edit, "unseen", "too much of libllama includes this header to trace it"
                )
            found = re.search(r"/arch/(\w+)/", edit.path)
            lacks = f"is not for the {found[1]} architecture" if found else "does not compile that file"
            return set(), obstructed(edit, "not-built", f"this build {lacks}")
        functions = (function for each in self._changed for function in each.assembly.functions)
        with_code = {line for function in functions for path, line in function.blocks if path == edit.path}
        watched, absent = set(), defaultdict(list)
        for touch in edit.touches:
            branches, holder = edit.new.branches_at(touch.number), edit.new.definition_at(touch.number)
            if off := [name for lines, name in branches if lines and not active.intersection(lines)]:
                absent[f"this build does not take {off[-1]}"].append(touch.number)
            elif anchor := _anchor(edit, touch, with_code):
                watched.add((edit.path, anchor))
            elif not touch.deletion and edit.path.startswith("ggml/") and _runs_at_run_time(holder):
                absent["nothing in this build calls it"].append(touch.number)
        return watched, [
            s for why, lines in absent.items() for s in obstructed(edit, "not-built", why, lines)
        ]

    def _signs(self, unit: int, blocks: Collection[int]) -> set[str]:
        return {f"#{self._hooks.setdefault((unit, block), len(self._hooks))}" for block in blocks}

    def _touched(self, watched: set[Place]) -> Iterator[tuple[int, Function, dict[Place, set[int]]]]:
        for number, each in enumerate(self._changed):
            for function in each.assembly.functions:
                places = watched.intersection(function.blocks)
                ours = function.start and not function.start[0].startswith("/")
                if function.entry is not None and ours and (places or function.symbol in each.other_code):
                    lines = {place: function.blocks[place] - each.assembly.aborting for place in places}
                    yield number, function, {place: blocks for place, blocks in lines.items() if blocks}

    def _functions(self, watched: set[Place]) -> list[Sought]:
        touched, kernels = list(self._touched(watched)), dict[str, Sought]()
        symbols = {f.symbol: f.symbol.removeprefix("_" * (sys.platform == "darwin")) for _, f, _ in touched}
        signatures = demangled(set(symbols.values()))
        for unit, function, lines in touched:
            assert function.start is not None and function.entry is not None
            name = kernel_name(signatures[symbols[function.symbol]], self._tree)
            if "__device_stub_" in name:
                continue
            sought = kernels.setdefault(name, Sought(name, function.start[0]))
            sought.instances.append(self._signs(unit, set().union(*lines.values()) or {function.entry}))
            for place, blocks in lines.items():
                sought.lines.setdefault(place, set()).update(self._signs(unit, blocks))
        return list(kernels.values())

    def find(self, edits: Sequence[Edit]) -> list[Sought]:
        everything = [unit for unit in units.units(self._cmake()) if unit.target in self._loaded]
        candidates = {edit.path: self._candidates(edit, everything) for edit in edits}
        chosen = list(dict.fromkeys(unit for some in candidates.values() for unit in some))
        if len(chosen) > MOST_UNITS:
            raise PplregError(f"it takes {len(chosen)} files, which is too many to trace; use a nearer base")
        with ThreadPoolExecutor(usable_cpus()) as threads:
            self._changed = list(
                filter(None, threads.map(lambda unit: self._compare(unit, candidates), chosen))
            )
        found = [self._lines(edit, bool(candidates[edit.path])) for edit in edits]
        watched = set().union(*(lines for lines, _ in found))
        return [*self._functions(watched), *(sought for _, absent in found for sought in absent)]

    def traced(self) -> tuple[Build, list[Path]]:
        """A copy of the build whose changed blocks tell when they run, and the library that they tell."""
        build, folder = self._build, self._scratch / "lib"
        if not self._hooks:
            return build, []
        folder.mkdir()
        for path in {*build.libraries, *build.backend_folder.glob("lib[gl]*"), *build.shaders()}:
            is_alias = path.is_symlink() and path.readlink().name == str(path.readlink())
            shutil.copy(path, folder, follow_symlinks=not is_alias)
        tracer = native.compile_marks(len(self._hooks), self._scratch)
        objects: Mapping[str, dict[Unit, Path]] = defaultdict(dict)
        for number, each in enumerate(self._changed):
            if hooks := {
                block: f"pr_mark_{at}" for (unit, block), at in self._hooks.items() if unit == number
            }:
                unit = each.compiled.unit
                objects[unit.target][unit] = each.compiled.assemble(each.assembly.calling(hooks))
        for library in build.all_libraries():
            if own := objects.get(library_name(library)):
                units.link(own, tracer, (folder / library.name).resolve())
        libraries = tuple(folder / path.name for path in build.libraries)
        return replace(build, libraries=libraries, backend_folder=folder), [tracer]
