"""`explore` draws, judges, shrinks and saves."""

import errno
import itertools
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import LINKING, misspell

from pplreg.commands.explore.backlog import Backlog, FailingDraw
from pplreg.commands.explore.draws import case_of, draws
from pplreg.engine.supervisor import EngineDied, failure_of
from pplreg.inputs.known_faults import known_faults, meets
from pplreg.inputs.zoo import space
from pplreg.inputs.zoo.generate import generate
from pplreg.search import shrinking


def first(count, *arguments):
    return list(itertools.islice(draws(*arguments), count))


@pytest.fixture
def drawing(monkeypatch):
    """The search gets these draws, again and again."""

    def use(*choices):
        monkeypatch.setattr("pplreg.commands.explore.draws", lambda *_: itertools.cycle(choices))

    return use


def test_a_seed_gives_the_same_valid_draws_in_any_process():
    code = "from test_explore import first; print(first(5, 7, True))"
    other = subprocess.run(
        [sys.executable, "-c", code],
        env=os.environ | {"PYTHONHASHSEED": "1"},
        cwd=Path(__file__).parent,
        capture_output=True,
        text=True,
    )
    assert other.stdout == f"{first(5, 7, True)}\n" != f"{first(5, 8, True)}\n"
    drawn = first(200, 7, True)
    assert all(map(case_of, drawn)) and {axis for each in drawn for axis in each} == {"model", *space.AXES}
    assert {each["model"] for each in drawn} == set(space.models())
    for axis in ("width", "hidden", "ctx_size"):  # a GPU also gets large ones
        assert max(each.get(axis, 0) for each in drawn) > max(space.AXES[axis])


def test_a_model_of_gigabytes_is_no_valid_draw():
    large = {"model": "moe", "layers": 1, "width": 1536, "hidden": 8960}
    assert case_of(large | {"experts": 4}) and not case_of(large | {"experts": 32})


def test_a_fault_with_no_sound_build_is_shown_beside_plain_decoding(cli, drawing):
    """QRWKV6's fault takes two tokens of each sequence in a batch, which the steps' prompt has."""
    drawing({"model": "qrwkv6", "step": 1, "sequences": 2})
    (found,) = cli("explore", "--duration", 1, "--jobs", 1).json["exploration"]["discoveries"]
    assert (
        "./calls\n```\n\n| run | gives |\n| :-- | :-- |\n| faulty build | `exits 1"
        in Path(found["report"]).read_text()
    )


def test_most_draws_keep_what_is_favoured():
    favoured = {"model": "mamba2", "quantize": "Q6_K"}
    assert 15 <= sum(favoured.items() <= each.items() for each in first(20, 1, False, [favoured])) < 20


def test_large_and_favoured_draws_fall_to_each_of_four_shards():
    favoured = {"model": "llama", "quantize": "Q8_0"}
    large = [
        number
        for number, each in enumerate(first(120, 1, True, [favoured]))
        if favoured.items() <= each.items() and any(sizes.items() <= each.items() for sizes in space.LARGE)
    ]
    assert {number % 4 for number in large} == {0, 1, 2, 3}


def test_shrinking_keeps_only_the_trigger():
    def fails(choice):
        return choice.get("threads", 1) >= 3 and choice.get("quantize") in ("Q4_0", "Q6_K")

    drawn = {"model": "glm4", "quantize": "Q6_K", "threads": 30, "step": 5, "hidden": 333, "repack": False}
    trigger = shrinking.plainest(drawn, fails)
    assert trigger == {"model": "llama", "quantize": "Q4_0", "threads": 3}
    assert shrinking.smallest(trigger, fails).items() >= {"layers": 1, "width": 64, "hidden": 32}.items()


def test_a_sound_engine_gives_no_finding_and_leaves_nothing_behind(cli):
    done = cli("explore", "--duration", 3, "--seed", 1)
    assert (
        done.code == 0
        and done.json["exploration"]["judged"]
        and "MUL_MAT" in str(done.json["exploration"]["ops"])
    )
    assert not list(Path(os.environ["PPLREG_CACHE"], "scratch").iterdir())


