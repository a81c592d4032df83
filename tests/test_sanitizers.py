"""Sanitizers. There is no GPU here, so a script stands in for NVIDIA's, in front of the real CPU engine."""

import os
import sys

import pytest
from checkouts import commit_all, edit, write

from pplreg.commands.coverage import sanitized
from pplreg.commands.coverage.probing import CaseTrace
from pplreg.core import backends
from pplreg.core.errors import PplregError
from pplreg.core.runs import Hazard, Reach
from pplreg.engine.sanitizer import hazards

RACE = """========= COMPUTE-SANITIZER
========= Error: Race reported between Write access at void norm_f32<(int)1024>(const float *, float *)+0x2d0 in norm.cu:20
=========     and Read access at void norm_f32<(int)1024>(const float *, float *)+0x310 in norm.cu:24 [16 hazards]
=========
========= RACECHECK SUMMARY: 1 hazard displayed (1 error, 0 warnings)
"""  # noqa: E501
STAND_IN = f"""#!{sys.executable}
import os, subprocess, sys
words = sys.argv[1:]
flags = {{}}
while words[0].startswith("--"):
    flags[words[0]], words = words[1], words[2:]
mark = flags["--log-file"] + ".mark"
subprocess.run(words, close_fds=False, env={{**os.environ, "HAZARD_MARK": mark}})
struck = os.path.exists(mark) and flags["--tool"] == "racecheck"
clean = "" if os.environ.get("MUTE") else "========= ERROR SUMMARY: 0 errors\\n"
open(flags["--log-file"], "w").write({RACE!r} if struck else clean)
"""
KERNEL = """
#include <dlfcn.h>
void ggml_compute_forward_get_rows(const void *params, void *node) {{
    void *real = dlsym(dlopen("libggml-cpu.so.1", RTLD_NOW | RTLD_NOLOAD), "{name}");
    ((void (*)(const void *, void *))real)(params, node);{more}
}}
"""


@pytest.fixture
def cpu_has_a_sanitizer(monkeypatch):
    own = backends.backend_named("cpu")._replace(sanitizer="stand-in-sanitizer")
    monkeypatch.setitem(backends.CPUS, backends.architecture(), own)


@pytest.fixture
def install(cpu_has_a_sanitizer, tmp_path, monkeypatch):
    def install():
        (program := tmp_path / "stand-in-sanitizer").write_text(STAND_IN)
        program.chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)

    return install


def test_reports_name_their_kernel():
    assert hazards(RACE, "racecheck") == [Hazard("racecheck", "norm_f32", "race", "norm.cu:20")]
    stray = "========= Invalid __global__ write of size 4 bytes\n=========     at {}\n"
    for where, place in (
        ("void scan<2>(int *)+0x70", None),
        ("0x70 in /a/b.cu:9:void scan<2>(int *)", "b.cu:9"),
    ):
        assert hazards(stray.format(where), "memcheck") == [
            Hazard("memcheck", "scan", "invalid __global__ write", place)
        ]


@pytest.mark.parametrize(
    "log", ["", "========= Error: Device not supported\n========= ERROR SUMMARY: 1 error\n"]
)
def test_only_a_clean_summary_vouches(log):
    assert (
        hazards("========= RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)", "racecheck") == []
    )
    with pytest.raises(PplregError, match="gave no verdict"):
        hazards(log, "memcheck")


def test_a_report_fails_a_case_whose_numbers_are_right(cli, suite, faulty, install, monkeypatch):
    options = [*suite, "-k", "whole", "--sanitize", "--engine", faulty]
    missing = cli("check", *options)
    assert missing.code == 125 and "--sanitize needs stand-in-sanitizer" in missing.out
    install()
    done = cli("check", *options, fault="hazard")
    assert done.code == 1
    assert "racecheck finds a fault in the kernel norm_f32, at norm.cu:20: race" in done.out
    assert done.case()["next_command"].endswith("--sanitize") and "search" not in done.out
    monkeypatch.setenv("MUTE", "1")
    assert cli("check", *options).code == 125


def test_the_references_own_report_is_inherited(cli, suite, faulty, with_fault, install):
    install()
    options = [*suite, "-k", "whole", "--sanitize", "--engine", with_fault("hazard")]
    done = cli("check", *options, "--against", with_fault("hazard rounding"))
    assert done.code == 0 and "inherited" in done.case()["known"]


def test_a_changed_kernel_is_sanitized_unasked_or_the_verdict_says_that_it_was_not(
    cli, suite, checkout, install, monkeypatch
):
    def kernel(more):
        write("ggml/src/ggml-cpu/rows.c", KERNEL.format(name="ggml_compute_forward_get_rows", more=more))

    edit("ggml/src/*.c", "ggml/src/*.c ggml/src/ggml-cpu/*.c", "CMakeLists.txt")
    kernel("")
    commit_all()
    kernel("\n    dlerror();")
    options = [*suite, "--engine", "checkout", "--against", "master"]
    done = cli("check", *options)
    assert done.code == 0 and "no sanitizer looked" in done.out.splitlines()[0]
    install()
    done = cli("check", *options)
    assert done.code == 0 and done.json["changes"]["sanitized"] == ["whole"]
    assert {"check": "sanitizer", "state": "sound"} in done.case("whole")["outcomes"]
    monkeypatch.setenv("MUTE", "1")
    done = cli("check", *options)
    assert done.code == 125 and "Under the sanitizers" not in done.out


def test_the_cheapest_cases_reach_each_instance():
    def trace(work, *runs):
        return CaseTrace(work, [Reach(frozenset(signs)) for signs in runs])

    traces = {
        "dear": trace(90, "abc"),
        "cheap": trace(2, "a"),
        "failing": trace(1, "ab"),
        "twin": trace(9, "", "d"),
    }
    chosen = sanitized.chosen([{"a"}, {"b"}, {"d"}, {"unreached"}], traces, ["failing"])
    assert chosen == {"cheap": "alone", "twin": "with-twins", "dear": "alone"}


def test_a_backend_without_a_sanitizer_refuses_the_flag(cli, suite):
    done = cli("check", *suite, "--sanitize")
    assert done.code == 2 and "no sanitizer for the backend cpu" in done.err
