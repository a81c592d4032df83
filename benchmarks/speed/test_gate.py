"""The default suite's time: in turn with the last release, on a first run, and on a busy machine."""

import io
import os
import statistics
import subprocess
import tarfile
from pathlib import Path

import pytest

import pplreg
from benchmarks.speed.processes import PPLREG, run
from pplreg.commands.variance import busy_processes
from pplreg.engine.machine import fast_cores, usable_cpus
from pplreg.engine.worker import Worker
from pplreg.store.cache import size_of
from pplreg.store.files import cache_dir, made_once

RELEASE = "19644eb"
ROOT = Path(__file__).parents[2]
REAL_MODELS = ["-k", "smollm2*", "-k", "distilgpt2*"]


@pytest.fixture(scope="module")
def options(pytestconfig):
    """Without --engine, the bundled one is timed, as `nox -s perplexity` runs it."""
    given = {name: pytestconfig.getoption(name) for name in ("engine", "headers", "backend")}
    return {name: value for name, value in given.items() if value}


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="module")
def check(options, cache):
    flags = [word for name, value in options.items() for word in (f"--{name}", value)]

    def seconds(*more, root=ROOT, cache=cache):
        """`python -m` takes the package from the folder that it starts in, and its processes follow it."""
        variables = os.environ | {"PPLREG_CACHE": str(cache)}
        return run([*PPLREG, "check", *flags, *more], cwd=root, env=variables).seconds

    return seconds


@pytest.fixture(scope="module")
def first_run(check, cache):
    """Its seconds, and the bytes that it leaves. The downloads are kept in the hub's own cache."""
    return check(), size_of(cache)


@pytest.fixture(scope="module")
def rounds(check, first_run, pytestconfig):
    """The median seconds of a later run, and of the release's."""

    def export(target):
        archive = subprocess.check_output(["git", "archive", RELEASE], cwd=ROOT)
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(target, filter="data")

    root = made_once(cache_dir("sources") / f"pplreg-{RELEASE}", export)
    release = {"root": root, "cache": root / "cache"}
    if not release["cache"].exists():
        print(f"the first run of {RELEASE}: {check(**release):.1f} s, {size_of(root / 'cache') / 1e9:.2f} GB")
    times = [(check(), check(**release)) for _ in range(pytestconfig.getoption("rounds"))]
    print(f"each round, beside {RELEASE}:", ", ".join(f"{own:.1f} and {old:.1f} s" for own, old in times))
    return [statistics.median(column) for column in zip(*times, strict=True)]


def decoding_alone(options, cache, monkeypatch):
    """Seconds in the engine's decode calls, one run at a time: on the GPU, and spread over the cores."""
    runs, original = [], Worker.run
    monkeypatch.setenv("PPLREG_CACHE", str(cache))
    monkeypatch.setattr(Worker, "run", lambda *arguments: runs.append(done := original(*arguments)) or done)
    assert pplreg.check(**options, jobs=1)
    cores, on_cpu = fast_cores(), [each for each in runs if each.info.backend == "cpu"]
    on_gpu = sum(each.usage.decode_seconds for each in runs if each.info.backend != "cpu")
    return on_gpu, sum(each.usage.decode_seconds * min(each.info.threads, cores) for each in on_cpu) / cores


def test_a_later_run(rounds, options, cache, monkeypatch, target):
    (own, old), (on_gpu, on_cores) = rounds, decoding_alone(options, cache, monkeypatch)
    floor = f"{on_gpu:.1f} s on the GPU and " * bool(on_gpu) + f"{on_cores:.1f} s on the cores"
    figures = f"{own:.1f} s, {own / old:.2f} of {RELEASE}'s {old:.1f} s; decoding alone takes {floor}"
    target(f"default: {figures}; target {'20 s' if on_gpu else 0.6}", own <= (20 if on_gpu else 0.6 * old))


def test_a_first_run(first_run, rounds, target):
    times = first_run[0] / rounds[0]
    target(f"a first run: {first_run[0]:.1f} s, {times:.2f} times a later one, target 2", times <= 2)


def test_the_cache(first_run, target):
    target(f"a first run leaves {first_run[1] / 1e9:.2f} GB, target 2.5", first_run[1] <= 2.5e9)


def test_a_busy_machine(check, first_run, target):
    """Each CPU has one busy process, so the gate's share is a half."""
    idle = check(*REAL_MODELS)
    with busy_processes(usable_cpus()):
        busy = check(*REAL_MODELS)
    figures = f"{busy:.1f} s beside {idle:.1f} s, {busy / idle:.2f} times"
    target(f"the real models on half of the machine: {figures}, target 2", busy <= 2 * idle)
