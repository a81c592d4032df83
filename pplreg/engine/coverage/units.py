"""The compiler's and the linker's commands, as a CMake build ran them, to be run again elsewhere."""

import json
import re
import shlex
import shutil
import subprocess
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pplreg.core.errors import PplregError
from pplreg.engine.build.discovery import CMakeBuild, cmake_cache

_WITH_A_VALUE = ("-o", "-c", "-MF", "-MT")
_DROPPED = re.compile(r"-(MD|MMD|flto.*|Wl,--dependency-file=.*)|.*ccache")


def run(command: Sequence[str | Path], folder: Path) -> str:
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    if done.returncode:
        lines = done.stderr.splitlines()
        cause = next((line for line in lines if "error" in line), " ".join(lines[-1:]))
        raise PplregError(f"{Path(command[0]).name} failed: {cause.strip()}")
    return done.stdout


def _words(command: str, folder: Path) -> list[str]:
    """With the files of further arguments read in."""
    command = re.sub(
        r"(?<=\s)(?:@|--options-file\s+)(\S+\.rsp)", lambda found: (folder / found[1]).read_text(), command
    )
    return [word for word in shlex.split(command.replace(r"\$", "$")) if not _DROPPED.fullmatch(word)]


@dataclass(frozen=True)
class Unit:
    """What is compiled to one object file."""

    build: CMakeBuild
    folder: Path  # where its command runs
    file: Path
    flags: tuple[str, ...]  # the compiler first; without the input and the output
    output: Path

    @property
    def target(self) -> str:
        return next(part for part in self.output.parts if part.endswith(".dir")).removesuffix(".dir")

    @property
    def is_generated(self) -> bool:
        return self.file.is_relative_to(self.build.folder) and self.build.folder != self.build.source

    def holds(self, path: str) -> bool:
        """A unity build compiles a generated file that includes several sources."""
        source = self.build.source / path
        return self.file == source or ("Unity" in self.file.parts and f'"{source}"' in self.file.read_text())

    def command(self, tree: Path, scratch: Path) -> list[str]:
        """For the same file of another tree. It lacks only the action and the output."""
        stays = f"{re.escape(str(self.build.folder))}(?:/|$)|" * (self.build.folder != self.build.source)
        homes = re.compile(f"{stays}({re.escape(str(self.build.source))})")

        def moved(text: str) -> str:
            return homes.sub(lambda found: str(tree) if found[1] else found[0], text)

        file = Path(moved(str(self.file)))
        if self.is_generated:
            (file := scratch / self.file.name).write_text(moved(self.file.read_text()))
        return [*map(moved, self.flags), str(file)]


def units(build: CMakeBuild) -> list[Unit]:
    if not (listing := build.folder / "compile_commands.json").is_file():
        raise PplregError(f"{listing} is missing; configure with Ninja or Makefiles, or pass --build")
    found = []
    for entry in json.loads(listing.read_text(encoding="utf-8")):
        words = _words(entry["command"], folder := Path(entry["directory"]))
        pairs = zip(["", *words], words, strict=False)
        flags = tuple(
            word for before, word in pairs if before not in _WITH_A_VALUE and word not in _WITH_A_VALUE
        )
        found.append(Unit(build, folder, Path(entry["file"]), flags, folder / words[words.index("-o") + 1]))
    return found


def active_lines(preprocessed: str, tree: Path) -> dict[str, set[int]]:
    """The lines of the tree's files that the preprocessor kept."""
    active: dict[str, set[int]] = defaultdict(set)
    pieces = re.split(r'(?m)^# (\d+) "(.*)".*\n', preprocessed)
    for start, name, text in zip(pieces[1::3], pieces[2::3], pieces[3::3], strict=True):
        if name.startswith(str(tree)) and (path := Path(name).resolve()).is_relative_to(tree):
            kept = (number for number, line in enumerate(text.split("\n"), int(start)) if line.strip())
            active[path.relative_to(tree).as_posix()].update(kept)
    return active


def link_command(unit: Unit) -> tuple[list[str], Path]:
    folder = unit.build.folder
    if "Ninja" in (cache := cmake_cache(folder))["CMAKE_GENERATOR"][1]:
        ninja = cache["CMAKE_MAKE_PROGRAM"][1]
        commands = run([ninja, "-t", "commands", unit.target], folder)
        own = (part for part in re.split(r"\n|&&", commands) if f"{unit.target}.dir/" in part)
        return _words([part for part in own if " -c " not in part][-1], folder), folder
    script = unit.folder / f"CMakeFiles/{unit.target}.dir/link.txt"
    return _words(script.read_text().splitlines()[0], unit.folder), unit.folder


def link(objects: Mapping[Unit, Path], more: Path, library: Path) -> None:
    """Link the units' library again, in place of `library`, with these objects for theirs."""
    words, folder = link_command(next(iter(objects)))
    replaced = {unit.output for unit in objects}
    at = words.index("-o")
    rest = [word for word in words[1:at] + words[at + 2 :] if folder / word not in replaced]
    # Of the copies of an inline function, the linker keeps the first.
    run([words[0], *objects.values(), *rest, more, "-o", fresh := library.with_name("linked")], folder)
    shutil.move(fresh, library)
