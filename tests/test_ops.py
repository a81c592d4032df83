"""Exact arithmetic as the gate's second witness, on the real engine with wrapped kernels."""

from pathlib import Path

import pytest
from conftest import edit_baselines, edit_suite, move_to_another_platform, snapshot

from pplreg.commands.explore.draws import case_of
from pplreg.inputs.suite import as_suite_file
from pplreg.judge import floor

QUANTIZED = ["generated://tiny", "--quantize", "Q8_0"]


def named(done):
    return [(culprit["op"], culprit["weight_type"]) for culprit in done.json["culprits"]]


@pytest.fixture
def quantized(cli, small, faulty):
    assert cli("refresh", *QUANTIZED, *small).code == 0
    return lambda command, fault, *more: cli(
        command, *QUANTIZED, *small, "--engine", faulty, *more, fault=fault
    )


def test_a_fault_that_the_logits_hide_is_named_and_never_recorded(quantized):
    done, before = quantized("check", "slight-gain"), snapshot("baselines")
    assert all(abs(each["value"]) < each["limit"] for each in done.case()["comparison"]["measures"])
    assert (done.code, done.case()["verdict"], named(done)) == (1, "inconsistent", [("MUL_MAT", "q8_0")])
    assert "scaling by 1.002" in done.out and done.json["culprits"][0]["shape"]
    assert quantized("refresh", "slight-gain").code == 1 and snapshot("baselines") == before
    move_to_another_platform()
    assert named(quantized("check", "slight-gain")) == [("MUL_MAT", "q8_0")]


def test_error_that_sound_kernels_could_show_fails_only_beside_a_reference_that_had_less(quantized):
    for reference in ([], ["--against", "bundled"]):
        done = quantized("check", "more-error", *reference)
        assert (done.case()["verdict"], named(done)) == ("regressed", [("MUL_MAT", "q8_0")])
    assert quantized("refresh", "more-error").code == 0
    assert quantized("check", None).case()["verdict"] == "equivalent"  # less error never fails


def test_a_baseline_without_roundings_serves_and_gains_them(quantized):
    edit_baselines(lambda stored: stored.pop("roundings"))
    assert quantized("check", "rounding").code == 0
    assert [quantized("refresh", None).case()["update"] for _ in range(2)] == ["changed", "unchanged"]


def test_only_cases_with_other_bits_are_audited(cli, suite, faulty):
    assert "audit" not in cli("check", *suite).case()
    audit = cli("check", *suite, "--engine", faulty, fault="rounding").case()["audit"]
    assert audit["nodes"] > 10 and 0 < audit["times_rounding"] < 1 and audit["unjudged"] == []


@pytest.mark.parametrize("flash", ["on", "off"])
def test_attention_is_judged_where_its_sequences_lie_far_apart(cli, tiny, flash):
    roomy = ["-f", "sample", "-c", 16, "-b", 32, "--chunks", 2, "-t", 1, "--cache-size", 40_000, "-fa", flash]
    audit = cli("refresh", tiny, *roomy).case()["audit"]
    assert audit["unjudged"] == [] and 0 < audit["times_rounding"] < 1


def test_one_engine_with_no_baseline_tells_whether_a_kernel_is_at_fault(cli, tiny, small, faulty):
    sound, wrong = (cli("check", tiny, *small, "--engine", faulty, fault=fault) for fault in (None, "scale"))
    assert sound.code == 125 and "its ops are sound" in sound.out and "pplreg refresh" in sound.out
    assert (wrong.code, named(wrong)) == (1, [("SWIGLU", None)]) and "refresh" not in wrong.out


@pytest.mark.parametrize(
    ("fault", "ops"), [("fused-bias", ["RMS_NORM", "MUL"]), ("nan", ["SWIGLU"]), ("race", ["SWIGLU"])]
)
def test_a_failing_check_names_the_op_also_in_a_merged_report(cli, suite, faulty, fault, ops):
    for shard in (1, 2):
        cli(
            "check",
            *suite,
            "--engine",
            faulty,
            "--shard",
            f"{shard}/2",
            "--json",
            f"{shard}.json",
            fault=fault,
        )
    assert [op for op, _ in named(cli("report", "1.json", "2.json"))] == ops


def test_a_mended_kernel_passes_against_the_old_one_but_not_against_its_baselines(cli, suite, faulty):
    done = cli("check", *suite, "-k", "whole", "--against", faulty, fault="scale")
    assert (done.code, done.verdicts) == (0, {"whole": "equivalent"})
    assert (
        "more accurate than the reference: the relative error of SWIGLU fell" in done.out
        and "refresh" not in done.out
    )
    edit_suite("threads = 1", "threads = 1\ntolerance.ops = 1000")
    assert cli("refresh", *suite, "-k", "whole", "--engine", faulty, fault="scale").code == 0
    done = cli("check", *suite, "-k", "whole")
    assert done.verdicts == {"whole": "regressed"} and "to accept with `pplreg refresh`" in done.out


def test_a_model_that_float32_would_change_gets_no_control(cli, small, faulty):
    sparse = ["generated://minimax3", *small, "--flash-attn", "on", "--engine", faulty]
    done = cli("check", *sparse, "--against", "bundled", fault="noisy")
    assert done.code == 1 and "there is no float32 reference" in done.out


CORNERS = {
    "unlike ubatches": {
        "model": "gemma4",
        "hidden": 32,
        "vocabulary": 260,
        "ctx_size": 48,
        "sequences": 3,
        "step": 17,
        "cache_op": "mixed",
    },
    "sparse activations": {
        "model": "gemma3n",
        "width": 64,
        "hidden": 32,
        "vocabulary": 260,
        "ctx_size": 32,
        "quantize": "Q5_1",
    },
    "dense by design": {"model": "minimax3", "sequences": 2, "kv_unified": True},
    "dense for a spare sequence": {"model": "minimax3", "kv_unified": True, "step": 8, "cache_op": "copy"},
}


@pytest.mark.parametrize("corner", CORNERS)
@pytest.mark.slow_variants
def test_the_unchanged_engine_is_sound_in_odd_corners(cli, corner):
    Path("corner.toml").write_text(as_suite_file(case_of(CORNERS[corner])))
    done = cli("check", "--suite", "corner.toml")
    assert done.code == 125 and "its ops are sound" in done.out


@pytest.mark.parametrize(("fault", "verdict"), [(None, "incomparable"), ("noisy", "inconsistent")])
def test_a_high_floor_is_the_models_own_only_if_its_ops_are_sound(
    cli, tiny, small, faulty, monkeypatch, fault, verdict
):
    monkeypatch.setattr(floor, "_FAR_ABOVE", 1e-3)
    done = cli("refresh", tiny, *small, "--engine", faulty, fault=fault)
    assert done.case()["verdict"] == verdict and ("the model is noisy" in done.out) == (fault is None)


def test_locate_names_the_pinned_engines_repacking_fault(cli):
    done = cli("locate", "-k", "zoo-known-repack-one-latent-head", "--budget", 5)
    if done.json["platform"] != "cpu-x86_64-avx-avx2-f16c-fma":
        pytest.skip("the fault is known of the AVX2 kernels")
    assert (done.code, named(done)) == (1, [("MUL_MAT", "q4_0")])
