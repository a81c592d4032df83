"""Builds a checkout or a git ref with CMake, in the cache: the user's tree is never written to."""

import os
import re
import shlex
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from pplreg.core.errors import PplregError
from pplreg.engine.build import discovery, trees
from pplreg.engine.build.discovery import Build
from pplreg.engine.build.staleness import refuse_stale
from pplreg.engine.machine import usable_cpus
from pplreg.store.files import cache_dir, key_of, locked, made_once, refuse_full_disk, stamp
from pplreg.store.seals import made_and_sealed

_INHERITED = re.compile(
    r"(GGML|LLAMA|BLA)_\w+|(AMD)?GPU_TARGETS|CUDAToolkit_ROOT|CMAKE_(BUILD_TYPE|PREFIX_PATH|TOOLCHAIN_FILE"
    r"|OSX_\w+|(C|CXX|CUDA|HIP)_(COMPILER|COMPILER_LAUNCHER|HOST_COMPILER|ARCHITECTURES|FLAGS\w*))"
)
_EXTRAS = ("COMMON", "TESTS", "TOOLS", "EXAMPLES", "SERVER", "APP")
_FORCED = ["-DBUILD_SHARED_LIBS=ON", "-DLLAMA_CURL=OFF", *(f"-DLLAMA_BUILD_{x}=OFF" for x in _EXTRAS)]
# Ends the whole build once its standard input closes, as it does however this process stops.
_DIE_WITH_PARENT = 'exec 3<&0; (read _ <&3; kill 0) & "$@" </dev/null'
_KEPT_SECONDS = 24 * 3600
Say = Callable[[str], None]


def cmake_options(own_build: Path | None) -> list[str]:
    """The options of the user's own build, then CMAKE_ARGS, then what loading the result needs."""
    configured = own_build is not None and (own_build / "CMakeCache.txt").is_file()
    cache = discovery.cmake_cache(own_build) if own_build and configured else {}
    inherited = [
        f"-D{name}={value}"
        for name, (kind, value) in sorted(cache.items())
        if value
        and not value.endswith("NOTFOUND")
        and (kind == "UNINITIALIZED" or (kind not in ("INTERNAL", "STATIC") and _INHERITED.fullmatch(name)))
    ]
    return [
        "-DCMAKE_BUILD_TYPE=Release",
        *inherited,
        *shlex.split(os.environ.get("CMAKE_ARGS", "")),
        *_FORCED,
    ]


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


def compile_checkout(source: Path, options: list[str], say: Say, name: str | None = None) -> Path:
    """Build the `llama` target incrementally, and return the build folder. `name` is what to call it."""
    discovery.refuse_unsupported(source)
    if not shutil.which("cmake"):
        raise PplregError("building an engine needs CMake. Install it, for example with `pip install cmake`.")
    folder, name = cache_dir("builds") / key_of(source, options), name or str(source)
    log, configured = folder.with_suffix(".log"), folder / "configured"
    jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or str(usable_cpus())
    with locked(folder):
        wait = "" if configured.exists() else " (the first build takes minutes)"
        say(f"building {name}{wait}; the log is {log}")
        names = key_of(trees.files_of(source))  # llama.cpp globs its sources, so a new one needs this step
        if not configured.exists() or configured.read_text() != names or _lost_its_cmake(folder):
            _run(["cmake", "-S", str(source), "-B", str(folder), *options], log, source, name)
            configured.write_text(names)
        command = ["cmake", "--build", str(folder), "--config", "Release", "--target", "llama", "-j", jobs]
        _run(command, log, source, name)
    return folder


@contextmanager
def _compiled(checkout: Path, tree: Path, options: list[str], name: str, say: Say) -> Iterator[Build]:
    """A checkout and its refs take turns in one copy, so each costs only the files in which it differs."""
    discovery.refuse_unsupported(tree)
    copy = cache_dir("builds") / f"tree-{key_of(checkout, options)}"
    with locked(copy):
        trees.mirror(tree, copy)
        yield discovery.inspect(name, compile_checkout(copy, options, say, name), tree)


def _copy_libraries(made: Build, prefix: Path) -> None:
    shutil.copytree(made.backend_folder, prefix / "lib", symlinks=True)


def _build_checkout(name: str, source: Path, options: list[str], say: Say) -> Build:
    """Its libraries are copied out, since the next build in that folder may be of other sources."""
    with _compiled(source, source, options, name, say) as made:
        kept = cache_dir("builds") / f"libraries-{stamp(made.all_libraries())}"
        made_once(kept, partial(_copy_libraries, made))
        kept.touch()
    for other in kept.parent.glob("libraries-*/"):
        if other.stat().st_mtime < time.time() - _KEPT_SECONDS:
            shutil.rmtree(other, ignore_errors=True)
    return replace(discovery.inspect(name, kept, source), cmake=made.cmake)


def will_compile(name: str, rebuild: bool) -> bool:
    root = Path(name).expanduser().resolve()
    return name != discovery.BUNDLED and root.is_dir() and (rebuild or not discovery.layout(root)[1])


def find(name: str, headers: Path | None, rebuild: bool, say: Say) -> Build:
    """The engine that --engine names, built first if it has no build or `rebuild` is set."""
    root = Path(name).expanduser().resolve()
    if name == discovery.BUNDLED:
        return discovery.bundled(headers)
    if not root.is_dir():
        raise PplregError(
            f"the engine {name} is not a folder. Name a checkout, a build or an install prefix."
        )
    source, built = discovery.layout(root)
    if built and not rebuild:
        build = discovery.inspect(name, built, source, headers)
        refuse_stale(build)
        return build
    if source is None:
        raise PplregError(f"{name} has no sources to build. Drop --build, or name a llama.cpp checkout.")
    return _build_checkout(name, source, cmake_options(built), say)


def find_reference(name: str, headers: Path | None, rebuild: bool, say: Say) -> Build:
    """An engine other than the one under test. --build and --headers reach it only where it needs them."""
    root = Path(name).expanduser().resolve()
    rebuild = rebuild and root.is_dir() and discovery.layout(root)[0] is not None
    try:
        return find(name, None, rebuild, say)
    except discovery.HeadersMissing:
        return find(name, headers, rebuild, say)


def find_ref(ref: str, engine_name: str, say: Say) -> Build:
    """A git ref of the engine's checkout, built with the engine's options and kept as an install."""
    root = Path(engine_name).expanduser().resolve()
    repository, built = discovery.layout(root) if root.is_dir() else (None, None)
    commit = repository and trees.resolve(repository, ref)
    if not repository or not commit:
        where = f"a git ref of {repository}" if repository else "a git ref, as --engine names no checkout"
        raise PplregError(f"--against {ref} is neither a folder nor {where}. Check its spelling.")
    options = cmake_options(built)

    def install(prefix: Path) -> None:
        with _compiled(repository, trees.exported(repository, commit), options, ref, say) as made:
            for include in made.includes:
                shutil.copytree(include, prefix / "include", dirs_exist_ok=True)
            _copy_libraries(made, prefix)

    prefix = made_and_sealed(cache_dir("refs") / f"{commit[:12]}-{key_of(options)}", install)
    return replace(discovery.inspect(ref, prefix, None), commit=commit, dirty=False)
