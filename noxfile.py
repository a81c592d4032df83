"""The gate, its commands, the tests and the benchmarks. `nox -l` lists them; arguments go after `--`."""

import argparse
import contextlib
import hashlib
import os
import platform
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import nox
from nox.command import CommandFailed
from platformdirs import user_cache_path

nox.options.sessions = ["perplexity"]
nox.options.default_venv_backend = "venv"
nox.options.reuse_venv = "yes"

ROOT = Path(__file__).parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
ENGINE = next(name for name in PROJECT["dependencies"] if name.startswith("llama-cpp-python"))
GPU_BACKENDS = runpy.run_path(str(ROOT / "pplreg/core/backends.py"))["GPU_BACKENDS"]
# Packages are installed without bytecode, as little of pandas and datasets is ever imported. What is imported
# must be kept, or each of the engine's many processes would compile it again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def wanted_backend(arguments: list[str]) -> str:
    """The backend to build. Beside --engine, the bundled engine only quantizes, which needs no GPU."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--backend", type=str.lower, default="auto")
    parser.add_argument("--engine", default=os.environ.get("PPLREG_ENGINE"))
    parser.add_argument("--against")
    asked = parser.parse_known_args(arguments)[0]
    if asked.engine and "bundled" not in (asked.engine, asked.against):
        return "cpu"
    if asked.backend != "auto":
        return str(asked.backend)
    if sys.platform == "darwin" and platform.machine() == "arm64":
        return "metal"
    return "cuda" if shutil.which("nvcc") and shutil.which("nvidia-smi") else "cpu"


def cuda_architectures() -> list[str]:
    """Without GGML_NATIVE, llama.cpp would compile for eight or more. Naming them also keys the wheel."""
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True).stdout if shutil.which(query[0]) else ""
    found = sorted({f"{major}{minor}-real" for major, minor in re.findall(r"(?m)^(\d+)\.(\d)$", answer)})
    return [f"-DCMAKE_CUDA_ARCHITECTURES={';'.join(found)}"] if found else []


def cmake_arguments(backend: str) -> list[str]:
    cpu = Path("/proc/cpuinfo")
    # Plain AVX2 makes nearly every x86 machine one platform, with one set of baselines and one wheel.
    portable = ["-DGGML_NATIVE=OFF"] if cpu.exists() and " avx2" in cpu.read_text() else []
    gpu = [GPU_BACKENDS[backend].cmake_option] if backend in GPU_BACKENDS else []
    gpu += cuda_architectures() if backend == "cuda" else []
    return ["-DLLAVA_BUILD=OFF", *portable, *gpu, *shlex.split(os.environ.get("CMAKE_ARGS", ""))]


def engine_wheel(session: nox.Session) -> Path:
    """Compiled once for each set of options. pip's own cache ignores them, and could return a CPU wheel."""
    backend = wanted_backend(session.posargs)
    options = cmake_arguments(backend)
    key = hashlib.sha256(repr((ENGINE, options, sys.platform, platform.machine())).encode()).hexdigest()[:16]
    wheels = (
        Path(os.environ.get("PPLREG_CACHE") or user_cache_path("pplreg")).expanduser().absolute() / "wheels"
    )
    if not (wheels / key).exists():
        slow = backend in GPU_BACKENDS and GPU_BACKENDS[backend].slow_to_compile
        wait = "10 minutes or more" if slow else "about 5 minutes on two cores"
        session.warn(
            f"Compiling llama.cpp for {backend}. This takes {wait}, once; the result is kept in {wheels}"
        )
        wheels.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=wheels) as scratch:
            # llama-cpp-python forces llama.cpp's `common` library on; only a plain variable overrides that.
            (lean := Path(scratch) / "lean.cmake").write_text("set(LLAMA_BUILD_COMMON OFF)\n")
            env = {
                "CMAKE_ARGS": shlex.join(options),
                "SKBUILD_CMAKE_DEFINE": f"CMAKE_PROJECT_llama.cpp_INCLUDE={lean}",
                "CMAKE_BUILD_PARALLEL_LEVEL": os.environ.get(
                    "CMAKE_BUILD_PARALLEL_LEVEL", str(os.cpu_count())
                ),
            }
            flags = [
                "--no-deps",
                "--no-cache-dir",
                "--no-binary=llama-cpp-python",
                f"--wheel-dir={scratch}/wheel",
            ]
            try:
                session.run("python", "-m", "pip", "wheel", *flags, ENGINE, env=env, silent=True)
            except CommandFailed:
                session.warn(
                    f"llama.cpp did not compile for {backend}. Check its toolkit, or pass -- --backend cpu"
                )
                raise SystemExit(125) from None
            if not (wheels / key).exists():
                Path(scratch, "wheel").rename(wheels / key)
    return next((wheels / key).glob("*.whl"))


