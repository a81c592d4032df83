"""`repro` shrinks a saved failure. Each test runs what it offers, as a reader would."""

import os
import re
import shlex
import signal
import subprocess
from pathlib import Path

import pytest
from conftest import LINKING

from pplreg.core.capture import Capture, Tensor
from pplreg.engine.build import discovery
from pplreg.reproducer import op

SMALL = ["-f", "sample", "-c", 64, "-b", 64, "-t", 1, "--chunks", 2, "-fa", "on"]
SMALLEST = "generated://llama?width=64&layers=1&hidden=32&vocabulary=260"


@pytest.fixture
def repro(cli, faulty, monkeypatch, no_search):
    monkeypatch.setenv("CC", f"cc {LINKING}")

    def run(fault, *failing):
        saved = cli(*failing, "--engine", faulty, "--json", "r.json", fault=fault)
        assert saved.code == 1
        return saved, cli("repro", "r.json", "-o", "out", fault=fault)

    return run


def exit_codes(name, faulty, fault):
    """Of the page's own commands, on the faulty build and on the sound one."""
    script = re.search(rf"```sh\n((cc .*\n)?cc {name}\.c .*\n.*)\n```", Path("out/README.md").read_text())[1]
    places = {"SRC": str(faulty), "FAULT": fault}
    return [
        subprocess.run(
            script.replace(f"cc {name}", f"cc {LINKING} {name}").replace("\n", " && "),
            shell=True,
            cwd="out",
            env=os.environ | places | {"LIB": str(folder)},
        ).returncode
        for folder in (faulty / "lib", discovery.bundled().backend_folder)
    ]


def test_a_wrong_op_becomes_a_program_and_a_perplexity(cli, repro, faulty):
    saved, done = repro(
        "odd-rows", "check", "generated://qwen3?hidden=333&layers=2", *SMALL, "--against", "bundled"
    )
    assert (
        "the case is generated://qwen3?hidden=333" in saved.out and "pplreg repro failure.json" in saved.out
    )
    assert done.code == 0 and exit_codes("op", faulty, "odd-rows") == [1, 0]
    suite, page = Path("out/case.toml").read_text(), Path("out/README.md").read_text()
    assert re.search(r"generated://llama\?\S*hidden=333", suite)
    flags = shlex.split(
        re.search(r"llama-perplexity (-m .*)", page)[1].replace("-m ", "-m out/").replace("-f ", "-f out/")
    )
    scored = [
        cli("score", *flags, "--engine", each, fault="odd-rows").case()["ppl"] for each in (faulty, "bundled")
    ]
    assert re.findall(r"PPL = ([\d.]+)", page) == [f"{each:.4f}" for each in scored]
    assert abs(scored[0] / scored[1] - 1) > 0.0099
    assert cli("check", "--suite", "out/case.toml", "--engine", faulty, fault="odd-rows").code == 1


def test_a_fault_of_the_cache_becomes_the_calls_that_show_it(repro, faulty):
    traffic = ["--cache-op", "traffic", "--traffic-seed", 2, "-b", 128]
    _, done = repro("short-file", "check", "generated://llama?width=64&layers=1", *SMALL, *traffic)
    assert done.code == 0 and not list(Path("out").glob("*.tmp"))
    assert "load_file" in Path("out/calls.c").read_text() and exit_codes("calls", faulty, "short-file") == [
        1,
        0,
    ]


@pytest.mark.parametrize("fault", ["far-past-scratch", "asserts-scratch"])
@pytest.mark.slow_variants
def test_a_want_of_scratch_space_comes_with_its_guard(repro, faulty, monkeypatch, fault):
    monkeypatch.setattr("pplreg.reproducer.perplexity.exhibit", lambda _: None)  # this engine lacks the tool
    _, done = repro(fault, "score", SMALLEST, *SMALL)
    on_faulty, on_sound = exit_codes("calls", faulty, fault)
    assert done.code == 0 and on_faulty in (-signal.SIGABRT, 128 + signal.SIGABRT) and on_sound == 0


@pytest.mark.slow
def test_a_crash_of_another_command_is_shown_and_the_folder_is_replaced(cli, repro):
    _, done = repro("softmax-abort", "score", SMALLEST, *SMALL, "-fa", "off")
    assert done.code == 0 and "faulty build: crashes" in done.out and "sound build: PPL" in done.out
    assert "LD_PRELOAD" not in Path("out/README.md").read_text()
    mended = cli("repro", "r.json", "-o", "out")
    assert mended.code == 125 and "did not fail again" in mended.err and Path("out/model.gguf").exists()
    Path("out/case.toml").write_text("mine")
    assert cli("repro", "r.json", "-o", "out", fault="softmax-abort").code == 2
    assert Path("out/case.toml").read_text() == "mine"


@pytest.mark.parametrize(
    ("name", "words"), [("score", "no case of this result fails"), ("check", "again with --json")]
)
def test_a_result_with_nothing_to_reproduce_says_so(cli, name, words):
    done = cli("repro", Path(__file__).with_name("formats") / f"1/{name}.json")
    assert done.code == 125 and words in done.err


def test_the_line_of_test_backend_ops_holds_one_op_without_gaps():
    source = Tensor("x", "f32", (8, 2, 1, 1), (4, 32, 64, 64), (0, 0))

    def line(*sources):
        node = Tensor("y", "f32", (8, 2, 1, 1), (4, 32, 64, 64), (25, 0), "NORM", (7, 0), sources)
        return op._line(Capture([source, node], [1], 1, "CPU", None, 0))

    assert line(0, None) == "25 0 8 2 1 1 2 7 0 1 0 8 2 1 1 4 32 64 64 -" and line(0, None, 0) is None
