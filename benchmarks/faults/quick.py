"""The edit loop on the CPU: how soon `check --quick` answers, and whether it still catches the real bugs."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import pplreg
from benchmarks.faults.edits import edited, replaced
from benchmarks.faults.engines import pinned_source
from benchmarks.faults.planting import CPU, OPS, Bug, as_an_edit
from pplreg.core.result import FAIL, Result
from pplreg.store.files import cache_dir

_MOST_SECONDS = 15  # from the compiler's end
# Each is harmless but moves bits. The number in its idle part makes it an edit that no cache has seen.
_EDITS = {
    "Q8_0's dot product": (
        f"{CPU}/arch/x86/quants.c",
        "void ggml_vec_dot_q8_0_q8_0(",
        "_mm256_fmadd_ps( d, q, acc )",
        "((void) {}, _mm256_fmadd_ps( d, q, _mm256_mul_ps(acc, _mm256_set1_ps(1 + 0x1p-23f)) ))",
    ),
    "RMS norm": (
        OPS,
        "static void ggml_compute_forward_rms_norm_f32(",
        "1.0f/sqrtf(mean + eps)",
        "((void) {}, sqrtf(1.0f/(mean + eps)))",
    ),
}


def _check(files: Mapping[str, str]) -> tuple[Result, float]:
    """With the seconds from the newest library that the build linked to the end of the process."""
    with edited(files, "cpu") as engine, tempfile.TemporaryDirectory() as folder:
        flags = [
            "--engine",
            str(engine),
            "--against",
            "master",
            "--backend",
            "cpu",
            "--json",
            f"{folder}/r.json",
        ]
        started = time.time()
        subprocess.run(
            [sys.executable, "-m", "pplreg", "check", "--quick", *flags], stdout=subprocess.DEVNULL
        )
        ended, libraries = time.time(), cache_dir("builds").glob("objects-*/bin/lib*")
        linked = max(path.stat().st_mtime for path in libraries)
        return pplreg.load(Path(folder, "r.json")), ended - max(linked, started)  # it may link nothing


def _size(result: Result) -> str:
    return f"{len(result.planned or result.cases)} cases" if result.partial else "the whole suite"


def report_time() -> bool:
    """Only the second edit counts, as the first may have to trace the base and run its cases."""
    met = []
    for title, (file, function, old, new) in _EDITS.items():
        for which in ("first", "second"):
            result, seconds = _check(replaced(file, old, new.format(time.time_ns()), function))
            print(
                f"{title}, {which} edit: exit {result.exit_code}, {_size(result)}, {seconds:.1f} s",
                flush=True,
            )
            met.append(bool(result) and (which == "first" or seconds <= _MOST_SECONDS))
    print(f"the target for a second edit is {_MOST_SECONDS} s from the compiler's end")
    return all(met)


def report_bugs(bugs: Sequence[Bug]) -> bool:
    print("\ncheck --quick, with each bug as the branch's edit")
    caught = 0
    for bug in bugs:
        result, seconds = _check(as_an_edit(pinned_source(), bug))
        failed = next((f"{case.id} is {case.verdict}" for case in result.cases if case.exit_code == FAIL), "")
        caught += bool(failed)
        outcome = "caught" if failed else "MISSED"
        print(f"{bug.name:30}{outcome:8}{_size(result):17}{seconds:4.0f} s  {failed}", flush=True)
    print(f"--quick caught {caught} of {len(bugs)}")
    return caught == len(bugs)
