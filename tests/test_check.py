import shlex
from pathlib import Path

import pytest
from conftest import edit_baselines, move_to_another_platform

import pplreg


def test_unchanged_code_is_identical(cli, suite):
    done = cli("check", *suite, "--exact", "--strict")
    assert (done.code, done.verdicts) == (0, {"whole": "identical", "decode": "identical"})
    assert done.json["format"] == 2 and done.case()["reruns"]["processes"] == 2
    assert "MUL_MAT(f16)" in done.case()["provenance"]["run"]["ops"]["cpu"]
    assert "engine bundled" in done.out


def test_rounding_is_equivalent_unless_exact_is_asked_for(cli, suite, faulty):
    done = cli("check", *suite, "--engine", faulty, fault="rounding")
    assert (done.code, set(done.verdicts.values())) == (0, {"equivalent"})
    assert "would have caught a change of" in done.out
    exact = cli("check", *suite, "--engine", faulty, "--exact", "-k", "whole", fault="rounding")
    assert (exact.code, exact.verdicts) == (1, {"whole": "regressed"})


def test_a_fault_is_explained_and_its_next_command_finds_it(cli, suite, faulty):
    done = cli("check", *suite, "--engine", faulty, "-k", "whole", fault="scale")
    assert (done.code, done.verdicts) == (1, {"whole": "regressed"})
    assert abs(done.case()["ppl"] / done.case()["baseline_ppl"] - 1) < 0.01
    for words in ("times the noise floor", "chunks with most scatter", "moved away from the float32"):
        assert words in done.out
    assert len(done.case()["worst_tokens"]) == 5
    saving, reproducing = done.case()["next_command"].split("; ")
    assert cli(*shlex.split(saving)[1:], fault="scale").code == 1
    assert pplreg.load(shlex.split(reproducing)[-1]).culprits[0].op == "SWIGLU"


def test_a_fix_is_recognised_as_a_gain_but_still_fails(cli, suite, faulty):
    assert cli("refresh", *suite, "--engine", faulty, "-k", "whole", fault="scale,renamed").code == 0
    done = cli("check", *suite, "-k", "whole")
    assert done.code == 1 and "moved toward the float32" in done.out


def test_a_decode_fault_is_placed_with_no_baseline(cli, suite, faulty):
    done = cli("check", *suite, "--engine", faulty, "--baselines", "none", fault="late-decode")
    assert (done.code, done.verdicts) == (1, {"whole": "incomparable", "decode": "inconsistent"})
    assert "from position 48 on; earlier positions agree" in done.out
    assert "control: only token by token is off" in done.out


@pytest.mark.parametrize(
    ("fault", "verdict"),
    [("race", "nondeterministic"), ("per-process", "nondeterministic"), ("nan", "nonfinite")],
)
def test_erratic_faults(cli, suite, faulty, fault, verdict):
    done = cli("check", *suite, "--engine", faulty, "--fail-fast", fault=fault)
    assert (done.code, done.verdicts) == (1, {"whole": verdict})
    assert "1 cases did not run" in done.out


@pytest.mark.parametrize(
    ("fault", "verdict", "words"),
    [("crash", "crashed", "SIGABRT in chunk 2"), ("hang", "hung", "3 s in chunk 2")],
)
def test_a_death_is_a_verdict_and_other_cases_still_run(cli, suite, faulty, fault, verdict, words):
    Path("suite.toml").write_text(
        Path("suite.toml").read_text().replace("step = 1", "batch_size = 4\nparity = []")
    )
    done = cli("check", *suite, "--engine", faulty, "--timeout", 3, fault=fault)
    assert (done.code, done.verdicts) == (1, {"whole": verdict, "decode": "incomparable"})
    assert words in done.out and done.case("decode")["ppl"] > 1
    assert ("the planted abort" in done.out) == (fault == "crash")


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('quantize = "F16"', 'quantize = "Q8_0"', "weights is"),
        ('flash_attn = "on"', 'flash_attn = "off"', "flash_attn is off here, but on in the baseline"),
        ("threads = 1", 'env.GGML_CPU_DISABLE_FUSION = "1"', "env.GGML_CPU_DISABLE_FUSION is 1 here"),
        ('id = "whole"', 'id = "whole2"', "there is no baseline"),
    ],
)
def test_other_inputs_are_incomparable(cli, suite, old, new, words):
    Path("suite.toml").write_text(Path("suite.toml").read_text().replace(old, new))
    done = cli("check", *suite, "-k", "whole*")
    assert (done.code, done.case()["verdict"]) == (125, "incomparable") and words in done.out


