"""Asks a build's own build system whether it is up to date: an edited but unbuilt kernel must never pass."""

import itertools
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from pplreg.core.errors import PplregError
from pplreg.engine.build.discovery import Build, CMakeBuild, cmake_cache, library_name
from pplreg.engine.build.trees import ENGINE_FOLDERS

_ENGINE_PARTS = (*ENGINE_FOLDERS, "CMakeLists.txt")
_SHADER_SOURCES = ("ggml-metal/**/*.metal", "ggml-metal/kernels/*.h", "ggml-metal/*-impl.h", "ggml-common.h")
# A library that is only to be linked against a newer one holds the same code.
_SHARED_LIBRARY = re.compile(r"\.(so|dylib)[.\d]*$")


def _ask(command: Sequence[str | Path], folder: Path) -> str:
    variables = {name: value for name, value in os.environ.items() if not name.startswith("MAKE")}
    done = subprocess.run(
        command, cwd=folder, env=variables | {"LC_ALL": "C"}, capture_output=True, text=True, errors="replace"
    )
    return done.stdout + done.stderr


def _is_engine_part(path: Path, build: CMakeBuild) -> bool:
    return any(path.is_relative_to(build.source / part) for part in _ENGINE_PARTS)


def _by_ninja(build: CMakeBuild, program: str, targets: Sequence[str]) -> Iterator[str]:
    def explained(target: str) -> str:
        # Under its own name, ninja would stop at a manifest that is to be made again.
        with tempfile.NamedTemporaryFile("w", suffix=".ninja") as wrapper:
            print("include build.ninja", file=wrapper, flush=True)
            return _ask([program, "-f", wrapper.name, "-n", "-d", "explain", target], build.folder)

    inputs = _ask([program, "-t", "query", "build.ninja"], build.folder)
    yield from _newer_scripts(build, re.findall(r"(?m)^ +\|? *(\S.*)$", inputs), "build.ninja")
    for text in map(explained, targets):
        yield from re.findall(r"older than most recent input (.+?) \(", text)
        yield from re.findall(r"explain: output (\S+\.o) doesn't exist", text)
        yield from re.findall(r"explain: command line changed for (\S+\.o)", text)
        yield from re.findall(r"error: '(.+?)', needed by", text)


def _by_make(build: CMakeBuild, program: str, targets: Sequence[str]) -> Iterator[str]:
    folder = build.folder
    listed = (folder / "CMakeFiles/Makefile.cmake").read_text().partition("CMAKE_MAKEFILE_OUTPUTS")[0]
    yield from _newer_scripts(build, re.findall(r'(?m)^  "(.+)"$', listed), "CMakeFiles/cmake.check_cache")
    for line in (folder / "CMakeFiles/TargetDirectories.txt").read_text().splitlines():
        if (home := Path(line)).stem in targets and (home / "build.make").is_file():
            # CMake takes in the compiler's lists of headers only at the start of the next build.
            rules = [home / "build.make", *home.rglob("*.o.d"), *home.parents[1].glob("*.d")]
            files = [word for path in rules for word in ("-f", path)]
            text = _ask([program, "-n", "--debug=v", *files, f"{home.relative_to(folder)}/build"], folder)
            yield from re.findall(r"Prerequisite [`'](.+?)' is newer than target [`'](?!.*/build')", text)
            yield from re.findall(r"File [`'](\S+\.o)' does not exist", text)
            yield from re.findall(r"No rule to make target [`'](.+?)'", text)


def _newer_scripts(build: CMakeBuild, inputs: Sequence[str], output: str) -> Iterator[str]:
    """Of the scripts that CMake read, those of the tools and the tests do not matter."""
    configured = (build.folder / output).stat().st_mtime_ns
    for path in ((build.folder / name).resolve() for name in inputs):
        if _is_engine_part(path, build) and (not path.exists() or path.stat().st_mtime_ns > configured):
            yield str(path)


def _by_time(build: Build) -> Iterator[str]:
    """For libraries that were moved away from their build system, or made by one that cannot be asked."""
    assert build.source is not None
    newest = max(path.stat().st_mtime_ns for path in build.all_libraries())
    paths = (path for part in _ENGINE_PARTS for path in (build.source / part).rglob("*") if path.is_file())
    return (str(path) for path in paths if path.stat().st_mtime_ns > newest)


def _newer_than_the_shaders(build: Build) -> Iterator[str]:
    """Compiled shaders are a target of their own, which a build of `llama` leaves as they were."""
    assert build.source is not None
    if times := [path.stat().st_mtime_ns for path in build.shaders() if path.suffix == ".metallib"]:
        for pattern in _SHADER_SOURCES:
            paths = (build.source / "ggml/src").glob(pattern)
            yield from (str(path) for path in paths if path.stat().st_mtime_ns > min(times))


def _causes(build: Build) -> Iterator[str]:
    cache = cmake_cache(build.cmake.folder) if build.cmake else {}
    generator, program = (cache.get(name, ("", ""))[1] for name in ("CMAKE_GENERATOR", "CMAKE_MAKE_PROGRAM"))
    ask = {"Ninja": _by_ninja, "Unix Makefiles": _by_make}.get(generator)
    if not (build.cmake and ask and Path(program).exists()):
        return _by_time(build)
    return ask(build.cmake, program, [library_name(path) for path in build.all_libraries()])


def refuse_stale(build: Build) -> None:
    causes = itertools.chain(_causes(build), _newer_than_the_shaders(build)) if build.source else ()
    if cause := next((each for each in causes if not _SHARED_LIBRARY.search(each)), None):
        raise PplregError(
            f"{cause} is newer than the libraries, or is missing, so the build does not hold that edit. "
            "Rebuild it, or pass --build."
        )
