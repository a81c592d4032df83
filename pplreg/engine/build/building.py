"""Builds a checkout or a git ref with CMake, in the cache: the user's tree is never written to."""

import os
import re
import shutil
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from pplreg.core.errors import PplregError
from pplreg.engine.build import configuring, discovery, trees
from pplreg.engine.build.configuring import cmake_options
from pplreg.engine.build.discovery import Build
from pplreg.engine.build.staleness import refuse_stale
from pplreg.engine.machine import usable_cpus
from pplreg.store.files import cache_dir, key_of, locked, refuse_full_disk, stamp
from pplreg.store.seals import made_and_sealed

__all__ = ["Origin", "cmake_options", "compile_checkout", "find"]
# Ends the whole build once its standard input closes, as it does however this process stops.
_DIE_WITH_PARENT = 'exec 3<&0; (read _ <&3; kill 0) & "$@" </dev/null'
Say = Callable[[str], None]


def _run(command: list[str], log: Path, source: Path, name: str) -> None:
    with log.open("w") as output:
        guarded = ["sh", "-c", _DIE_WITH_PARENT, "sh", *command]
        with subprocess.Popen(
            guarded, stdin=subprocess.PIPE, stdout=output, stderr=output, process_group=0
        ) as process:
            failed = process.wait()
    if failed:
        refuse_full_disk(log.parent)
        lines = log.read_text(errors="replace").replace(f"{source}/", "").splitlines()
        errors = [line for line in lines if re.search(r"\berror\b", line, re.IGNORECASE)] or lines[-5:]
        raise PplregError(f"{name} does not build. The whole log is {log}\n" + "\n".join(errors[:5]))


def _lost_its_cmake(folder: Path) -> bool:
    """A build calls the CMake that configured it, which may have gone with its virtual environment."""
    return not Path(discovery.cmake_cache(folder)["CMAKE_COMMAND"][1]).exists()


def compile_checkout(
    source: Path, options: list[str], say: Say, name: str | None = None, folder: Path | None = None
) -> Path:
    """Build the `llama` target incrementally, and return the build folder. `name` is what to call it."""
    discovery.refuse_unsupported(source)
    folder, name = folder or cache_dir("builds") / key_of(source, options), name or str(source)
    log, configured = folder.with_suffix(".log"), folder / "configured"
    jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or str(usable_cpus())
    configuring.require_cmake()
    with locked(folder):
        wait = "" if configured.exists() else " (the first build takes minutes)"
        say(f"building {name}{wait}; the log is {log}")
        inputs = key_of(trees.content(source), options, configuring.variables())
        if not configured.exists() or configured.read_text() != inputs or _lost_its_cmake(folder):
            # The cache would pin the last tree's defaults, and ggml would load its backends. Objects stay.
            for path in (configured, folder / "CMakeCache.txt", *folder.glob("bin/lib*")):
                path.unlink(missing_ok=True)
            _run(["cmake", "-S", str(source), "-B", str(folder), *options], log, source, name)
            configured.write_text(inputs)
        command = ["cmake", "--build", str(folder), "--config", "Release", "--target", "llama", "-j", jobs]
        _run(command, log, source, name)
    return folder


def _copy_libraries(made: Build, prefix: Path) -> None:
    shutil.copytree(made.backend_folder, prefix / "lib", symlinks=True)


