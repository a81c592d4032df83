"""`variance` and `locate`, on the real engine with wrapped kernels."""

import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from conftest import await_the_hang, edit_suite

import pplreg


@pytest.fixture
def hunt(cli, suite, faulty):
    def run(command, fault, *arguments, case="whole"):
        return cli(
            command, *suite, *(["-k", case] if case else []), "--engine", faulty, *arguments, fault=fault
        )

    return run


def test_a_clean_hunt_says_what_it_proves(hunt):
    done = hunt("variance", None, "--runs", 60)
    assert (
        done.code == 0 and "0 of 60 passes differed, so the rate is under 4.9% at 95% confidence" in done.out
    )
    assert "5 beside a second process on the device, 5 after another model" in done.out


def test_load_and_other_threads_compare_like_with_like(cli, suite):
    done = cli("variance", *suite, "-k", "whole", "--runs", 8, "--load", "--vary-threads")
    assert done.code == 0 and {outcome["threads"] for outcome in done.case()["reruns"]["outcomes"]} == {1, 2}
    assert psutil.Process().children() == []


@pytest.mark.parametrize(
    ("fault", "pattern"),
    [
        ("race", "race"),
        ("rare", "race"),
        ("first-pass", "first-pass"),
        ("per-process", "per-process"),
        ("leak", "state-leak"),
    ],
)
@pytest.mark.slow_variants
def test_kinds_of_variance_are_told_apart(hunt, fault, pattern):
    done = hunt("variance", fault, "--runs", 20)
    reruns = done.case()["reruns"]
    assert (done.code, done.case()["verdict"], reruns["pattern"]) == (1, "nondeterministic", pattern)
    assert (reruns["first_chunk"], reruns["first_position"]) == (1, 35 if fault == "race" else 32)
    kept = pplreg.load(re.search(r"kept in (.+)", done.out)[1])
    assert any(outcome.trace for outcome in kept.cases[0].reruns.outcomes)


@pytest.mark.slow
def test_a_race_that_spares_a_first_context_and_any_watching_gets_its_switch_and_no_blame(hunt):
    done = hunt("variance", "later-context", "--runs", 20)
    differing = {name for name, (_, odd) in done.case()["reruns"]["conditions"].items() if odd}
    assert done.code == 1 and differing >= {"new-context", "after-a-model"} and "alone" not in differing
    located = hunt("locate", "later-context", "--budget", 15)
    assert "the fault goes away with GGML_CPU_TILED_MM=0\n" in located.out
    assert located.json["culprits"] == []


def test_a_hung_child_is_killed_and_the_hunt_goes_on(hunt):
    done = hunt("variance", "hang", "--runs", 8, "--timeout", 1.5)
    assert (done.code, done.case()["verdict"]) == (1, "hung") and "3 of 8 passes hung (38%)" in done.out
    assert "takes more --runs" not in done.out


def test_a_case_can_allow_some_variance(hunt):
    text = Path("suite.toml").read_text()
    for allowed, code in ((1.0, 0), (1e-6, 1)):
        Path("suite.toml").write_text(
            text.replace("threads = 1", f"threads = 1\ntolerance.variance = {allowed}")
        )
        assert hunt("variance", "race", "--runs", 3).code == code


def test_a_harmless_early_change_does_not_take_the_blame(hunt):
    done = hunt("locate", "rounding,scale", case=None)
    (culprit,) = done.json["culprits"]
    assert (done.code, culprit["op"], culprit["layer"], culprit["backend"]) == (1, "SWIGLU", 1, "cpu")
    assert "scaling by 1.0200" in done.out and "ROPE" in {e["op"] for e in done.json["op_errors"]}


def test_locate_works_token_by_token(hunt):
    done = hunt("locate", "late-decode", case=None)
    assert list(done.verdicts) == ["decode"] and done.json["culprits"][0]["op"] == "ROPE"


def test_a_fault_in_each_first_pass_is_located(hunt):
    done = hunt("locate", "first-pass")
    assert [(culprit["op"], culprit["layer"]) for culprit in done.json["culprits"]] == [("SWIGLU", 1)]


