"""Failures that a suite declares, and the registry of the pinned engine's."""

import platform
import shlex
from pathlib import Path

import pytest
from conftest import edit_baselines, edit_suite

import pplreg
from benchmarks.reach.known_faults import with_table
from pplreg.core.outcomes import Outcome, Signature
from pplreg.inputs import known_faults as registry
from pplreg.inputs.known_faults import awaiting, explaining, known_faults
from pplreg.inputs.suite import load_suite
from pplreg.judge.rule import Circumstances, standing

REASON = "decoding drifts after position 48"
AVX2, AMX = "cpu-x86_64-avx-avx2-f16c-fma", "cpu-x86_64-amx_int8-avx-avx2-avx512"


def declare(more=""):
    edit_suite("step = 1", f'step = 1\nknown = "{REASON}"\n{more}')


def test_a_known_failure_is_shown_and_does_not_fail_the_run(cli, suite, faulty):
    declare()
    reports = ["--markdown", "r.md", "--junit", "r.xml", "--html", "r.html", "--annotations"]
    done = cli("check", *suite, "-k", "decode", "--engine", faulty, "--strict", *reports, fault="late-decode")
    assert (done.code, done.case()["verdict"], done.case()["known"]) == (0, "regressed", REASON)
    assert "PASS: 1 known" in done.out and "::error" not in done.out
    for text in (done.out, *(Path(name).read_text() for name in reports[1::2])):
        assert REASON in text
    assert pplreg.load("last.json").exit_code == 0


@pytest.mark.parametrize(
    ("kind", "fault", "excused"),
    [
        ("", "crash", False),
        ("", "nan", False),
        ("", "fused-jitter", False),
        ('known_as = "crashed"', "crash", True),
        ('known_as = "crashed"', "late-decode", False),
    ],
)
def test_it_covers_one_kind_of_failure(cli, suite, faulty, no_search, kind, fault, excused):
    declare(kind)
    done = cli("check", *suite, "-k", "decode", "--engine", faulty, fault=fault)
    assert ("known" in done.case(), done.code == 1) == (excused, not excused)


def test_a_live_reference_overrules_it(cli, suite, faulty):
    declare()
    assert cli("check", *suite, "--engine", faulty, "--against", "bundled", fault="late-decode").code == 1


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
        ('known_engines = ["llama-cpp-python *"]', 1),
        ('known_platforms = "cpu-*"\nknown_engines = "f00d*"', 1),
    ],
)
def test_a_known_failure_holds_only_where_it_says(cli, suite, faulty, limits, code):
    declare(limits)
    assert cli("check", *suite, "--engine", faulty, fault="late-decode").code == code


def test_a_known_failure_excuses_no_other_case_and_no_error(cli, suite, faulty):
    declare()
    assert cli("check", *suite, "--engine", faulty, fault="scale").code == 1
    assert cli("check", *suite, "--engine", faulty, "-k", "decode", fault="tokenizer-dies").code == 125


def test_refresh_records_the_others_but_not_a_declared_failure(cli, suite, faulty):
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


@pytest.mark.parametrize("key", ['known_platforms = "cpu-*"', 'known_as = "hung"'])
def test_details_without_a_reason_are_refused(cli, suite, key):
    edit_suite("step = 1", key)
    done = cli("check", *suite)
    assert done.code == 2 and 'Add known = "reason"' in done.err


def test_a_baseline_from_before_a_setting_changed_still_serves(cli, suite):
    edit_baselines(lambda stored: stored["identity"]["settings"].update(repack=False))
    edit_suite('id = "whole"', 'id = "whole"\nformerly.repack = false')
    assert cli("check", *suite, "--strict").verdicts == {"whole": "identical", "decode": "incomparable"}
    assert cli("refresh", *suite, "-k", "whole").case()["update"] == "changed"


def test_a_fault_of_the_host_excuses_only_the_twin_that_runs_on_it():
    (case,) = load_suite("full").select(["recurrent-f16"])
    on_host, own = (
        Outcome(**place, state="failed", signature=Signature(kind="nonfinite"))
        for place in ({"check": "twin", "subject": "cpu"}, {"check": "run"})
    )
    assert explaining(case, on_host, "cuda-h100", AMX) and explaining(case, own, AMX, AMX)
    assert not explaining(case, own, "cuda-h100", AMX) and not explaining(case, on_host, "cuda-h100", AVX2)


def test_a_reference_that_passed_rules_out_only_a_steady_fault():
    race = Outcome(check="rerun", state="failed", signature=Signature(kind="variance", size=0.1))
    sound = [Outcome(check="rerun", state="sound")]
    assert standing(race, sound, Circumstances(registry=True)) is None
    assert standing(race, sound, Circumstances(registry=True, intermittent=True)) == "known"


def test_a_fault_that_a_variable_ends_is_avoided_and_excuses_nothing(faulty, monkeypatch, tmp_path):
    options = {"corpus": "sample", "ctx_size": 96, "chunks": 2, "threads": 1, "baselines": tmp_path}
    assert pplreg.refresh(model="generated://tiny", **options)

    def check(fault):
        monkeypatch.setenv("FAULT", fault)
        return pplreg.check(model="generated://tiny", engine=faulty, strict=True, **options)

    assert check("while-tiled").exit_code == 1
    keys = {"platforms": ["cpu-*"], "when": "True", "ended_by": {"GGML_CPU_TILED_MM": "0"}}
    fault = known_faults()[0].model_copy(update=keys)
    monkeypatch.setattr(registry, "known_faults", lambda: [fault])
    result = check("while-tiled")
    assert result.exit_code == 0 and not result.cases[0].known
    assert any("GGML_CPU_TILED_MM=0" in note and fault.reason in note for note in result.notes)
    assert check("while-tiled many-rows").exit_code == 1


def test_no_fault_of_the_registry_covers_every_crash():
    crashes = [each for fault in known_faults() for each in fault.signatures if "crash" in each.kinds]
    assert crashes and all(each.signals or each.assertion for each in crashes)


def test_on_avx2_the_registry_awaits_only_the_cases_that_show_its_faults():
    awaited = {case.id for case in load_suite("full").cases if awaiting(case, AVX2)}
    assert awaited == {f"zoo-known-{fault.name}" for fault in known_faults() if fault.case} - {
        "zoo-known-amx-latent"
    }


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the commands were written for x86")
@pytest.mark.parametrize(
    "fault",
    [each for each in known_faults() if {"*", "cpu-*"} & set(each.platforms) and "generated" in each.command],
    ids=lambda fault: fault.name,
)
@pytest.mark.slow_variants
def test_the_command_of_a_fault_shows_it(cli, no_search, fault):
    done = cli(*shlex.split(fault.command)[1:])
    assert done.case()["verdict"] in ("crashed", "nonfinite", "inconsistent", "nondeterministic")


def test_the_docs_list_the_registry():
    page = (Path(__file__).parents[1] / "docs/known-faults.md").read_text(encoding="utf-8")
    assert with_table(page) == page


def test_the_terminal_counts_many_passing_cases_and_tells_a_known_failure_in_a_line(cli):
    few_models = [f"generated://{name}" for name in ("llama", "llama3", "phi2", "gpt-oss", "recurrent")]
    done = cli("check", *(f"-k={c.id}" for c in load_suite("default").cases if c.model in few_models))
    assert done.code == 0 and len(done.verdicts) > 20 and len(done.out.splitlines()) < 15
    assert done.out.count("zoo-known-shift-yarn: ") == 1
    assert "disagrees with plain decoding" in cli("check", "-k", "zoo-known-shift-yarn").out
