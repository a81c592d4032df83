"""A first run of the default suite on a laptop with many cores and little memory."""

import os
import sys

from benchmarks.speed.processes import run

CORES, MEMORY = 8, 8e9
# pplreg plans for that machine, of whose memory the system has taken a quarter. No process may map more.
LAPTOP = f"""
import resource, runpy
from pplreg.engine import machine
resource.setrlimit(resource.RLIMIT_AS, ({MEMORY:.0f},) * 2)
machine.fast_cores, machine.available_memory = lambda: {CORES}, lambda: {0.75 * MEMORY:.0f}
runpy.run_module("pplreg")
"""


def test_a_first_run_fits_in_8_gb(tmp_path, target):
    variables = os.environ | {"PPLREG_CACHE": str(tmp_path), "OMP_WAIT_POLICY": "passive"}
    peak = run([sys.executable, "-c", LAPTOP, "check"], watch_memory=True, env=variables).peak_bytes
    target(f"all processes of a first run on {CORES} cores: {peak / 1e9:.1f} GB, target 8", peak <= MEMORY)
