"""Failures that a suite declares, and faults that are older than the change."""

import shutil
import subprocess
from pathlib import Path

import pytest
from checkouts import FAULTY_KERNELS
from conftest import edit_baselines, edit_suite, snapshot

import pplreg
from pplreg.engine import native
from pplreg.inputs.suite import load_suite

REASON = "decoding drifts after position 48"


def declare(limits=""):
    edit_suite("step = 1", f'step = 1\nknown = "{REASON}"\n{limits}')


@pytest.mark.parametrize(("fault", "verdict"), [("late-decode", "regressed"), ("crash", "crashed")])
def test_a_known_failure_is_shown_and_does_not_fail_the_run(cli, suite, faulty, fault, verdict):
    declare()
    reports = ["--markdown", "r.md", "--junit", "r.xml", "--html", "r.html", "--annotations"]
    done = cli("check", *suite, "-k", "decode", "--engine", faulty, "--strict", *reports, fault=fault)
    assert (done.code, done.case()["verdict"], done.case()["known"]) == (0, verdict, REASON)
    assert "PASS: 1 known" in done.out and "::error" not in done.out
    for text in (done.out, *(Path(name).read_text() for name in reports[1::2])):
        assert REASON in text
    assert pplreg.load("last.json").exit_code == 0


def test_a_known_failure_says_so_when_it_passes(cli, suite):
    declare()
    done = cli("check", *suite)
    assert done.code == 0 and "known" not in done.case("decode")
    assert done.out.count("it passes now") == 1


@pytest.mark.parametrize(
    ("limits", "code"),
    [
        ('known_platforms = ["metal-*", "CPU-*"]', 0),
        ('known_platforms = "cuda-*"', 1),
        ('known_engines = "*faulty*"', 0),
        ('known_engines = ["llama-cpp-python 0.3.38"]', 1),
        ('known_platforms = "cpu-*"\nknown_engines = "f5e6915*"', 1),
    ],
)
def test_a_known_failure_holds_only_where_it_says(cli, suite, faulty, limits, code):
    declare(limits)
    assert cli("check", *suite, "--engine", faulty, fault="late-decode").code == code


def test_a_known_failure_excuses_no_other_case_and_no_error(cli, suite, faulty):
    declare()
    assert cli("check", *suite, "--engine", faulty, fault="scale").code == 1
    assert cli("check", *suite, "--engine", faulty, "-k", "decode", fault="tokenizer-dies").code == 125


def test_refresh_records_the_others_but_not_a_known_failure(cli, suite, faulty):
    declare()
    options = [*suite, "--engine", faulty, "--baselines", "new"]
    done = cli("refresh", *options, fault="late-decode")
    assert done.code == 0 and "a known failure is not recorded: decode" in done.out
    assert [path.stem for path in Path("new").rglob("*.json")] == ["whole"]
    assert cli("check", *options, "--strict", fault="late-decode").code == 0


def test_locate_finds_a_known_failure_only_when_it_is_named(cli, suite, faulty):
    declare()
    assert cli("locate", *suite, "--engine", faulty, fault="late-decode").code == 0
    done = cli("locate", *suite, "-k", "decode", "--engine", faulty, fault="late-decode")
    assert (done.code, done.json["culprits"][0]["op"]) == (1, "ROPE")


def test_limits_without_a_reason_are_refused(cli, suite):
    edit_suite("step = 1", 'known_platforms = "cpu-*"')
    done = cli("check", *suite)
    assert done.code == 2 and 'Add known = "reason"' in done.err


def test_the_amx_fault_is_declared_for_amx_alone(cli):
    (case,) = load_suite("full").select(["recurrent-f16"])
    engine = pplreg.score("generated://tiny", "sample", ctx_size=8, chunks=1).engine
    assert case.settings.repack and case.is_known_to_fail("cpu-x86_64-amx_int8-avx-avx2-avx512", engine)
    assert not case.is_known_to_fail("cpu-x86_64-avx-avx2-f16c-fma", engine)


def test_a_baseline_from_before_a_setting_changed_still_serves(cli, suite):
    edit_baselines(lambda stored: stored["identity"]["settings"].update(repack=False))
    edit_suite('id = "whole"', 'id = "whole"\nformerly.repack = false')
    assert cli("check", *suite, "--strict").verdicts == {"whole": "identical", "decode": "incomparable"}
    assert cli("refresh", *suite, "-k", "whole").case()["update"] == "changed"


@pytest.fixture
def with_fault(faulty, tmp_path):
    """An engine that has its faults compiled in, so that the two sides of --against can differ."""

    def build(fault):
        root = Path(shutil.copytree(faulty, tmp_path / f"with-{fault}"))
        flags = [
            "-shared",
            "-fPIC",
            "-w",
            f'-DFAULT="{fault}"',
            f"-I{root}/include",
            "-Wl,-rpath,$ORIGIN",
            "-ldl",
        ]
        files = [FAULTY_KERNELS, root / "lib/libggml-base.so.1", "-o", root / "lib/libggml-base.so"]
        subprocess.run([*native.compiler(), *files, *flags], check=True)
        return root

    return build


@pytest.mark.parametrize("change", ["", ",rounding"])
@pytest.mark.parametrize(
    ("fault", "code"), [("late-decode", 0), ("softmax-abort", 0), ("race", 125), ("nan", 125), ("crash", 125)]
)
def test_a_fault_that_the_reference_has_too_is_older_than_the_change(
    cli, suite, with_fault, fault, code, change
):
    edit_suite('parity = ["whole-chunk"]', 'parity = ["whole-chunk", "flash-attn"]')
    sides = ["--engine", with_fault(f"{fault}{change} "), "--against", with_fault(fault)]
    done = cli("check", *suite, "-k", "whole" if code else "decode", *sides)
    assert done.code == code and "older than the change" in done.out
    assert ("known" in done.case()) == (code == 0)


@pytest.mark.parametrize(
    ("before", "after"),
    [("softmax-gain", "softmax-loss"), ("late-decode", "late-decode,scale"), ("race", "crash")],
)
def test_an_older_fault_does_not_cover_a_new_one(cli, suite, with_fault, no_search, before, after):
    edit_suite('parity = ["whole-chunk"]', 'parity = ["whole-chunk", "flash-attn"]')
    assert (
        cli(
            "check", *suite, "-k", "decode", "--engine", with_fault(after), "--against", with_fault(before)
        ).code
        == 1
    )


def test_an_older_fault_is_not_recorded(cli, suite, faulty):
    before = snapshot("baselines")
    options = [*suite, "--engine", faulty, "--against", faulty, "--calibrate", "--json", "r.json"]
    assert cli("check", *options, fault="late-decode").code == 0
    assert (
        "not recorded: decode" in cli("refresh", "--from", "r.json").out and snapshot("baselines") == before
    )