def test_a_finding_is_shrunk_told_once_and_replays(cli, faulty, drawing, monkeypatch):
    monkeypatch.setenv("CC", f"cc {LINKING}")
    odd = {"model": "qwen3", "hidden": 333, "quantize": "F16", "kv_unified": True}
    drawing(odd, odd | {"model": "llama3"})
    done = cli("explore", "--engine", faulty, "--duration", 1, "--jobs", 2, "-o", "out", fault="odd-rows")
    (found,) = done.json["exploration"]["discoveries"]
    assert (done.code, found["cause"], found["trigger"]) == (1, "SWIGLU is wrong", "model=llama hidden=333")
    assert (
        "width=64" in Path(found["suite"]).read_text()
        and Path(found["report"]).with_name("model.gguf").is_file()
    )
    assert all(words in Path(found["report"]).read_text() for words in ("SWIGLU", "cc op.c", "hidden=333"))
    for command in ("check", "locate"):
        replay = cli(command, "--suite", found["suite"], "--engine", faulty, fault="odd-rows")
        assert (replay.code, replay.json["culprits"][0]["op"]) == (1, "SWIGLU")


def test_what_the_other_build_has_too_is_no_finding(cli, faulty, drawing):
    drawing({"model": "llama", "hidden": 333, "step": 1})
    options = ["explore", "--engine", faulty, "--duration", 1, "--jobs", 1, "--against"]
    same = cli(*options, faulty, fault="odd-rows")
    assert same.code == 0 and same.json["exploration"]["older"] and not Path("pplreg-findings").exists()
    assert cli(*options, "bundled", fault="odd-rows").code == 1


def test_the_registry_does_not_excuse_what_the_other_build_runs_soundly(cli, with_fault, drawing):
    crashes = (
        """void ggml_compute_forward_add(const void *params, struct ggml_tensor *node) { raise(SIGSEGV); }"""
    )
    drawing({"model": "phi3", "rotated": 16})
    options = ["explore", "--engine", with_fault(more=crashes), "--duration", 1, "--jobs", 1, "--fail-fast"]
    assert cli(*options, "--against", "bundled").code == 1


@pytest.mark.parametrize("against", [[], ["--against", "bundled"]])
def test_a_model_that_no_longer_loads_is_a_finding(cli, prefix, drawing, against):
    drawing({"model": "llama"}, {"model": "qwen3"})
    broken = misspell(prefix, b"blk.%d.attn_q_norm", b"blk.%d.attn_q_nrom")
    done = cli("explore", "--engine", broken, "--duration", 8, "--jobs", 2, "--fail-fast", *against)
    assert done.code == 1 and "an ability was lost" in done.out


def test_a_full_disk_is_not_the_engines_refusal(cli, drawing, monkeypatch):
    def full_for_qwen3(recipe, path, **more):
        if recipe.architecture == "qwen3":
            raise OSError(errno.ENOSPC, "No space left on device")
        generate(recipe, path, **more)

    monkeypatch.setattr("pplreg.inputs.zoo.generate.generate", full_for_qwen3)
    drawing({"model": "qwen3"}, {"model": "llama"})
    done = cli("explore", "--duration", 2, "--jobs", 2)
    assert done.code == 125 and done.json["exploration"]["judged"] and "No space left" in done.out


def test_a_finding_outlives_its_files(cli, faulty, drawing):
    drawing({"model": "llama", "hidden": 333, "layers": 2})
    options = ["explore", "--engine", faulty, "--duration", 1, "--jobs", 1, "-o"]
    Path("mine").write_text("mine")
    lost = cli(*options, "mine/below", fault="odd-rows")
    assert lost.code == 1 and "SWIGLU is wrong" in lost.out and "were not all written" in lost.out


def test_a_known_fault_is_found_and_does_not_fail_the_search(cli, drawing):
    drawing({"model": "gpt-oss", "cache_op": "shift", "experts": 8})
    done = cli("explore", "--duration", 1, "--jobs", 1)
    assert done.code == 0 and done.case()["known"] in [fault.reason for fault in known_faults()]


@pytest.mark.slow
def test_a_failing_traffic_shrinks_to_one_event(cli, faulty, drawing):
    drawing({"model": "llama", "width": 64, "cache_op": "traffic", "traffic_seed": 2, "sequences": 2})
    done = cli("explore", "--engine", faulty, "--duration", 1, "--jobs", 1, "--fail-fast", fault="short-file")
    (found,) = done.json["exploration"]["discoveries"]
    assert done.code == 1 and re.search(r"cache_op=traffic .*traffic_events=restore@\d+'?$", found["trigger"])
    assert cli("check", "--suite", found["suite"], "--engine", faulty, fault="short-file").code == 1