def test_other_tokens_are_incomparable(cli, tiny):
    flags = [tiny, "-f", "text.txt", "-c", 16, "-b", 16, "-t", 1]
    Path("text.txt").write_text("The first text is this one. " * 9)
    assert cli("refresh", *flags).code == 0
    Path("text.txt").write_text("Another text replaces it. " * 9)
    done = cli("check", *flags)
    assert done.code == 125 and "tokens is" in done.out


def test_explicit_tolerances_tighten_and_loosen(cli, suite, faulty):
    text = Path("suite.toml").read_text()
    Path("suite.toml").write_text(text.replace("threads = 1", "threads = 1\ntolerance.chunk = 1e-7"))
    assert cli("check", *suite, "--engine", faulty, "-k", "whole", fault="rounding").code == 1
    Path("suite.toml").write_text(
        text.replace("threads = 1", "threads = 1\ntolerance = { scatter = 100, total = 2, ops = 1e5 }")
    )
    assert cli("check", *suite, "--engine", faulty, "-k", "whole", fault="scale").code == 0


def test_another_machine_borrows_cpu_baselines_unless_strict(cli, suite, faulty):
    move_to_another_platform()
    done = cli("check", *suite, "--engine", faulty, fault="rounding")
    assert done.code == 0 and "cross-platform tolerance" in done.out
    assert cli("check", *suite, "--engine", faulty, "-k", "whole", fault="scale").code == 1
    assert set(cli("check", *suite, "--strict").verdicts.values()) == {"incomparable"}


def test_other_quantized_bytes_are_excused_only_on_another_machine(cli, suite):
    edit_baselines(lambda stored: stored["identity"].update(weights="other"))
    assert cli("check", *suite, "-k", "whole").code == 125
    move_to_another_platform()
    done = cli("check", *suite, "-k", "whole")
    assert done.code == 0 and "only the checks that need no baseline" in done.out
    assert done.case()["baseline_ppl"] is None and done.case()["parity"]
    edit_baselines(lambda stored: stored["identity"].update(quantized_from="other"))
    assert cli("check", *suite, "-k", "whole").code == 125


def test_a_missing_backend_is_an_error_never_a_pass(cli, suite):
    done = cli("check", *suite, "--backend", "sycl")
    assert (done.code, set(done.verdicts.values())) == (125, {"error"})
    assert done.text.count("-DGGML_SYCL=ON") == 1


def test_a_run_of_only_skipped_cases_does_not_pass(cli, suite):
    Path("suite.toml").write_text(Path("suite.toml").read_text() + 'requires = "gpu"\n')
    assert cli("check", *suite).code == 0
    done = cli("check", *suite, "-k", "decode")
    assert (done.code, done.verdicts) == (125, {"decode": "skipped"})
    assert done.case()["needs"] == "a GPU"


def test_shards_merge_and_a_missing_one_fails(cli, suite):
    for index in (1, 2):
        assert cli("check", *suite, "--shard", f"{index}/2", "--json", f"{index}.json").code == 0
    whole = cli("report", "2.json", "1.json")
    assert (whole.code, list(whole.verdicts)) == (0, ["whole", "decode"])
    partial = cli("report", "1.json")
    assert partial.code == 125 and "shard 2/2 is missing" in partial.out
    assert cli("report", "1.json", "1.json").code == 125


def test_secrets_among_the_recorded_variables_are_hidden(cli, tiny, small, monkeypatch):
    monkeypatch.setenv("LLAMA_API_KEY", "hunter2")
    monkeypatch.setenv("GGML_CPU_DISABLE_FUSION", "1")
    env = cli("score", tiny, *small).case()["provenance"]["run"]["env"]
    assert (env["LLAMA_API_KEY"], env["GGML_CPU_DISABLE_FUSION"]) == ("(hidden)", "1")
