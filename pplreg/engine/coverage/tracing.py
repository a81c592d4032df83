"""Sorts the edited files by how their code can be seen to run, and gathers the kernels to look for."""

import os
import re
import shutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from pplreg.core.backends import GPU_BACKENDS, backend_named
from pplreg.core.errors import PplregError
from pplreg.engine import native
from pplreg.engine.build import trees
from pplreg.engine.build.discovery import Build, cuda_homes, library_name
from pplreg.engine.coverage import callers, compiled, scripts
from pplreg.engine.coverage.diff import Edit
from pplreg.engine.coverage.host import MOST_UNITS, NO_ASSEMBLY, HostCode
from pplreg.engine.coverage.sought import Sought, Traced, obstructed
from pplreg.engine.engine import Engine
from pplreg.store.files import key_of

_HOST_SUFFIXES = (".c", ".cc", ".cpp", ".h", ".hpp", ".inc", ".m", ".mm")
_CODE = re.compile(f"^({'|'.join(trees.ENGINE_FOLDERS)})/")
_SHARED_WITH_DEVICES = ("ggml/src/ggml-common.h", "ggml/src/ggml-metal/ggml-metal-impl.h")


def _library(build: Build, name: str) -> Path | None:
    return next((path for path in build.all_libraries() if library_name(path) == name), None)


class TracePlan:
    """`sought` are the changed kernels, and `traced` reports their signs as they run."""

    def __init__(self, tested: Engine, against: Engine | None, base: Path, scratch: Path) -> None:
        assert tested.build.sources is not None
        self._tested, self._against, self.tree = tested, against, tested.build.sources.tree
        self._base, self._scratch = base, scratch
        self._host = HostCode(tested.build, tested.inventory.libraries, base, scratch)
        self._own = GPU_BACKENDS[tested.backend].sources if tested.backend in GPU_BACKENDS else None
        self._recompiled: scripts.Recompiled = {}
        self.sought: list[Sought] = []
        self._on_the_host, self._device_tracers = Traced(tested.build), list[Path]()

    @property
    def traced(self) -> Traced:
        return replace(self._on_the_host, tracers=[*self._on_the_host.tracers, *self._device_tracers])

    def traced_base(self) -> tuple[str, Callable[[], Traced]] | None:
        """A key to the base's code, and a way to trace it under the `symbols` of all that is sought."""
        if self._recompiled or not all(each.symbols for each in self.sought if each.signs):
            return None
        if against := self._against if self._device_tracers else None:
            device = Traced(against.build, self._device_tracers)
            return None if self._on_the_host.tracers else (against.contents.fingerprint, lambda: device)
        chosen = self._host.changed_libraries()
        if len(chosen) > MOST_UNITS or any(unit.file.suffix in NO_ASSEMBLY for unit in chosen):
            return None
        key = key_of(trees.content(self._base, _CODE), [(unit.file, unit.flags) for unit in chosen])
        return key, partial(self._host.traced_base, chosen)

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
        homes = cuda_homes(self._tested.build)
        cuobjdump = shutil.which("cuobjdump", path=os.pathsep.join(str(home / "bin") for home in homes))
        if cuobjdump and (pair := self._pair("ggml-cuda")):
            sought = compiled.changed_cuda_kernels(*pair, Path(cuobjdump), self.tree)
        else:
            sought = callers.cuda_kernels(self.tree, edits)
        try:
            self._device_tracers += [native.compile_cuda_tracer(homes)] if sought else []
        except PplregError as error:
            return [Sought(each.name, each.file, obstacle="unseen", remark=str(error)) for each in sought]
        return sought

    def _vulkan(self, _: Sequence[Edit]) -> list[Sought]:
        if sys.platform != "linux" or not (pair := self._pair("ggml-vulkan")):
            raise PplregError("Vulkan's shaders are traced only on Linux, and with --against")
        self._device_tracers.append(tracer := native.compile_vulkan_tracer())
        return compiled.changed_shaders(*pair, tracer)

    def _on_device(self, edits: Sequence[Edit]) -> list[Sought]:
        ways: dict[str, Callable[[Sequence[Edit]], list[Sought]]] = {
            "cupti": self._cuda,
            "vulkan-loader": self._vulkan,
            "pipeline-log": lambda some: callers.metal_kernels(
                self.tree, some, self._tested.gpus[0].features
            ),
        }
        if not (tracer := backend_named(self._tested.backend).tracer):
            raise PplregError(f"pplreg cannot see which kernels {self._tested.backend} runs")
        if sought := ways[tracer](edits):
            return sought
        raise PplregError("no kernel's code follows from it, and tables of constants are not compared")

    def _on_host(self, edits: Sequence[Edit]) -> list[Sought]:
        sought = self._host.find([edit for edit in edits if edit.is_kernel_code], self._recompiled)
        self._on_the_host = self._host.traced()
        return sought

    def _add(self, edits: Sequence[Edit], find: Callable[[Sequence[Edit]], list[Sought]]) -> None:
        try:
            self.sought += find(edits) if edits else []
        except (PplregError, OSError) as error:
            self.sought += [each for edit in edits for each in obstructed(edit, "unseen", str(error))]

    def _by_scripts(self, edits: Sequence[Edit]) -> list[Sought]:
        """It notes the units to trace, and returns what cannot be traced."""
        loaded = self._tested.inventory.libraries
        effect = scripts.effect(self._host.cmake(), self.tree, self._base, loaded, self._scratch)
        self._recompiled, path, sought = effect.recompiled, edits[0].path, []
        if effect.missing:
            lacking = " ".join(sorted(effect.missing)[:3])
            remark = f"this build differs from a fresh configure in {lacking}; delete its CMakeCache.txt"
            sought.append(Sought(path, path, obstacle="not-built", remark=remark))
        remark = "a build script changes what it is linked from, which is not traced"
        return sought + [Sought(name, obstacle="unseen", remark=remark) for name in sorted(effect.relinked)]

    def _sort_scripts(self, edits: Sequence[Edit]) -> list[tuple[Edit | None, Edit | None]]:
        """The scripts stand for the host code and for the device code that they have compiled otherwise."""
        self._add(edits, self._by_scripts)
        units, self._recompiled = self._recompiled, {}
        on_device = any(self._own and edit.backend == self._own for edit in edits)  # it may compile shaders
        for unit, old in units.items():
            if unit.file.suffix not in NO_ASSEMBLY:
                self._recompiled[unit] = old
            on_device |= bool(self._own and unit.file.suffix == ".cu")
        return [(edits[0] if self._recompiled else None, edits[0] if on_device else None)] if edits else []

    def _split_cuda(self, edit: Edit) -> tuple[Edit | None, Edit | None]:
        """Its edits to host code, and to device code."""
        on_host = [t for t in edit.touches if callers.is_host_function(edit.new.definition_at(t.number))]
        host, device = edit.only(on_host), edit.only([t for t in edit.touches if t not in on_host])
        if host and not (edit.path.endswith(".cu") and self._tested.backend == "cuda"):
            self.sought += obstructed(host, "unseen", "host code is traced only in CUDA's own .cu files")
            return None, device
        return host, device

    def run(self, edits: Sequence[Edit]) -> None:
        sorted_out = self._sort_scripts([x for x in edits if x.is_build_script and not self._absence(x)])
        for edit in (edit for edit in edits if edit.is_kernel_code):
            if absence := self._absence(edit):
                self.sought += obstructed(edit, "not-built", absence)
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