def test_a_race_is_placed_by_row_and_column(hunt):
    (culprit,) = hunt("locate", "race").json["culprits"]
    assert (culprit["op"], culprit["layer"], culprit["rows"]) == ("SWIGLU", 1, [3, 3])
    assert 16 <= culprit["columns"][0] < culprit["columns"][1] <= 31


@pytest.mark.parametrize(("fault", "verdict"), [("nan", "nonfinite"), ("crash", "crashed"), ("hang", "hung")])
def test_the_node_behind_a_nan_or_a_death(hunt, fault, verdict):
    done = hunt("locate", fault, "--timeout", 2)
    assert (done.code, done.case()["verdict"]) == (1, verdict)
    assert [(culprit["op"], culprit["layer"]) for culprit in done.json["culprits"]] == [("SWIGLU", 1)]


def test_a_death_in_the_warm_up_names_its_node(hunt):
    edit_suite('flash_attn = "on"', 'flash_attn = "off"')
    done = hunt("check", "softmax-segv")
    assert "before the first chunk" in done.out
    assert [(culprit["op"], culprit["layer"]) for culprit in done.json["culprits"]] == [("SOFT_MAX", 0)]


def test_a_death_between_two_nodes_blames_neither(hunt):
    edit_suite('id = "whole"', 'id = "whole"\ncache_op = "rewind"')
    done = hunt("check", "drop-dies")
    assert done.case()["verdict"] == "crashed" and not done.json.get("culprits")


def test_a_nan_is_blamed_on_the_finite_error_that_leads_to_it(hunt):
    done = hunt("check", "huge-keys")
    assert done.case()["verdict"] == "nonfinite"
    assert [culprit["op"] for culprit in done.json["culprits"]] == ["ROPE", "SET_ROWS"]


@pytest.mark.parametrize(
    ("fault", "words"),
    [("fused-bias", "only when they run together"), ("fused-jitter", "vanishes when every node is watched")],
)
@pytest.mark.slow_variants
def test_a_fault_that_watching_hides_is_narrowed_down(hunt, fault, words):
    done = hunt("locate", fault)
    assert [culprit["op"] for culprit in done.json["culprits"]] == ["RMS_NORM", "MUL"]
    assert words in done.out
    assert "the fault goes away with GGML_CPU_DISABLE_FUSION=1\n" in done.out


def test_nothing_is_blamed_on_a_sound_engine(hunt):
    done = hunt("locate", "rounding", "--budget", 2)
    assert (done.code, done.json["culprits"]) == (0, []) and "nothing varied" in done.out


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_no_child_outlives_its_parent(cli, suite, faulty, monkeypatch, stop):
    monkeypatch.setenv("FAULT", "hang")
    command = [sys.executable, "-m", "pplreg", "check", *suite, "--engine", faulty]
    with subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as parent:
        await_the_hang(parent)
        children = psutil.Process(parent.pid).children()
        parent.send_signal(stop)
        assert "Traceback" not in parent.communicate(timeout=30)[1]
    alive = psutil.wait_procs(children, timeout=10)[1]
    assert children and [child for child in alive if child.status() != psutil.STATUS_ZOMBIE] == []
    assert parent.returncode == (130 if stop == signal.SIGINT else -stop)


@pytest.mark.parametrize("model", ["qwen4", "minimax3", "deepseek4"])
def test_a_mask_is_not_blamed_for_its_infinities_whatever_its_name(cli, model):
    done = cli("locate", "-k", f"zoo-{model}-whole", "--budget", 2)
    assert done.code == 0 and not done.json.get("culprits")


def test_a_minus_infinity_that_comes_from_no_mask_is_blamed(hunt):
    done = hunt("locate", "minus-infinity")
    assert done.json["culprits"][0]["op"] == hunt("locate", "nan").json["culprits"][0]["op"]
    assert "first node with a NaN or an infinity" in done.out
