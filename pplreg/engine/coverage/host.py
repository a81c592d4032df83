"""Changed C and C++. Only the files that hold a change are compiled again, with the compiler's coverage."""

import gzip
import json
import os
import re
import shutil
import sys
import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import chain, takewhile
from pathlib import Path

from pplreg.core.errors import PplregError
from pplreg.engine import native
from pplreg.engine.build.discovery import Build, CMakeBuild, cmake_cache, library_name
from pplreg.engine.coverage import diff, units
from pplreg.engine.coverage.assembly import Assembly, Function
from pplreg.engine.coverage.diff import NO_KERNELS, Edit, Touch
from pplreg.engine.coverage.scripts import Recompiled
from pplreg.engine.coverage.sought import Sought, SourceLine, Traced, demangled, kernel_name, obstructed
from pplreg.engine.coverage.source import Definition
from pplreg.engine.coverage.units import Unit
from pplreg.engine.machine import usable_cpus
from pplreg.store.files import cache_dir, key_of, made_once

MOST_UNITS = 48  # each takes seconds, for both trees
# So that a line's code stays in its own block and function, and does not follow the line's number.
_PLAIN = ["-w", "-Og", "-g1", "-fno-inline-functions", "-fno-optimize-sibling-calls", "-D__LINE__=0"]
_HEADER = re.compile(r"\.(h|hpp|inc)$")
_BRANCHING = re.compile(r"\s*(\}|(else|case|default)\b)")
NO_ASSEMBLY = (".cu", ".S", ".s")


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


@contextmanager
def compiled_meanwhile(build: CMakeBuild | None, base: Path, tree: Path) -> Iterator[None]:
    """The build of one edited file leaves cores idle, so its assembly for a later trace is made beside it."""

    def compile_it(unit: Unit) -> None:
        with suppress(PplregError, OSError), tempfile.TemporaryDirectory(dir=cache_dir("scratch")) as scratch:
            _Compiled(unit, tree, Path(scratch)).assembly()

    edited = []
    with suppress(PplregError, OSError):
        paths = [edit.path for edit in diff.edits(base, tree) if edit.is_kernel_code]
        edited = [unit for unit in (units.units(build) if build else ()) if any(map(unit.holds, paths))]
    threads = ThreadPoolExecutor(1)
    compiling = len(edited) < usable_cpus() and not any(unit.file.suffix in NO_ASSEMBLY for unit in edited)
    done = threads.map(compile_it, edited if compiling else ())
    try:
        yield
        list(done)
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


@dataclass
class _Changed:
    compiled: _Compiled
    assembly: Assembly
    other_code: set[str]  # the symbols whose code is not the base's
    is_whole: bool = False  # it is new to the build or has other options, so it counts as one kernel


def _anchor(edit: Edit, touch: Touch, with_code: Collection[int]) -> int | None:
    """The line whose running stands for this one's: itself, or its neighbour in the same block."""
    if touch.number in with_code and not touch.deletion:
        return touch.number
    holder = edit.new.definition_at(touch.number)
    if not holder or (touch.deletion and not touch.indentation):
        return None
    before = [number for number in range(holder.lines.start, touch.number) if number in with_code]
    after = [number for number in range(touch.number, holder.lines.stop) if number in with_code]

    def beside(numbers: Iterable[int]) -> Iterator[int]:
        """The statements of the touch's own block. Those of an inner one may not run when it does."""
        written = (number for number in numbers if edit.new.code[number - 1].strip()[:1] not in ("", "#"))
        for number in takewhile(lambda number: edit.new.indentation(number) >= touch.indentation, written):
            is_level = edit.new.indentation(number) == touch.indentation
            if number in with_code and is_level and not _BRANCHING.match(edit.new.code[number - 1]):
                yield number

    later, earlier = range(touch.number, holder.lines.stop), range(touch.number - 1, holder.lines.start, -1)
    return next(chain(beside(later), beside(earlier), after, reversed(before)), None)


