"""The engine and the peer that every benchmark shares, and the table of ratios at the end."""

import subprocess

import pytest

from benchmarks.faults.engines import pinned_source
from pplreg.engine.machine import usable_cpus
from pplreg.runner.options import Options
from pplreg.runner.runner import Runner
from pplreg.store.files import cache_dir

FINDINGS = []


def pytest_addoption(parser):
    parser.addoption("--engine", help="a build with llama-perplexity; by default the pinned source is built")
    parser.addoption("--headers", help="its headers, if they are elsewhere")
    parser.addoption("--backend", default="auto")
    parser.addoption("--rounds", type=int, default=3)


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section("targets")
    for line in FINDINGS:
        terminalreporter.write_line(line)


def _build_pinned(backend):
    folder = cache_dir("builds") / f"peer-{backend}"
    gpu = [] if backend in ("auto", "cpu") else [f"-DGGML_{backend.upper()}=ON"]
    options = ["-DCMAKE_BUILD_TYPE=Release", "-DLLAMA_BUILD_SERVER=OFF", "-DLLAMA_OPENSSL=OFF", *gpu]
    subprocess.run(["cmake", "-S", pinned_source(), "-B", folder, *options], check=True)
    subprocess.run(
        ["cmake", "--build", folder, "-t", "llama-perplexity", "llama-bench", "-j", str(usable_cpus())],
        check=True,
    )
    return str(folder)


@pytest.fixture(scope="session")
def runner(pytestconfig):
    backend, headers = pytestconfig.getoption("backend"), pytestconfig.getoption("headers")
    engine = pytestconfig.getoption("engine") or _build_pinned(backend)
    with Runner(Options.of(engine=engine, headers=headers, backend=backend)) as opened:
        yield opened


@pytest.fixture
def gpu(runner):
    if runner.engines.tested.backend == "cpu":
        pytest.skip("this target is for a GPU")


@pytest.fixture
def target():
    """Records a figure beside its target, and fails the benchmark if it is missed."""

    def record(text, met):
        FINDINGS.append(f"{'met   ' if met else 'MISSED'} {text}")
        assert met, text

    return record
