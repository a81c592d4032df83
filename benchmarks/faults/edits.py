"""Edits a checkout of the pinned engine as a contributor would, and reads what `check` says has run."""

import os
import shutil
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import pplreg
from benchmarks.faults.engines import pinned_source
from benchmarks.faults.planting import CPU, CUDA, OPS
from pplreg.core.backends import GPU_BACKENDS
from pplreg.core.changes import Changes, KernelState
from pplreg.core.result import Result
from pplreg.report import changed_code, figures
from pplreg.store.files import cache_dir, made_once

_MOST_TIME_ON_COVERAGE = 1 / 3  # of the rest of a check


class Trial(NamedTuple):
    title: str
    file: str
    old: str  # its first occurrence is replaced
    new: str
    exit_code: int
    kernel: str  # part of a name that must be in this state
    state: KernelState
    blamed: str | None = None  # the op to be named first


_THETA = "const float theta_scale = powf(freq_base, -2.0f/n_dims);"
_STRIDE, _ANGLE = "const int32_t stride_x   = dst->op_params[0];", "const float theta_base = pos[i2]*"
_VULKAN, _SWIGLU = "ggml/src/ggml-vulkan", "a / (1.0f + exp(-a)) * b"
_SWIGLU_SHADER = f"{_VULKAN}/vulkan-shaders/swiglu.comp"
_CLAMPED = "const float theta_base = {}*"  # a shifted position is negative, but none is that large
TRIALS = {
    "cpu": (
        Trial("an unreached kernel", OPS, _STRIDE, _STRIDE.replace(";", " + 1;"), 125, "conv_2d", "not-run"),
        Trial(
            "a harmless edit", OPS, _THETA, _THETA.replace("-2.0f/n_dims", "2.0f/-n_dims"), 0, "rope", "ran"
        ),
        Trial(
            "one line more", OPS, _THETA, _THETA.replace("-2.0f/n_dims", "-(2.0f/n_dims)"), 0, "rope", "ran"
        ),
        Trial("a shared header", f"{CPU}/vec.h", "= 0.044715f;", "= 0.044715004f;", 0, "gelu", "ran"),
    ),
    "cuda": (
        Trial(
            "an unreached kernel", f"{CUDA}/conv2d.cu", "acc = 0.0f", "acc = 1.0f", 125, "conv2d", "not-run"
        ),
        Trial(
            "a harmless edit",
            f"{CUDA}/rope.cu",
            _ANGLE,
            _CLAMPED.format("max(pos[i2], -(1 << 30))"),
            0,
            "rope",
            "ran",
        ),
        Trial(
            "one line more",
            f"{CUDA}/rope.cu",
            _ANGLE,
            _CLAMPED.format("min(pos[i2], 1 << 30)"),
            0,
            "rope",
            "ran",
        ),
        Trial("host code", f"{CUDA}/rope.cu", "-2.0f / n_dims", "2.0f / -n_dims", 0, "rope", "ran"),
        Trial("a shared header", f"{CUDA}/unary.cuh", "= 0.044715f;", "= 0.044715004f;", 0, "unary", "ran"),
    ),
    "vulkan": (
        Trial("a harmless shader", _SWIGLU_SHADER, _SWIGLU, "a * b / (1.0f + exp(-a))", 0, "swiglu", "ran"),
        Trial("a faulty shader", _SWIGLU_SHADER, "exp(-a)", "exp(-1.02f * a)", 1, "swiglu", "ran", "SWIGLU"),
        Trial(
            "a faulty dispatch",
            f"{_VULKAN}/ggml-vulkan.cpp",
            _THETA,
            _THETA.replace("/n_dims", "/(n_dims + 1)"),
            1,
            "rope",
            "ran",
            "ROPE",
        ),
    ),
}


def checkout() -> Path:
    def create(target: Path) -> None:
        shutil.copytree(pinned_source(), target)
        identity = ["-c", "user.name=pplreg", "-c", "user.email=pplreg@example.invalid"]
        for words in (
            ["init", "-b", "master"],
            ["add", "--all"],
            [*identity, "commit", "-m", "The pinned engine"],
        ):
            subprocess.run(["git", "-C", target, *words], check=True, capture_output=True)

    return made_once(cache_dir("faults") / "checkout", create)


@contextmanager
def edited(files: Mapping[str, str], backend: str) -> Iterator[Path]:
    """The checkout, with these texts in place of its own."""
    root, given = checkout(), os.environ.get("CMAKE_ARGS", "")
    originals = {file: (root / file).read_text() for file in files}
    gpu = GPU_BACKENDS[backend].cmake_option if backend in GPU_BACKENDS else ""
    os.environ["CMAKE_ARGS"] = f"-DGGML_NATIVE=OFF {gpu} {given}"
    try:
        for file, text in files.items():
            (root / file).write_text(text)
        yield root
    finally:
        os.environ["CMAKE_ARGS"] = given
        for file, text in originals.items():
            (root / file).write_text(text)


def replaced(file: str, old: str, new: str, after: str = "") -> dict[str, str]:
    """Its first occurrence behind `after`."""
    text = (checkout() / file).read_text()
    at = text.index(old, text.index(after))
    return {file: text[:at] + new + text[at + len(old) :]}


def _is_as_expected(trial: Trial, changes: Changes, result: Result) -> bool:
    named = any(trial.kernel in kernel.name for kernel in changes.in_state(trial.state))
    blamed = next((culprit.op for culprit in result.culprits), None)
    return named and (result.exit_code, blamed) == (trial.exit_code, trial.blamed)


def report(backend: str, select: Sequence[str] = ()) -> bool:
    met = []
    for trial in TRIALS[backend]:
        with edited(replaced(trial.file, trial.old, trial.new), backend) as engine:
            started = time.monotonic()
            result = pplreg.check(engine=engine, against="master", backend=backend, select=select)
            seconds = time.monotonic() - started
        if not (changes := result.changes):
            raise SystemExit(pplreg.render(result))
        share = changes.seconds / (seconds - changes.seconds)
        met.append(_is_as_expected(trial, changes, result))
        met.append(trial.title != "one line more" or share <= _MOST_TIME_ON_COVERAGE)
        print(f"\n{trial.title}: exit {result.exit_code}, {'right' if all(met[-2:]) else 'MISSED'}")
        print(f"  {seconds:.0f} s, of which {changes.seconds:.0f} s on coverage: {share:.0%} more")
        lines = [figures.tally(result), *changed_code.lines(changes)]
        lines += [f"named: {culprit.op}" for culprit in result.culprits]
        print("\n".join(f"  {line}" for line in lines))
    return all(met)
