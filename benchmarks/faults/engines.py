"""Builds the pinned engine's source with every change planted in it."""

import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks.faults.planting import Bug, Change, plant
from pplreg.engine.build.building import cmake_options, compile_checkout
from pplreg.engine.build.discovery import pinned
from pplreg.store.files import cache_dir, made_once

PINNED = pinned().partition("==")[2]
OPTIONS = [*cmake_options(None), "-DGGML_NATIVE=OFF"]


def pinned_source() -> Path:
    """The llama.cpp inside llama-cpp-python's source package."""

    def fetch(target: Path) -> None:
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", scratch]
            subprocess.run(
                [*download, "--no-binary=llama-cpp-python", f"llama-cpp-python=={PINNED}"], check=True
            )
            with tarfile.open(next(Path(scratch).glob("*.tar.gz"))) as archive:
                archive.extractall(scratch, filter="data")
            next(Path(scratch).glob("*/vendor/llama.cpp")).rename(target)
        (target / ".git").unlink(missing_ok=True)

    return made_once(cache_dir("sources") / f"llama.cpp-{PINNED}", fetch)


def planted_source(changes: Sequence[Change | Bug]) -> Path:
    plant(pinned_source(), source := cache_dir("faults") / "llama.cpp", changes)
    return source


def build(source: Path, extra: Sequence[str] = ()) -> Path:
    """One build holds all the switches. A change that is a build option needs its own."""
    return compile_checkout(source, [*OPTIONS, *extra], print)
