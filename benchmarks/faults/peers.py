"""llama.cpp's own tests, run on the same planted build as the gate."""

import os
import subprocess
from pathlib import Path

from benchmarks.faults.engines import PINNED, pinned_source
from pplreg.engine.machine import usable_cpus
from pplreg.store.files import cache_dir, made_once

_SOURCES = {
    "test-backend-ops": (),
    "test-llama-archs": ("common/common.cpp", "common/log.cpp", "common/json.cpp"),
}
NAMES = tuple(_SOURCES)
BY_OP = "test-backend-ops"  # it is given the ops at fault, as the whole of it takes hours on two cores
_DEVICES = {"cpu": "CPU", "cuda": "CUDA0"}


def _program(name: str, libraries: Path) -> Path:
    """Compiled by itself, as CMake would first build the engine again, and all of `common`."""

    def build(target: Path) -> None:
        folders = ("include", "ggml/include", "common", "vendor")
        flags = ["-std=c++17", "-O1", "-ffunction-sections", *(f"-I{folder}" for folder in folders)]
        links = ["-Wl,--gc-sections", f"-L{libraries}", "-lllama", "-lggml", "-lggml-base", "-lggml-cpu"]
        command = ["c++", *flags, f"tests/{name}.cpp", *_SOURCES[name], *links, "-o", str(target)]
        subprocess.run(command, cwd=pinned_source(), check=True)

    return made_once(cache_dir("faults") / f"{name}-{PINNED}", build)


def _reports_a_failure(command: list[str], variables: dict[str, str]) -> bool:
    with subprocess.Popen(
        command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as process:
        if any(b"FAIL" in line for line in process.stdout or ()):
            process.kill()
        return process.wait() != 0


def fails(name: str, engine: Path, backend: str, ops: tuple[str, ...]) -> bool:
    device = ["-b", _DEVICES[backend]]
    if name == BY_OP:
        runs = [[*device, "-o", ",".join(ops), "-j", str(min(usable_cpus(), 8))]]
    else:
        runs = [[*device, "-s", "1"], *([["--kv-shift", "-s", "1"]] if backend == "cpu" else [])]
    libraries = (engine / "bin").resolve()
    search = os.pathsep.join(filter(None, (str(libraries), os.environ.get("LD_LIBRARY_PATH"))))
    program, variables = _program(name, libraries), {**os.environ, "LD_LIBRARY_PATH": search}
    return any(_reports_a_failure([str(program), *run], variables) for run in runs)
