"""Finds an engine's libraries and headers in a checkout, a build folder or an install prefix."""

import importlib.util
import os
import re
import shutil
import site
import subprocess
from dataclasses import dataclass
from pathlib import Path

from pplreg.core.errors import PplregError

_SHADERS = ("*.metallib", "*.metal", "ggml-common.h", "ggml-metal-impl.h", "kernels/*.metal", "kernels/*.h")
BUNDLED = "bundled"
_LIBRARY_FOLDERS = (".", "bin", "lib", "lib64", "bin/Release", "bin/RelWithDebInfo", "bin/Debug")
_SUFFIXES = (".so", ".dylib")


class HeadersMissing(PplregError):
    pass


@dataclass(frozen=True)
class CMakeBuild:
    folder: Path
    source: Path  # as its commands name it, which may be a copy


@dataclass(frozen=True)
class Sources:
    """A checkout at one moment. The user may edit it or switch branches while pplreg runs."""

    checkout: Path
    tree: Path  # a copy that stays as it is
    commit: str | None = None
    branch: str | None = None
    merging: str | None = None  # the other commit of an unfinished merge
    edited: tuple[str, ...] = ()  # the files that are not as in the commit


@dataclass(frozen=True)
class Build:
    name: str  # how the user named it
    libraries: tuple[Path, ...]  # in the order to load them, libllama last
    backend_folder: Path
    includes: tuple[Path, ...]
    sources: Sources | None = None
    commit: str | None = None
    dirty: bool | None = None
    version: str | None = None
    branch: str | None = None
    cmake: CMakeBuild | None = None

    @property
    def source(self) -> Path | None:
        return self.sources.checkout if self.sources else None

    def all_libraries(self) -> list[Path]:
        """With the loadable backends, each file once."""
        loadable = sorted(self.backend_folder.glob("libggml-*.so"))  # on macOS too
        return list({path.resolve(): path for path in (*self.libraries, *loadable)}.values())

    def tool(self, name: str) -> Path | None:
        """One of llama.cpp's programs, if the build has it."""
        folder = self.libraries[-1].parent
        return next(
            (path for home in (folder, folder.parent / "bin") if (path := home / name).is_file()), None
        )

    def shaders(self) -> list[Path]:
        """Metal's kernels, where the build does not embed them: compiled, or as the sources to compile."""
        return sorted(path for each in _SHADERS for path in self.backend_folder.glob(each))


def library_name(path: Path) -> str:
    """As ggml-base for libggml-base.so.1 and for libggml-base.1.2.dylib."""
    return re.sub(r"^lib|(\.\d+)*\.(so|dylib)(\.\d+)*$", "", path.name)


def git(folder: Path, *arguments: str) -> str | None:
    try:
        command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except FileNotFoundError:
        return None
    return done.stdout.strip() if done.returncode == 0 else None


def is_checkout(folder: Path) -> bool:
    return (folder / "CMakeLists.txt").is_file() and (folder / "include/llama.h").is_file()


def cmake_cache(folder: Path) -> dict[str, tuple[str, str]]:
    """The type and value of each entry of a build folder's CMake cache."""
    text = (folder / "CMakeCache.txt").read_text(encoding="utf-8", errors="replace")
    return {name: (kind, value) for name, kind, value in re.findall(r"(?m)^([\w.-]+):(\w+)=(.*)$", text)}


def _source_of(build_folder: Path) -> Path | None:
    cache = cmake_cache(build_folder)
    named = [Path(cache[key][1]) for key in ("llama.cpp_SOURCE_DIR", "CMAKE_HOME_DIRECTORY") if key in cache]
    return next((folder for folder in (*named, build_folder.parent) if is_checkout(folder)), None)


def cmake_build(folder: Path) -> CMakeBuild | None:
    """None unless CMake configured it in this very place, from sources that are still there."""
    cache = cmake_cache(folder) if (folder / "CMakeCache.txt").is_file() else {}
    named = (cache.get(key) for key in ("llama.cpp_SOURCE_DIR", "CMAKE_HOME_DIRECTORY"))
    home, source = cache.get("CMAKE_CACHEFILE_DIR"), next(filter(None, named), None)
    if home and source and Path(home[1]).resolve() == folder.resolve() and is_checkout(Path(source[1])):
        return CMakeBuild(Path(home[1]), Path(source[1]))
    return None


def _libllama(root: Path) -> Path | None:
    paths = (root / name / f"libllama{suffix}" for name in _LIBRARY_FOLDERS for suffix in _SUFFIXES)
    return next((path for path in paths if path.exists()), None)


def layout(root: Path) -> tuple[Path | None, Path | None]:
    """The checkout and the folder of built files that `root` stands for. Either may be missing."""
    if not is_checkout(root):
        configured = next((f for f in (root, root.parent) if (f / "CMakeCache.txt").is_file()), None)
        if configured:
            return _source_of(configured), configured
        return (root.parent if is_checkout(root.parent) else None), root
    folders = [
        root,
        *sorted(path for pattern in ("*/", "build/*/", "out/build/*/") for path in root.glob(pattern)),
    ]
    configured_folders = [folder for folder in folders if (folder / "CMakeCache.txt").is_file()]
    builds = [
        folder for folder in folders if folder.name != "bin" and _libllama(folder)
    ] or configured_folders
    if len(builds) > 1:
        names = ", ".join(str(folder.relative_to(root)) for folder in builds)
        raise PplregError(f"{root} holds several builds ({names}). Name one, as in --engine {builds[0]}")
    return root, builds[0] if builds else None


