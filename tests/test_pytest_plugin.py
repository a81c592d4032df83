"""The plugin, in a pytest of its own. pplreg is installed, so it is found by its entry point."""

import subprocess
import sys
from pathlib import Path

import pytest
from checkouts import commit_all, git
from conftest import edit_suite

MORE_CASES = """
[[case]]
id = "on-metal"
requires = "metal"
"""


@pytest.fixture
def run(cli, suite, monkeypatch):
    Path("pytest.ini").write_text("[pytest]\npplreg_suites = suite.toml\n")
    Path("suite.toml").write_text(Path("suite.toml").read_text() + MORE_CASES)
    monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)

    def pytest_run(*arguments):
        command = [sys.executable, "-m", "pytest", "-q", "--pplreg-backend=cpu", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True).stdout

    return pytest_run


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.slow_variants
def test_each_case_is_a_test_that_fails_with_its_evidence(run, faulty, monkeypatch, workers):
    monkeypatch.setenv("FAULT", "late-decode")
    told = run(f"--pplreg-engine={faulty}", "-n", workers)
    assert "1 failed, 1 passed, 1 skipped" in told and "FAILED suite.toml::decode" in told
    assert "from position 48 on" in told and "pplreg repro" in told and "Traceback" not in told


def test_a_known_failure_is_expected_and_only_chosen_cases_run(run, faulty, monkeypatch):
    monkeypatch.setenv("FAULT", "late-decode")
    edit_suite("step = 1", 'step = 1\nknown = "an old fault"')
    assert "2 deselected, 1 xfailed" in run(f"--pplreg-engine={faulty}", "-k", "decode")


def test_what_was_not_measured_does_not_pass(run):
    assert "no case ran, so nothing was measured" in run("suite.toml::on-metal")
    assert "there is no backend 'cuad'" in run("suite.toml::whole", "--pplreg-backend=cuad")
    edit_suite("ctx_size", "ctx_sise")
    told = run()
    assert "did you mean 'ctx_size'" in told and "1 error" in told and "Traceback" not in told


@pytest.mark.parametrize(
    ("settings", "arguments", "words"),
    [
        ("pplreg_suites = siute.toml", [], "no file under"),
        ("pplreg_suites = siute.toml", ["-n", "1"], "no file under"),
        ("pplreg_suites = suite.toml siute.toml", ["tests"], "names siute.toml"),
        ("pplreg_suites = suite.toml\ntestpaths = tests", [], "suite.toml was not collected"),
        ("pplreg_suites = more.toml\nnorecursedirs = gates", ["."], "gates/more.toml was not collected"),
        ("pplreg_suite = suite.toml", ["--pplreg-strict"], "no suite was collected"),
        ("pplreg_suites = suite.toml", ["tests", "--pplreg-strict"], "no suite was collected"),
        ("pplreg_suites = suite.toml\naddopts = --pplreg-strict", ["tests"], None),
        ("pplreg_suites = suite.toml\ntestpaths = tests", ["tests/test_other.py", "--pplreg-strict"], None),
        ("pplreg_suites = suite.toml more.toml", ["-k", "test_other"], None),
    ],
)
def test_a_suite_that_was_never_collected_fails_the_run(run, settings, arguments, words):
    Path("pytest.ini").write_text(f"[pytest]\n{settings}\n")
    for folder in ("tests", "gates"):
        Path(folder).mkdir()
    Path("gates/more.toml").write_text(Path("suite.toml").read_text())
    Path("tests/test_other.py").write_text("def test_other():\n    assert 1 + 1 == 2\n")
    done = subprocess.run([sys.executable, "-m", "pytest", "-q", *arguments], capture_output=True, text=True)
    assert bool(done.returncode) == bool(words) and (words or "1 passed") in done.stdout


def test_a_ref_can_be_taken_itself(run, checkout):
    git("-C", "checkout", "checkout", "--orphan", "alien")
    commit_all()
    options = ["suite.toml::whole", "--pplreg-engine=checkout", "--pplreg-against=master"]
    assert "no common ancestor" in run(*options)
    assert "1 passed" in run(*options, "--pplreg-no-merge-base")
