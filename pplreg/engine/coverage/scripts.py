"""What an edit to the build scripts changes. It configures both trees, and compares their commands."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from pplreg.engine.build import configuring
from pplreg.engine.build.discovery import CMakeBuild
from pplreg.engine.coverage import units
from pplreg.engine.coverage.units import Unit

_NO_CODE = re.compile(r"-(W(?![alp],).*|w|g(\d|gdb\d?|dwarf.*)?|pedantic.*|fdiagnostics.*)")
_PREPROCESSOR = re.compile(r"-[DUI].+|-i(system|nclude|quote)|[/<].*")
_GENERATED = (".h", ".hpp", ".inc", ".c", ".cpp", ".cu", ".cuh")


# The tested build's units that are compiled otherwise. Each has the base's unit if only macros and headers
# differ, and None if any of its code may.
Recompiled = dict[Unit, Unit | None]


@dataclass
class Effect:
    recompiled: Recompiled = field(default_factory=dict)
    missing: set[str] = field(default_factory=set)  # what a fresh configure gives, and the tested build lacks
    relinked: set[str] = field(default_factory=set)  # targets with other libraries, or fewer files


def _anywhere(text: str, build: CMakeBuild) -> str:
    return text.replace(str(build.folder), "<build>").replace(str(build.source), "<source>")


def _telling(words: Iterable[str], build: CMakeBuild) -> list[str]:
    return [_anywhere(word, build) for word in words if not _NO_CODE.fullmatch(word)]


def _by_name(build: CMakeBuild, targets: Collection[str]) -> dict[tuple[str, str], Unit]:
    own = (unit for unit in units.units(build) if unit.target in targets)
    return {(unit.target, _anywhere(str(unit.file), build)): unit for unit in own}


def _generated(build: CMakeBuild) -> set[tuple[Path, str]]:
    paths = (path.relative_to(build.folder) for path in build.folder.rglob("*") if path.suffix in _GENERATED)
    return {
        (path, _anywhere((build.folder / path).read_text(errors="replace"), build))
        for path in paths
        if "CMakeFiles" not in path.parts
    }


def _linked_with(unit: Unit) -> list[str]:
    """Without the objects, and without the compiler's flags, which the units tell."""
    words = (word for word in units.link_command(unit)[0] if word not in unit.flags)
    return [word for word in _telling(words, unit.build) if not word.endswith(".o")]


def effect(build: CMakeBuild, tree: Path, base: Path, targets: Collection[str], scratch: Path) -> Effect:
    options = configuring.cmake_options(build.folder, (tree, base))
    now = configuring.configure(tree, scratch / "tested", options)
    then = configuring.configure(base, scratch / "base", options)
    real, new, old = (_by_name(each, targets) for each in (build, now, then))
    rewritten = {path for path, _ in _generated(now) ^ _generated(then)}
    signs = {f"<build>/{path}" for path in rewritten} | {f"-I{Path('<build>', x.parent)}" for x in rewritten}
    found = Effect()
    for name, unit in new.items():
        flags, before = _telling(unit.flags, now), _telling(old[name].flags, then) if name in old else []
        if flags == before and not signs & {name[1], *flags}:
            continue
        differing = set(flags) ^ set(before)
        if name not in real:
            found.missing.add(unit.file.name)
        elif lacking := differing & (set(flags) ^ set(_telling(real[name].flags, build))):
            found.missing |= lacking
        else:
            plain, were = ([x for x in each if not _PREPROCESSOR.fullmatch(x)] for each in (flags, before))
            found.recompiled[real[name]] = old[name] if plain == were else None
    found.relinked = {
        target
        for target, name in {name[0]: name for name in new if name in old}.items()
        if _linked_with(new[name]) != _linked_with(old[name])
    }
    dropped = (unit for name, unit in old.items() if name not in new and unit.file.is_relative_to(base))
    found.relinked |= {unit.target for unit in dropped if (tree / unit.file.relative_to(base)).exists()}
    return found