def install(session: nox.Session, *extras: str) -> None:
    wheel = engine_wheel(session)
    marker = Path(session.virtualenv.location) / "pplreg-installed"
    state = repr((wheel, ROOT, PROJECT, extras))
    if not marker.exists() or marker.read_text(encoding="utf-8") != state:
        marker.unlink(missing_ok=True)
        session.install("--force-reinstall", "--no-deps", str(wheel))
        session.install("--no-compile", "--editable", f".[{','.join(extras)}]" if extras else ".")
        marker.write_text(state, encoding="utf-8")


def run_pplreg(session: nox.Session, command: str) -> None:
    install(session)
    # nox would turn 2 and 125 into 1, and `git bisect run` tells them apart.
    with subprocess.Popen([Path(session.bin) / "pplreg", command, *session.posargs]) as process:
        while process.returncode is None:
            with contextlib.suppress(KeyboardInterrupt):  # pplreg gets it too, and saves what has finished
                process.wait()
    if process.returncode:
        raise SystemExit(process.returncode)


@nox.session
def perplexity(session: nox.Session) -> None:
    """The gate: `pplreg check`."""
    run_pplreg(session, "check")


@nox.session
def refresh(session: nox.Session) -> None:
    """Record baselines: `pplreg refresh`."""
    run_pplreg(session, "refresh")


@nox.session
def variance(session: nox.Session) -> None:
    """Hunt races and hangs: `pplreg variance`."""
    run_pplreg(session, "variance")


@nox.session
def locate(session: nox.Session) -> None:
    """Name the op at fault: `pplreg locate`."""
    run_pplreg(session, "locate")


@nox.session
def explore(session: nox.Session) -> None:
    """Search for a failing case: `pplreg explore`."""
    run_pplreg(session, "explore")


@nox.session
def speed(session: nox.Session) -> None:
    """Time two builds: `pplreg speed`."""
    run_pplreg(session, "speed")


@nox.session
def tests(session: nox.Session) -> None:
    """pplreg's own tests. `-- -m real_models` runs those that download models."""
    install(session, "test")
    session.run("pytest", "--numprocesses=auto", "--maxprocesses=4", "--dist=worksteal", *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    """ruff on all code; strict mypy and the layers on the source. It needs no engine."""
    needs = [name for name in PROJECT["dependencies"] if name != ENGINE]
    session.install("--no-compile", *needs, *PROJECT["optional-dependencies"]["lint"])
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    session.run("lint-imports", "--no-cache")


@nox.session
def faults(session: nox.Session) -> None:
    """Plant faults, real bugs and harmless changes in llama.cpp, and score the gate on them."""
    install(session, "build")
    session.run("python", "-m", "benchmarks.faults", *session.posargs)


@nox.session
def reach(session: nox.Session) -> None:
    """Measure which kernels the zoo's cases run, and pick the suites again."""
    install(session, "build")
    session.run("python", "-m", "benchmarks.reach", *session.posargs)


@nox.session
def follow(session: nox.Session) -> None:
    """After the engine's version has changed in pyproject.toml: judge it, and record its baselines."""
    install(session, "build")
    suite = ["--suite", "full", *session.posargs]
    # A new release may rightly fail the old baselines. `refresh` still refuses a failure that is its own.
    session.run("pplreg", "check", *suite, "--markdown", ".nox/follow.md", success_codes=[0, 1, 125])
    for corpus in ([], ["-f", "sample"]):
        session.run("pplreg", "refresh", "--strict", *suite, *corpus)
    session.run("python", "-m", "benchmarks.reach", "docs")


@nox.session
def bench(session: nox.Session) -> None:
    """Time pplreg beside llama-perplexity, its own last release, and decoding alone."""
    install(session, "test", "build")
    session.run("pytest", "benchmarks/speed", *session.posargs)
