"""The CMake options of a build. Two trees share what the user chose, and each keeps its own defaults."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from pplreg.core.errors import PplregError
from pplreg.engine.build import discovery, trees
from pplreg.store.files import cache_dir, key_of, made_once

_TOOLCHAIN = re.compile(
    r"(AMD)?GPU_TARGETS|CUDAToolkit_ROOT|CMAKE_(PREFIX_PATH|TOOLCHAIN_FILE"
    r"|OSX_\w+|(C|CXX|CUDA|HIP)_(COMPILER|COMPILER_LAUNCHER|HOST_COMPILER|ARCHITECTURES))"
)
_WITH_DEFAULTS = re.compile(r"(GGML|LLAMA|BLA)_\w+|CMAKE_(BUILD_TYPE|(C|CXX|CUDA|HIP)_FLAGS\w*)")
_EXTRAS = ("COMMON", "TESTS", "TOOLS", "EXAMPLES", "SERVER", "APP")
_FORCED = ["-DBUILD_SHARED_LIBS=ON", "-DLLAMA_CURL=OFF", *(f"-DLLAMA_BUILD_{x}=OFF" for x in _EXTRAS)]
_FORCED += ["-DGGML_METAL_EMBED_LIBRARY=ON"] * (sys.platform == "darwin")  # `llama` builds no other shaders
_ALIGN = "-falign-functions=64"
_VARIABLES = re.compile(r"CC|CXX|(C|CXX|LD|ASM|CUDA|HIP)FLAGS|CUDA(CXX|HOSTCXX|ARCHS)|HIPCXX")


def variables() -> dict[str, str]:
    """Those by which a fresh configure chooses its compilers and flags."""
    return {name: value for name, value in os.environ.items() if _VARIABLES.fullmatch(name)}


def aligned(options: Sequence[str]) -> list[str]:
    """An edit moves all the code behind it, and a hot loop's place in its cache line can cost it a tenth."""
    more = []
    for name in ("CMAKE_C_FLAGS", "CMAKE_CXX_FLAGS"):
        given = [each for each in options if each.startswith((f"-D{name}=", f"-D{name}:"))]
        more.append(f"{given[-1]} {_ALIGN}" if given else f"-D{name}_INIT={_ALIGN}")
    return [*options, *more]


def require_cmake() -> None:
    if not shutil.which("cmake"):
        raise PplregError("building an engine needs CMake. Install it, for example with `pip install cmake`.")


def configure(tree: Path, folder: Path, options: Sequence[str]) -> discovery.CMakeBuild:
    """In a scratch folder, to see what the tree's scripts do."""
    command = ["cmake", "-S", str(tree), "-B", str(folder), "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON", *options]
    if subprocess.run(command, capture_output=True).returncode:
        raise PplregError(f"CMake cannot configure {tree} with this build's options")
    return discovery.CMakeBuild(folder, tree)


def _options(inherited: Mapping[str, str]) -> list[str]:
    own = (f"-D{name}={value}" for name, value in sorted(inherited.items()) if value)
    return ["-DCMAKE_BUILD_TYPE=Release", *own, *shlex.split(os.environ.get("CMAKE_ARGS", "")), *_FORCED]


def _chosen(
    cached: dict[str, str], fixed: dict[str, str], pair: Sequence[Path], scratch: Path
) -> dict[str, str]:
    """A cache does not say who set a value. One that only one tree would set is taken for that tree's."""
    kept = dict(cached)

    def ask(given: set[str]) -> dict[str, list[str | None]]:
        """What each tree makes of the other entries. Folders are used again, as finding compilers is slow."""
        options = [*(f"-U{name}" for name in cached), *_options(fixed | {name: kept[name] for name in given})]
        try:
            folders = [configure(tree, scratch / str(at), options).folder for at, tree in enumerate(pair)]
        except PplregError:  # these options make no sense without the others
            return {}
        caches = [{name: value for name, (_, value) in discovery.cmake_cache(x).items()} for x in folders]
        answers = {name: [cache.get(name) for cache in caches] for name in cached.keys() - given}
        for name, (ours, theirs) in answers.items():
            if ours != theirs and cached[name] in (ours, theirs):
                kept[name] = ""
            elif ours != theirs and "_FLAGS" in name:  # a script that appends does so at each configure
                added = set((ours or "").split()) - set((theirs or "").split())
                kept[name] = " ".join(word for word in kept[name].split() if word not in added)
        return answers

    # A default can depend on a choice, so each likely choice is asked about beside all the others.
    likely = {name for name, found in ask(set()).items() if any(x not in (None, cached[name]) for x in found)}
    for name in sorted(name for name in likely if kept[name]):
        ask(likely - {name})
    ask(likely)
    return kept


def cmake_options(own_build: Path | None, pair: Sequence[Path] = ()) -> list[str]:
    """The options of the user's own build, then CMAKE_ARGS, then what loading the result needs.

    `pair` is the tested tree and an older one. Values that only one of their scripts sets are left out.
    """
    configured = own_build is not None and (own_build / "CMakeCache.txt").is_file()
    cache = discovery.cmake_cache(own_build) if own_build and configured else {}
    fixed, cached = dict[str, str](), dict[str, str]()
    for name, (kind, value) in cache.items():
        if value and not value.endswith("NOTFOUND") and kind not in ("INTERNAL", "STATIC"):
            if kind == "UNINITIALIZED" or _TOOLCHAIN.fullmatch(name):
                fixed[name] = value
            elif _WITH_DEFAULTS.fullmatch(name):
                cached[name] = value
    scripts = [trees.content(tree, trees.BUILD_SCRIPT) for tree in pair if cached]

    def find_out(target: Path) -> None:
        with tempfile.TemporaryDirectory(dir=cache_dir("scratch")) as scratch:
            target.write_text(json.dumps(_chosen(cached, fixed, pair, Path(scratch))))

    if len(set(scripts)) > 1:
        require_cmake()
        key = key_of(scripts, _options(fixed | cached), variables())
        cached = json.loads(made_once(cache_dir("builds") / f"options-{key}.json", find_out).read_text())
    return _options(fixed | cached)
