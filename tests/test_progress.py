"""A long run tells how far it has come, and Ctrl-C keeps what it has finished."""

import os
import signal
import subprocess
import sys
import time

import pytest
from conftest import await_the_hang, edit_suite, snapshot

import pplreg
from pplreg.report import progress


def test_a_log_gets_an_estimate_now_and_then(capsys, monkeypatch):
    clock = [1000.0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    with progress.TerminalProgress() as shown:
        shown.expect(30, 30)
        for _ in range(30):
            shown.tick("making a model")
            clock[0] += 1
            shown.advance(1)
    expected = ["[1/30] about 29 s left", "[12/30] about 18 s left", "[23/30] about 7 s left"]
    assert capsys.readouterr().err.splitlines() == expected


def interrupted(command, suite, faulty):
    """After `whole` has finished, while `decode` hangs."""
    edit_suite('id = "decode"', 'id = "decode"\nenv.FAULT = "hang"\nparity = []')
    edit_suite("step = 1", "step = 8")
    flags = ["--engine", faulty, "--backend", "cpu", "--jobs", "1", "--json", "saved.json"]
    with subprocess.Popen(
        [sys.executable, "-m", "pplreg", command, *suite, *flags],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        await_the_hang(process)
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does
        out, err = process.communicate(timeout=30)
    assert process.returncode == 130 and "Traceback" not in err
    return out


@pytest.mark.parametrize("command", ["check", "refresh"])
def test_ctrl_c_prints_and_saves_the_finished_cases(cli, suite, faulty, command):
    before = snapshot("baselines")
    out = interrupted(command, suite, faulty)
    assert "partial" in out.splitlines()[0] and "PASS" not in out and snapshot("baselines") == before
    saved = pplreg.load("saved.json")
    assert [case.id for case in saved.cases if case.trace] == ["whole"] and not saved
    assert cli("report", "saved.json").code == 125
