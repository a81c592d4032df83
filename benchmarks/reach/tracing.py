"""Sees what an engine runs: the basic blocks of its CPU kernels, or the CUDA kernels that it launches."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from benchmarks.faults.engines import OPTIONS, pinned_source
from pplreg.engine import native
from pplreg.engine.build import discovery
from pplreg.engine.build.discovery import Build
from pplreg.engine.machine import usable_cpus
from pplreg.store.files import cache_dir, key_of, made_once

_MARKS = 1 << 21
_INSTRUMENT = """
cmake_language(DEFER CALL target_compile_options ggml-cpu PRIVATE -fsanitize-coverage=trace-pc)
cmake_language(DEFER CALL target_sources ggml-cpu PRIVATE "{source}")
"""


def traced_cpu_engine() -> Path:
    """The bundled engine, with a CPU backend that marks its basic blocks. It needs GCC 12 or later."""
    source = Path(__file__).with_name("trace_cpu.c")

    def build(prefix: Path) -> None:
        bundled, folder = discovery.bundled(), cache_dir("builds") / "traced"
        (script := folder.with_suffix(".cmake")).write_text(_INSTRUMENT.format(source=source))
        options = [*OPTIONS, f"-DCMAKE_PROJECT_ggml_INCLUDE={script}"]
        subprocess.run(["cmake", "-S", pinned_source(), "-B", folder, *options], check=True)
        subprocess.run(["cmake", "--build", folder, "-t", "ggml-cpu", "-j", str(usable_cpus())], check=True)
        shutil.copytree(bundled.libraries[-1].parent, prefix / "lib")
        shutil.copytree(bundled.includes[0], prefix / "include")
        for library in prefix.glob("lib/libggml-cpu.so*"):
            shutil.copy(folder / "bin/libggml-cpu.so", library)

    return made_once(cache_dir("reach") / f"cpu-{key_of(source.read_text())}", build)


def _cuda_tracer() -> Path:
    source = Path(__file__).with_name("trace_cuda.c")
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    homes = (toolkit, toolkit / "extras/CUPTI")
    flags = [
        flag
        for home in homes
        for flag in (f"-I{home}/include", f"-L{home}/lib64", f"-Wl,-rpath,{home}/lib64")
    ]
    command = [*native.compiler(), "-O2", "-shared", "-fPIC", str(source), *flags, "-lcupti", "-o"]
    path = cache_dir("reach") / f"cuda-{key_of(source.read_text())}.so"
    return made_once(path, lambda target: subprocess.run([*command, target], check=True))


class Tracer:
    """What the processes that are started with its `variables` have run since `clear`."""

    def __init__(self, backend: str, path: Path) -> None:
        self._on_cpu, self._path = backend == "cpu", path
        path.write_bytes(bytes(_MARKS if self._on_cpu else 0))
        self.variables = {"REACH_TRACE": str(path)}
        if not self._on_cpu:
            self.variables["CUDA_INJECTION64_PATH"] = str(_cuda_tracer())

    def clear(self) -> None:
        if self._on_cpu:
            np.memmap(self._path)[:] = 0
        else:
            self._path.write_bytes(b"")

    def seen(self) -> list[str]:
        if self._on_cpu:
            return [f"{block:x}" for block in np.flatnonzero(np.memmap(self._path))]
        return sorted(set(self._path.read_text().split()))


def families(kernels: Iterable[str]) -> dict[str, str]:
    """Each mangled name's family: the kernel's name without its template arguments."""
    names = sorted(kernels)
    plain = subprocess.run(["c++filt"], input="\n".join(names), capture_output=True, text=True, check=True)
    signatures = plain.stdout.replace("(anonymous namespace)::", "").splitlines()
    found = (re.split(r"[<(]", line.removeprefix("void "))[0].rpartition("::")[2] for line in signatures)
    return dict(zip(names, found, strict=True))


def library_kernels(build: Build) -> set[str]:
    """The kernels of ggml itself; cuBLAS launches others."""
    library = next(path for path in build.all_libraries() if "ggml-cuda" in path.name)
    listing = subprocess.run(["cuobjdump", "-res-usage", library], capture_output=True, text=True, check=True)
    return set(re.findall(r"Function (\w+):", listing.stdout))