def _libraries(llama: Path) -> tuple[Path, ...]:
    folder, suffix = llama.parent, llama.suffix
    base, ggml = (folder / f"lib{name}{suffix}" for name in ("ggml-base", "ggml"))
    for path in (base, ggml):
        if not path.exists():
            raise PplregError(f"{folder} has no {path.name}. Build the `llama` target, or pass --build.")
    # A linked backend is named inside libggml. The others are loadable, and ggml picks among them.
    names = ggml.read_bytes()
    unversioned = (p for p in sorted(folder.glob(f"libggml-*{suffix}")) if p.stem == f"lib{library_name(p)}")
    linked = [p for p in unversioned if p != base and f"{p.stem}.".encode() in names]
    return (base, *linked, ggml, llama)


def _includes(roots: list[Path]) -> tuple[Path, ...] | None:
    for root in roots:
        folders = [root, root / "include", root / "ggml/include", root.parent / "ggml/include"]
        homes = [next((f for f in folders if (f / name).is_file()), None) for name in ("llama.h", "ggml.h")]
        if homes[0] and homes[1]:
            return tuple(dict.fromkeys((homes[0], homes[1])))
    return None


def refuse_unsupported(root: Path) -> None:
    """Told from the headers, so that nobody waits for a build that cannot be loaded."""
    headers = (folder / "ggml-backend.h" for folder in _includes([root]) or ())
    if any(path.is_file() and b"ggml_backend_dev_count" not in path.read_bytes() for path in headers):
        raise PplregError(
            f"{root} is not supported: its ggml has no registry of devices, through which pplreg chooses a "
            "backend and sees where each op runs. That is so of ik_llama.cpp, and of llama.cpp before "
            "October 2024. Name a later llama.cpp, or use that project's own llama-perplexity."
        )


def _installed_version(prefixes: list[Path]) -> dict[str, str]:
    for prefix in prefixes:
        for config in prefix.glob("lib*/cmake/llama/llama-config.cmake"):
            return dict(re.findall(r"set\(LLAMA_(BUILD_COMMIT|VERSION) +([\w.-]+)\)", config.read_text()))
    return {}


def inspect(name: str, built: Path, sources: Sources | None, headers: Path | None = None) -> Build:
    source = sources.checkout if sources else None
    refuse_unsupported(headers or source or built)
    if not (llama := _libllama(built)):
        if any(any(built.glob(f"{place}/libllama.a")) for place in ("src", "lib", "lib64")):
            raise PplregError(
                f"{built} is a static build, which cannot be loaded. Configure it with "
                "-DBUILD_SHARED_LIBS=ON, or pass --build to have a shared copy built outside your tree."
            )
        raise PplregError(
            f"no libllama.so or libllama.dylib in {built}. Name a llama.cpp checkout, its build folder "
            "or an install prefix; if the build is unfinished, finish it or pass --build."
        )
    folder = llama.parent
    prefixes = [built, folder.parent]
    includes = _includes([headers] if headers else [sources.tree] if sources else prefixes)
    if includes is None:
        raise HeadersMissing(
            f"no llama.h and ggml.h in {headers or source or built}. Struct layouts come from the build's "
            "own headers: pass --headers with the checkout or include folder that it was built from."
        )
    homes = (folder, folder.parent / "bin", folder.parent / "lib/ggml")
    backend_folder = next((home for home in homes if any(home.glob("libggml-cpu*"))), folder)
    installed = _installed_version(prefixes)
    commit, dirty, branch = installed.get("BUILD_COMMIT"), None, None
    if sources and sources.commit:
        commit, dirty, branch = sources.commit, bool(sources.edited), sources.branch
    version, cmake = installed.get("VERSION"), cmake_build(built)
    return Build(
        name, _libraries(llama), backend_folder, includes, sources, commit, dirty, version, branch, cmake
    )


def pinned() -> str:
    """The requirement, which only pyproject.toml states."""
    from importlib.metadata import requires

    return next(each for each in requires("pplreg") or () if each.startswith("llama-cpp-python"))


def bundled(headers: Path | None = None) -> Build:
    """The engine in llama-cpp-python, whose wheel installs the headers beside the package."""
    spec = importlib.util.find_spec("llama_cpp")
    if spec is None or spec.origin is None:
        raise PplregError(f"llama-cpp-python is not installed. Run `pip install {pinned()}`.")
    package = Path(spec.origin).parent
    found = inspect(BUNDLED, package, None, headers or package.parent / "include")
    version = re.search(r'__version__ = "(.+)"', Path(spec.origin).read_text())
    return Build(
        BUNDLED,
        found.libraries,
        found.backend_folder,
        found.includes,
        commit=_installed_version([package.parent]).get("BUILD_COMMIT"),
        version=f"llama-cpp-python {version[1] if version else 'of unknown version'}",
    )


def cuda_homes(build: Build) -> list[Path]:
    """Where parts of CUDA may be: beside nvcc, or in NVIDIA's Python packages."""
    built_with = (
        cmake_cache(build.cmake.folder).get("CMAKE_CUDA_COMPILER", ("", ""))[1] if build.cmake else ""
    )
    homes = [Path(nvcc).resolve().parents[1] for nvcc in (built_with, shutil.which("nvcc")) if nvcc]
    homes += [Path(home) for home in (os.environ.get("CUDA_HOME"), "/usr/local/cuda") if home]
    packages = (path for folder in site.getsitepackages() for path in sorted(Path(folder).glob("nvidia/cu*")))
    return [*homes, *(home / "extras/CUPTI" for home in homes), *packages]