class Origin:
    """The folder that names an engine, with its sources as they are now, and perhaps a git ref of them."""

    def __init__(self, name: str, say: Say, ref: str | None = None, merge_base: bool = True) -> None:
        root = Path(name).expanduser().resolve()
        if name != discovery.BUNDLED and not root.is_dir():
            raise PplregError(
                f"the engine {name} is not a folder. Name a checkout, a build or an install prefix."
            )
        checkout, self._built = (None, None) if name == discovery.BUNDLED else discovery.layout(root)
        self._name, self._say, self._ref = name, say, ref
        self.sources = trees.snapshot(checkout) if checkout else None
        self.tip = self.base = trees.resolve(checkout, ref) if checkout and ref else None
        if ref and not self.tip:
            where = f"a git ref of {checkout}" if checkout else "a git ref, as --engine names no checkout"
            raise PplregError(f"--against {ref} is neither a folder nor {where}. Check its spelling.")
        if self.sources and ref and self.tip and merge_base:
            self.base = trees.merge_base(self.sources, self.tip, ref)

    def _first_configured(self, checkout: Path) -> str | None:
        """The commit whose defaults the user's own build has cached, by git's log of HEAD."""
        mark = next(self._built.glob("CMakeFiles/*/CMakeSystem.cmake"), None) if self._built else None
        return trees.resolve(checkout, f"HEAD@{{{int(mark.stat().st_mtime)}}}") if mark else None

    @cached_property
    def _options(self) -> list[str]:
        assert self.sources is not None
        checkout = self.sources.checkout
        older = self._built and (self.base or self._first_configured(checkout))
        pair = (self.sources.tree, trees.exported(checkout, older)) if older else ()
        options = cmake_options(self._built, pair)
        if left := [option for option in cmake_options(self._built) if option not in options]:
            self._say(
                f"not taken from your build, as a CMake script set it: {' '.join(left)}; CMAKE_ARGS pins it"
            )
        return options

    def _folder(self, kind: str) -> Path:
        assert self.sources is not None
        key = key_of(self.sources.checkout, self._built, cmake_options(None))
        return cache_dir("builds") / f"{kind}-{key}"

    def last_build(self) -> discovery.CMakeBuild | None:
        return discovery.cmake_build(self._folder("objects"))

    @contextmanager
    def _compiled(self, tree: Path, name: str, options: list[str]) -> Iterator[Build]:
        """A checkout and its refs take turns in one copy, so each costs only the files that differ."""
        discovery.refuse_unsupported(tree)
        copy, folder = self._folder("tree"), self._folder("objects")
        with locked(copy):
            trees.mirror(tree, copy)
            compile_checkout(copy, options, self._say, name, folder)
            yield discovery.inspect(name, folder, discovery.Sources(tree, tree))

    def will_compile(self, rebuild: bool) -> bool:
        return bool(self.sources and (rebuild or not self._built))

    def build(self, headers: Path | None, rebuild: bool) -> Build:
        """It is compiled first if it has no build or `rebuild` is set."""
        name = self._name
        if name == discovery.BUNDLED:
            return discovery.bundled(headers)
        if self._built and not rebuild:
            refuse_stale(build := discovery.inspect(name, self._built, self.sources, headers))
            return build
        if self.sources is None:
            raise PplregError(f"{name} has no sources to build. Drop --build, or name a llama.cpp checkout.")
        # The libraries are copied out, since the next build in that folder may be of other sources.
        with self._compiled(self.sources.tree, name, configuring.aligned(self._options)) as made:
            kept = trees.kept("libraries", stamp(made.all_libraries()), partial(_copy_libraries, made))
        return replace(discovery.inspect(name, kept, self.sources), cmake=made.cmake)

    def build_as_reference(self, headers: Path | None, rebuild: bool) -> Build:
        """--build and --headers reach it only where it needs them."""
        try:
            return self.build(None, rebuild and bool(self.sources))
        except discovery.HeadersMissing:
            return self.build(headers, rebuild and bool(self.sources))

    def build_ref(self, rebuild: bool) -> Build:
        """With the options of the engine that `build` gives, and kept as an install."""
        assert self.sources and self.base
        checkout, commit = self.sources.checkout, self.base
        name = str(self._ref) if commit == self.tip else f"the merge base with {self._ref}"
        options = configuring.aligned(self._options) if self.will_compile(rebuild) else self._options

        def install(prefix: Path) -> None:
            with self._compiled(trees.exported(checkout, commit), name, options) as made:
                for include in made.includes:
                    shutil.copytree(include, prefix / "include", dirs_exist_ok=True)
                _copy_libraries(made, prefix)

        key = key_of(options, configuring.variables())
        prefix = made_and_sealed(cache_dir("refs") / f"{commit[:12]}-{key}", install)
        return replace(discovery.inspect(name, prefix, None), commit=commit, dirty=False)


def find(name: str, headers: Path | None, rebuild: bool, say: Say) -> Build:
    return Origin(name, say).build(headers, rebuild)