@pytest.mark.parametrize("near", [{"model": "gpt-oss", "yarn": 0.0}, {"model": "llama", "yarn": 4.0}])
@pytest.mark.slow
def test_a_known_fault_does_not_hide_a_new_one(cli, faulty, drawing, near):
    """With YaRN a shift is known to fail. One case could shrink into that, and the other has both faults."""
    shifted = {"cache_op": "shift", "cache_sequence": 1, "sequences": 2}
    drawing({"model": "llama", "yarn": 4.0, "cache_op": "shift"}, near | shifted)
    done = cli("explore", "--engine", faulty, "--duration", 2, "--jobs", 2, fault="second-sequence")
    triggers = [each["trigger"] for each in done.json["exploration"]["discoveries"]]
    assert done.code == 1 and "model=llama cache_op=shift cache_sequence=1 sequences=2" in triggers


@pytest.mark.parametrize(
    ("fault", "trigger"), [("odd-overrun", "hidden=333"), ("odd-damage", "hidden=333 threads=2")]
)
@pytest.mark.slow_variants
def test_damage_to_memory_is_confirmed_and_shrunk_to_its_own_trigger(cli, faulty, drawing, fault, trigger):
    drawing({"model": "llama", "hidden": 333, "threads": 2})
    done = cli("explore", "--engine", faulty, "--duration", 1, "--jobs", 1, fault=fault)
    triggers = [each["trigger"] for each in done.json["exploration"]["discoveries"]]
    assert (done.code, triggers) == (1, [f"model=llama {trigger}"])


def test_each_known_fault_is_told_by_what_a_draw_has():
    cases = [case_of(each) for each in first(60, 3, True)]
    for fault in known_faults():
        assert sum(meets(case, fault.when) for case in cases) < len(cases)


@pytest.mark.parametrize(
    ("file", "refused"), [("src/models/phi3.cpp", True), ("ggml/src/ggml-cuda/wkv.cu", False)]
)
def test_an_assertion_at_the_start_is_a_refusal_unless_a_kernel_makes_it(file, refused):
    log = [f"/ggml-org/llama.cpp/{file}:7: GGML_ASSERT(n) failed"]
    assert failure_of(EngineDied("crashed", "died of SIGABRT", log, "SIGABRT")).may_be_refusal == refused


def test_failures_are_followed_up_at_once_only_if_their_causes_look_different():
    backlog, handled = Backlog(), []
    backlog.waiting += [FailingDraw({}, None, at, cause) for at, cause in enumerate("aabc")]

    def follow_up(failure):  # as if another job came by meanwhile
        backlog.work_off(follow_up, 2, lambda: False)
        handled.append(failure.seconds)

    backlog.work_off(follow_up, 2, lambda: False)
    assert handled == [2, 3, 0, 1]


def test_a_cache_type_whose_blocks_do_not_fit_the_head_is_a_refusal(cli, drawing):
    drawing({"model": "gemma4-moe", "head_size": 32, "cache_type_k": "q4_0"}, {"model": "llama"})
    done = cli("explore", "--duration", 2, "--jobs", 1)
    assert done.json["exploration"]["refused"] and not done.json["errors"]


def test_a_refusal_is_no_finding_but_nothing_but_refusals_is_no_pass(cli, drawing):
    drawing({"model": "deepseek4", "cache_op": "shift", "ctx_size": 2100})  # its prompt would abort
    done = cli("explore", "--duration", 1, "--jobs", 1)
    assert done.code == 125 and not Path("pplreg-findings").exists()


@pytest.mark.slow
def test_ctrl_c_keeps_the_findings(cli, faulty, monkeypatch):
    monkeypatch.setenv("FAULT", "fused-bias")
    command = [
        sys.executable,
        "-m",
        "pplreg",
        "explore",
        "--engine",
        faulty,
        "--backend",
        "cpu",
        "--seed",
        "1",
    ]
    with subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as search:
        assert any("found: " in line for line in search.stderr)
        search.send_signal(signal.SIGINT)
        assert "Traceback" not in search.communicate(timeout=30)[1]
    assert search.returncode == 130 and len(list(Path("pplreg-findings").glob("*/README.md"))) == 1


@pytest.mark.parametrize("words", [["--duration", "0"], ["--shard", "1/2"], ["-o", __file__]])
def test_wrong_options(cli, words):
    assert cli("explore", *words).code == 2