def _is_ours(function: Function) -> bool:
    """It can be traced, and is not from a header outside the tree."""
    return bool(function.entry is not None and function.start and not function.start[0].startswith("/"))


def _runs_at_run_time(holder: Definition | None) -> bool:
    return bool(holder and holder.is_function and not re.search(r"\bconst(expr|eval)\b", holder.head))


class HostCode:
    def __init__(self, build: Build, loaded: Collection[str], base: Path, scratch: Path) -> None:
        """`loaded` names the libraries in use, since a build may hold a CPU backend for each kind of CPU."""
        assert build.sources is not None
        self._build, self._base, self._tree, self._scratch = build, base, build.sources.tree, scratch
        self._loaded = loaded
        self._changed: list[_Changed] = []
        self._hooks: dict[tuple[int, int], int] = {}  # by unit and block

    def cmake(self) -> CMakeBuild:
        if not self._build.cmake:
            raise PplregError("the engine is no CMake build folder; pass --build")
        return self._build.cmake

    def _candidates(self, edit: Edit, everything: Sequence[Unit]) -> list[Unit]:
        """Nearly all of libllama includes its headers, so one is looked at through the file of its name."""
        if not _HEADER.search(edit.path):
            return [unit for unit in everything if unit.holds(edit.path)]
        usable = [unit for unit in everything if unit.file.suffix not in NO_ASSEMBLY]
        if not edit.path.startswith("ggml/"):
            return [unit for unit in usable if unit.holds(f"src/{Path(edit.path).stem}.cpp")]
        own = f"ggml-{edit.backend or ''}".rstrip("-")
        return [unit for unit in usable if unit.target.startswith(own) and not unit.is_generated]

    def _path(self, unit: Unit) -> str:
        return os.path.relpath(unit.file, unit.build.source)

    def _in_base(self, unit: Unit | None) -> dict[str, str] | None:
        """Where there are no digests, the changed lines must do."""
        if not unit or unit.file.suffix == ".cu":  # whose device code would be compiled once more
            return None
        try:
            return _Compiled(unit, self._base, self._scratch).digests()
        except PplregError:  # it is new, or needs other flags
            return None

    def _compare(self, unit: Unit, paths: Collection[str], recompiled: Recompiled) -> _Changed | None:
        new = _Compiled(unit, self._tree, self._scratch)
        if unit not in recompiled and not any(path in new.active for path in paths):
            return None
        old = recompiled.get(unit, unit)
        if old is None and (self._base / self._path(unit)).exists():
            assembly = new.assembly()
            return _Changed(new, assembly, {each.symbol for each in assembly.functions}, is_whole=True)
        with ThreadPoolExecutor(1) as beside:
            digests = beside.submit(self._in_base, old)
            assembly, before = new.assembly(), digests.result()
        differing = (
            f.symbol for f in assembly.functions if before and before.get(f.symbol) != assembly.digest(f)
        )
        return _Changed(new, assembly, set(differing))

    def _lines(self, edit: Edit, has_candidates: bool) -> tuple[set[SourceLine], list[Sought]]:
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

    def _touched(
        self, watched: set[SourceLine]
    ) -> Iterator[tuple[int, Function, dict[SourceLine, set[int]]]]:
        for number, each in enumerate(self._changed):
            for function in each.assembly.functions:
                places = watched.intersection(function.blocks)
                if _is_ours(function) and (places or function.symbol in each.other_code):
                    lines = {place: function.blocks[place] - each.assembly.aborting for place in places}
                    yield number, function, {place: blocks for place, blocks in lines.items() if blocks}

    def _functions(self, watched: set[SourceLine]) -> list[Sought]:
        touched, kernels = list(self._touched(watched)), dict[str, Sought]()
        symbols = {f.symbol: f.symbol.removeprefix("_" * (sys.platform == "darwin")) for _, f, _ in touched}
        signatures = demangled(set(symbols.values()))
        for unit, function, lines in touched:
            assert function.start is not None and function.entry is not None
            name = kernel_name(signatures[symbols[function.symbol]], self._tree)
            if "__device_stub_" in name:
                continue
            if self._changed[unit].is_whole and not lines:
                path = self._path(self._changed[unit].compiled.unit)
                whole = kernels.setdefault(path, Sought(path, path, [set()]))
                whole.instances[0] |= self._signs(unit, {function.entry})
                continue
            sought = kernels.setdefault(name, Sought(name, function.start[0]))
            sought.symbols.add(function.symbol)
            sought.instances.append(self._signs(unit, set().union(*lines.values()) or {function.entry}))
            for place, blocks in lines.items():
                sought.lines.setdefault(place, set()).update(self._signs(unit, blocks))
        return list(kernels.values())

    def find(self, edits: Sequence[Edit], recompiled: Recompiled) -> list[Sought]:
        everything = [unit for unit in units.units(self.cmake()) if unit.target in self._loaded]
        candidates = {edit.path: self._candidates(edit, everything) for edit in edits}
        chosen = list(dict.fromkeys(unit for some in candidates.values() for unit in some))
        if len(chosen) > MOST_UNITS:
            raise PplregError(f"it takes {len(chosen)} files, which is too many to trace; use a nearer base")
        # An option can reach every file. The CPU's kernels go first, then the rest of ggml.
        more = [unit for unit in recompiled if unit not in chosen and not NO_KERNELS.match(self._path(unit))]
        more.sort(key=lambda unit: ("cpu" not in unit.target, "ggml" not in unit.target))
        chosen, left = (chosen + more)[:MOST_UNITS], (chosen + more)[MOST_UNITS:]
        with ThreadPoolExecutor(usable_cpus()) as threads:
            compared = threads.map(lambda unit: self._compare(unit, candidates, recompiled), chosen)
            self._changed = list(filter(None, compared))
        found = [self._lines(edit, bool(candidates[edit.path])) for edit in edits]
        watched = set().union(*(lines for lines, _ in found))
        sought = [*self._functions(watched), *(each for _, absent in found for each in absent)]
        remark = "a build script changes how they compile, and they are too many to trace"
        return sought + [Sought(f"{len(left)} more files", obstacle="unseen", remark=remark)] * bool(left)

    def changed_libraries(self) -> list[Unit]:
        """All the units of the libraries that hold a change."""
        targets = {each.compiled.unit.target for each in self._changed}
        return [unit for unit in units.units(self.cmake()) if unit.target in targets]

    def traced_base(self, chosen: Sequence[Unit]) -> Traced:
        """A copy of the build with the base's code for these units, whose every function tells its entry."""
        (scratch := self._scratch / "base").mkdir()
        base, symbols = HostCode(self._build, self._loaded, self._base, scratch), dict[str, str]()

        def compiled(unit: Unit) -> _Changed:
            return _Changed(own := _Compiled(unit, self._base, scratch), own.assembly(), set())

        with ThreadPoolExecutor(usable_cpus()) as threads:
            base._changed = list(threads.map(compiled, chosen))
        for number, each in enumerate(base._changed):
            for function in filter(_is_ours, each.assembly.functions):
                symbols |= dict.fromkeys(base._signs(number, {function.entry or 0}), function.symbol)
        return replace(base.traced(), symbols=symbols)

    def traced(self) -> Traced:
        """A copy of the build whose changed blocks tell when they run."""
        build, folder = self._build, self._scratch / "lib"
        if not self._hooks:
            return Traced(build)
        folder.mkdir()
        for path in {*build.libraries, *build.backend_folder.glob("lib[gl]*"), *build.shaders()}:
            is_alias = path.is_symlink() and path.readlink().name == str(path.readlink())
            (place := folder / "kernels" if path.parent.name == "kernels" else folder).mkdir(exist_ok=True)
            shutil.copy(path, place, follow_symlinks=not is_alias)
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
        return Traced(replace(build, libraries=libraries, backend_folder=folder), [tracer])
