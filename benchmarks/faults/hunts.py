"""Runs `locate` and `variance` on planted changes, as a user would: through the command line."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.faults import gate
from benchmarks.faults.planting import Change
from pplreg.core.result import Result, Verdict
from pplreg.store.results import load_result

SMALL_CASE = "head128-f16"
LOCATE_SECONDS = 120
# Harmless changes to ops that come early in every layer, so that they could take the blame.
BESIDE = ("rms-norm-order", "matmul-order", "libm-exp")
# What `variance` must find: the verdict, and the pattern where there is one.
ERRATIC = {
    "rare-corruption": (Verdict.NONDETERMINISTIC, "race"),
    "rare-hang": (Verdict.HUNG, None),
    "first-pass": (Verdict.NONDETERMINISTIC, "first-pass"),
    "per-process": (Verdict.NONDETERMINISTIC, "per-process"),
    "state-leak": (Verdict.NONDETERMINISTIC, "state-leak"),
}
# Only a quantized matmul swallows a NaN.
_CASES = {"swallowed-nan": "head128-q4_k_m"}


def _pplreg(planted: Sequence[str], *arguments: str | Path) -> tuple[Result, float]:
    with tempfile.TemporaryDirectory() as folder:
        output, started = Path(folder) / "result.json", time.monotonic()
        command = [sys.executable, "-m", "pplreg", *arguments, "--backend", "cpu", "--json", output]
        subprocess.run(command, env=os.environ | {"PLANTED": ",".join(planted)}, capture_output=True)
        return load_result(output), time.monotonic() - started


def locate(change: Change, engine: Path, beside: Sequence[str]) -> tuple[str, bool, float]:
    """The op ranked first, whether that is right and in time, and the seconds taken."""
    recorded = gate.baselines(engine)
    erratic = [_CASES.get(change.name, SMALL_CASE)]
    failing = erratic if change.kind == "erratic" else gate.score(change, engine, recorded, True).failing
    case = ["-k", failing[0]] if failing else []  # the first that `check` reports
    options = ["--engine", engine, "--baselines", recorded]
    result, seconds = _pplreg([change.name, *beside], "locate", *case, *map(str, options))
    first = result.culprits[0].op if result.culprits else "none"
    return first, first in change.ops and seconds <= LOCATE_SECONDS, seconds


def variance(name: str, engine: Path) -> tuple[str, bool]:
    """What `variance --runs 100` reports, and whether that is what was planted."""
    result, seconds = _pplreg([name], "variance", "-k", SMALL_CASE, "--runs", "100", "--engine", engine)
    (case,) = result.cases
    pattern = case.reruns.pattern if case.reruns else None
    found = ", ".join(filter(None, (case.verdict, pattern)))
    return f"{found}: {case.evidence[0]} ({seconds:.0f} s)", (case.verdict, pattern) == ERRATIC[name]
