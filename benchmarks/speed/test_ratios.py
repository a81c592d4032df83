"""Whether `pplreg speed` can be believed: against itself, on a planted slowdown, and beside llama-bench."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import pplreg
from pplreg.commands.variance import busy_processes
from pplreg.engine import native

MODEL = "generated://llama?width=1024&hidden=4096&layers=2"
RUN = {"quantize": "Q4_0", "ctx_size": 128}


@pytest.fixture
def timed(runner):
    options = runner.options

    def run(engine=options.engine, **more):
        builds = {"engine": engine, "against": options.engine, "headers": options.headers}
        return pplreg.speed(MODEL, backend=options.backend, **builds, **RUN, **more)

    return run


@pytest.fixture
def slower(runner, tmp_path):
    build, folder = runner.engines.tested.build, tmp_path / "lib"
    shutil.copytree(build.libraries[-1].parent, folder)
    for include in build.includes:
        shutil.copytree(include, tmp_path / "include", dirs_exist_ok=True)
    flags = ["-shared", "-fPIC", f"-I{tmp_path}/include", "-Wl,--no-as-needed,-rpath,$ORIGIN", "-ldl"]
    files = [
        Path(__file__).with_name("slower.c"),
        folder / "libggml-base.so.1",
        "-o",
        folder / "libggml-base.so",
    ]
    subprocess.run([*native.compiler(), *flags, *files], check=True)
    return tmp_path


def test_a_build_against_itself_on_a_busy_machine(timed, target):
    with busy_processes(1):
        results = [timed(duration=5) for _ in range(20)]
    inside = sum(all(each.low <= 1 <= each.high for each in result.speeds) for result in results)
    target(
        f"a build against itself: inside all its intervals in {inside} of 20 runs, target 18", inside >= 18
    )


def test_a_planted_slowdown(timed, slower, target):
    result = timed(slower, duration=30, max_slowdown=5)
    figures = ", ".join(
        f"{each.regime} {each.ratio:.3f} ({each.low:.3f} to {each.high:.3f})" for each in result.speeds
    )
    target(
        f"a slowdown to 0.909: {figures}",
        result.exit_code == 1 and all(each.high < 1 for each in result.speeds),
    )


def test_beside_llama_bench(runner, gpu, timed, slower, target):
    folder = runner.engines.tested.build.libraries[-1].parent
    model = runner.models.get(MODEL, RUN["quantize"]).path

    def rates(**variables):
        command = [folder / "llama-bench", "-m", model, "-p", "128", "-n", "128", "-r", "50", "-o", "json"]
        variables["LD_LIBRARY_PATH"] = f"{folder}:{os.environ.get('LD_LIBRARY_PATH', '')}"
        output = subprocess.check_output(command, env=os.environ | variables)
        return np.array([np.median(row["samples_ts"]) for row in json.loads(output)])

    rounds = [rates(LD_PRELOAD=f"{slower}/lib/libggml-base.so") / rates() for _ in range(5)]
    print("llama-bench's ratios in each round:", np.round(rounds, 3).tolist())
    theirs = np.median(rounds, axis=0).tolist()
    ours = [each.ratio for each in timed(slower, duration=20).speeds if each.regime != "small batches"]
    told = ", ".join(f"{own:.3f} beside {other:.3f}" for own, other in zip(ours, theirs, strict=True))
    target(
        f"ratios beside llama-bench's, for a prompt and generation: {told}",
        ours == pytest.approx(theirs, abs=0.02),
    )
