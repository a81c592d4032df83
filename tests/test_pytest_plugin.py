"""The plugin, in a pytest of its own. pplreg is installed, so it is found by its entry point."""

import subprocess
import sys
from pathlib import Path

import pytest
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
def test_each_case_is_a_test_that_fails_with_its_evidence(run, faulty, monkeypatch, workers):
    monkeypatch.setenv("FAULT", "late-decode")
    told = run(f"--pplreg-engine={faulty}", "-n", workers)
    assert "1 failed, 1 passed, 1 skipped" in told and "FAILED suite.toml::decode" in told
    assert "from position 48 on" in told and "next: pplreg locate" in told and "Traceback" not in told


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
