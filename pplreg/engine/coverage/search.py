"""Sorts the edited files by how their code can be seen to run, and gathers the kernels to look for."""

import os
import shutil
import site
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from pplreg.core.backends import GPU_BACKENDS
from pplreg.core.errors import PplregError
from pplreg.engine import native
from pplreg.engine.build.discovery import Build, cmake_cache, library_name
from pplreg.engine.coverage import callers, compiled
from pplreg.engine.coverage.diff import Edit
from pplreg.engine.coverage.host import HostCode
from pplreg.engine.coverage.sought import Sought, obstructed
from pplreg.engine.engine import Engine

_HOST_SUFFIXES = (".c", ".cc", ".cpp", ".h", ".hpp", ".inc", ".m", ".mm")
_SHARED_WITH_DEVICES = ("ggml/src/ggml-common.h", "ggml/src/ggml-metal/ggml-metal-impl.h")


def _library(build: Build, name: str) -> Path | None:
    return next((path for path in build.all_libraries() if library_name(path) == name), None)


def _toolkits(build: Build) -> list[Path]:
    """Where parts of CUDA may be: beside nvcc, or in NVIDIA's Python packages."""
    built_with = (
        cmake_cache(build.cmake.folder).get("CMAKE_CUDA_COMPILER", ("", ""))[1] if build.cmake else ""
    )
    homes = [Path(nvcc).resolve().parents[1] for nvcc in (built_with, shutil.which("nvcc")) if nvcc]
    homes += [Path(home) for home in (os.environ.get("CUDA_HOME"), "/usr/local/cuda") if home]
    packages = (path for folder in site.getsitepackages() for path in sorted(Path(folder).glob("nvidia/cu*")))
    return [*homes, *(home / "extras/CUPTI" for home in homes), *packages]


class Search:
    """`sought` are the changed kernels. `build`, loaded with `tracers`, reports their signs as they run."""

    def __init__(self, tested: Engine, against: Engine | None, base: Path, scratch: Path) -> None:
        assert tested.build.source is not None
        self._tested, self._against, self._tree = tested, against, tested.build.source
        self._host = HostCode(tested.build, tested.inventory.libraries, base, scratch)
        self._own = GPU_BACKENDS[tested.backend].sources if tested.backend in GPU_BACKENDS else None
        self.sought: list[Sought] = []
        self.build, self.tracers = tested.build, list[Path]()

    def _absence(self, edit: Edit) -> str | None:
        if edit.backend in (None, "cpu", self._own):
            return None
        names = {
            edit.backend,
            *(each.library for each in GPU_BACKENDS.values() if each.sources == edit.backend),
        }
        if not any(_library(self._tested.build, f"ggml-{name}") for name in names):
            return f"this build has no {edit.backend} backend"
        is_gpu = edit.backend in {each.sources for each in GPU_BACKENDS.values()}
        return f"this run is on {self._tested.backend}, not on {edit.backend}" if is_gpu else None

    def _pair(self, name: str) -> tuple[Path, Path] | None:
        old = self._against and _library(self._against.build, name)
        new = _library(self._tested.build, name)
        return (old, new) if old and new else None

    def _cuda(self, edits: Sequence[Edit]) -> list[Sought]:
        homes = _toolkits(self._tested.build)
        cuobjdump = shutil.which("cuobjdump", path=os.pathsep.join(str(home / "bin") for home in homes))
        if cuobjdump and (pair := self._pair("ggml-cuda")):
            sought = compiled.changed_cuda_kernels(*pair, Path(cuobjdump), self._tree)
        else:
            sought = callers.cuda_kernels(self._tree, edits)
        try:
            self.tracers += [native.compile_cuda_tracer(homes)] if sought else []
        except PplregError as error:
            return [Sought(each.name, each.file, obstacle="unseen", remark=str(error)) for each in sought]
        return sought

    def _vulkan(self, _: Sequence[Edit]) -> list[Sought]:
        if sys.platform != "linux" or not (pair := self._pair("ggml-vulkan")):
            raise PplregError("Vulkan's shaders are traced only on Linux, and with --against")
        self.tracers.append(tracer := native.compile_vulkan_tracer())
        return compiled.changed_shaders(*pair, tracer)

    def _on_device(self, edits: Sequence[Edit]) -> list[Sought]:
        ways: dict[str, Callable[[Sequence[Edit]], list[Sought]]] = {
            "cuda": self._cuda,
            "vulkan": self._vulkan,
            "metal": lambda some: callers.metal_kernels(self._tree, some),
        }
        if self._tested.backend not in ways:
            raise PplregError(f"pplreg cannot see which kernels {self._tested.backend} runs")
        if sought := ways[self._tested.backend](edits):
            return sought
        raise PplregError("no kernel's code follows from it, and tables of constants are not compared")

    def _on_host(self, edits: Sequence[Edit]) -> list[Sought]:
        sought = self._host.find(edits)
        self.build, tracers = self._host.traced()
        self.tracers += tracers
        return sought

    def _add(self, edits: Sequence[Edit], find: Callable[[Sequence[Edit]], list[Sought]]) -> None:
        try:
            self.sought += find(edits) if edits else []
        except (PplregError, OSError) as error:
            self.sought += [each for edit in edits for each in obstructed(edit, "unseen", str(error))]

    def _split_cuda(self, edit: Edit) -> tuple[Edit | None, Edit | None]:
        """Its edits to host code, and to device code."""
        on_host = [t for t in edit.touches if callers.is_host_function(edit.new.definition_at(t.number))]
        host, device = edit.only(on_host), edit.only([t for t in edit.touches if t not in on_host])
        if host and not (edit.path.endswith(".cu") and self._tested.backend == "cuda"):
            self.sought += obstructed(host, "unseen", "host code is traced only in CUDA's own .cu files")
            return None, device
        return host, device

    def run(self, edits: Sequence[Edit]) -> None:
        sorted_out: list[tuple[Edit | None, Edit | None]] = []
        for edit in (edit for edit in edits if edit.is_kernel_code or edit.is_build_script):
            if absence := self._absence(edit):
                self.sought += obstructed(edit, "not-built", absence) if edit.is_kernel_code else []
            elif edit.is_build_script:
                remark = "what a build script changes is not traced"
                self.sought.append(Sought(edit.path, edit.path, obstacle="unseen", remark=remark))
            elif edit.path.endswith((".cu", ".cuh")):
                sorted_out.append(self._split_cuda(edit))
            elif edit.path.endswith(_HOST_SUFFIXES) and not any(
                x in edit.path for x in ("shaders/", "kernels/")
            ):
                sorted_out.append((edit, edit if self._own and edit.path in _SHARED_WITH_DEVICES else None))
            elif edit.backend == self._own:
                sorted_out.append((None, edit))
            else:
                self.sought += obstructed(edit, "unseen", "only C and C++ are traced on the CPU")
        self._add([host for host, _ in sorted_out if host], self._on_host)
        self._add([device for _, device in sorted_out if device], self._on_device)
