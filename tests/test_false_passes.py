"""What must never pass, or be accepted as a baseline."""

import json
from pathlib import Path

import pytest
from conftest import edit_baselines, edit_result, edit_suite, move_to_another_platform, snapshot

import pplreg
from pplreg.core.offload import heavy_ops_on_cpu, left_on_cpu
from pplreg.engine.engine import Engine
from pplreg.store.baselines import BaselineStore
from pplreg.store.files import shipped

OLD_CHECK = Path(__file__).with_name("formats") / "1/check.json"


@pytest.fixture
def quantized(cli, suite):
    edit_suite('"F16"', '"Q4_0"')
    assert cli("refresh", *suite).code == 0
    return suite


@pytest.fixture
def unknown_backend(monkeypatch):
    """There is no other backend here, so the platform is given another name."""
    monkeypatch.setattr(Engine, "platform_of", lambda *_: "metal-apple-m9")


def test_a_fault_does_not_widen_the_limits_of_another_platform(cli, quantized, faulty):
    move_to_another_platform()
    options = [*quantized, "--engine", faulty, "-k", "whole"]
    assert cli("check", *options, fault="rounding").code == 0
    done = cli("check", *options, fault="noisy,renamed")
    assert done.code == 125 and "a fault must not set its own tolerance" in done.out
    assert done.case()["next_command"].startswith("pplreg locate")
    edit_suite("threads = 1", "threads = 1\ntolerance.floor = 1.0")
    assert cli("check", *options, fault="noisy,renamed").code == 0


def test_a_fault_does_not_widen_the_limits_between_twins(cli, quantized, faulty):
    options = [*quantized, "--engine", faulty, "-k", "decode"]
    before = snapshot("baselines")
    for baselines in ("baselines", "none"):  # the trusted floor is the baseline's, or the bundled engine's
        done = cli("refresh", *options, "--baselines", baselines, fault="noisy,renamed")
        assert done.code == 125 and "cannot be compared with the whole chunk" in done.out
    assert snapshot("baselines") == before and not Path("none").exists()


def test_a_baseline_from_quieter_kernels_raises_no_alarm(cli, quantized, faulty):
    """As one from BLAS would be. The bundled engine vouches for the noise of 8-bit activations."""
    sizes = ("scatter", "window_peak", "token_peak", "nll", "entropy")
    edit_baselines(
        lambda stored: stored["floor"].update({name: stored["floor"][name] / 100 for name in sizes})
    )
    move_to_another_platform()
    assert cli("check", *quantized, "--engine", faulty, fault="rounding").code == 0


def test_an_unknown_backend_has_a_cap_too(cli, suite, faulty, unknown_backend):
    assert cli("check", *suite, "--engine", faulty, fault="rounding").code == 0
    assert cli("check", *suite, "--engine", faulty, "-k", "whole", fault="noisy,renamed").code == 125
    done = cli("refresh", *suite, "--engine", faulty, "-k", "whole", fault="noisy,renamed")
    assert done.code == 125 and "more than any known backend shows" in done.out


def test_a_limit_too_wide_to_mean_anything_is_not_measured(cli, suite, faulty):
    edit_baselines(lambda stored: stored["floor"].update(scatter=3.0))
    assert cli("check", *suite, "-k", "whole").verdicts == {"whole": "identical"}
    done = cli("check", *suite, "-k", "whole", "--engine", faulty, fault="rounding")
    assert done.code == 125 and "too wide to mean anything" in done.out


def test_a_variable_that_hides_a_fault_is_shown_and_strict_refuses_it(cli, suite, faulty, monkeypatch):
    options = [*suite, "--engine", faulty, "-k", "whole"]
    assert cli("check", *options, fault="fused-bias").code == 1
    monkeypatch.setenv("GGML_CPU_DISABLE_FUSION", "1")
    hidden = cli("check", *options, "--markdown", "r.md", fault="fused-bias")
    assert hidden.code == 0 and "GGML_CPU_DISABLE_FUSION=1 here" in hidden.out
    assert "GGML_CPU_DISABLE_FUSION=1 here" in Path("r.md").read_text()
    assert cli("check", *options, "--strict", fault="fused-bias").verdicts == {"whole": "incomparable"}
    both = cli("check", *options, "--against", "bundled", fault="fused-bias")
    assert "both engines ran with GGML_CPU_DISABLE_FUSION=1" in both.out
    assert cli("refresh", *options, "--strict").case()["update"] == "changed"
    assert cli("check", *options, "--strict").code == 0
    monkeypatch.delenv("GGML_CPU_DISABLE_FUSION")
    assert cli("check", *options, "--strict").code == 125


def test_strict_lets_a_variable_pass_that_the_engine_cannot_read(cli, suite, monkeypatch):
    monkeypatch.setenv("LLAMA_ARG_PORT", "8080")
    monkeypatch.setenv("GGML_VK_VISIBLE_DEVICES", "0")  # a CPU run overrides it
    done = cli("check", *suite, "--strict")
    assert done.code == 0 and "LLAMA_ARG_PORT=8080 here" in done.out and "GGML_VK" not in done.out


@pytest.mark.parametrize("differs", ["libraries", "corpus", "--against", "other --against", "edited text"])
def test_shards_of_different_runs_are_not_merged(cli, suite, faulty, differs):
    Path("text.txt").write_text("One text for every case of the suite. " * 40)
    first, second = {
        "libraries": (["--engine", faulty], []),
        "corpus": ([], ["-f", "text.txt"]),
        "--against": ([], ["--against", "bundled"]),
        "other --against": (["--against", faulty], ["--against", "bundled"]),
        "edited text": (["-f", "text.txt"], ["-f", "text.txt"]),
    }[differs]
    cli("check", *suite, *first, "--calibrate", "--shard", "1/2", "--json", "1.json")
    Path("text.txt").write_text("Another text takes its place between the shards. " * 40)
    cli("check", *suite, *second, "--calibrate", "--shard", "2/2", "--json", "2.json")
    for command in (["report"], ["refresh", "--baselines", "new", "--from"]):
        done = cli(*command, "1.json", "2.json")
        assert done.code == 125 and "not parts of one run" in done.err
        assert differs.replace("edited text", "corpus").split()[-1] in done.err
    assert not Path("new").exists()


def test_shards_of_a_suite_with_two_corpora_do_merge(cli, suite):
    Path("text.txt").write_text("One case has a text of its own. " * 40)
    edit_suite("step = 1", 'step = 1\ncorpus = "text.txt"')
    for index in (1, 2):
        cli("check", *suite, "--calibrate", "--shard", f"{index}/2", "--json", f"{index}.json")
    assert cli("refresh", "--from", "1.json", "2.json").code == 0


def test_shards_of_the_first_release_must_share_their_corpus(cli):
    whole = json.loads(OLD_CHECK.read_text())
    for index, case in enumerate(whole["cases"], 1):
        Path(f"{index}.json").write_text(json.dumps(whole | {"shard": [index, 2], "cases": [case]}))
    assert cli("report", "1.json", "2.json").verdicts == cli("report", OLD_CHECK).verdicts
    edit_result("2.json", lambda saved: saved["cases"][0].update(corpus="wikitext-2"))
    assert "differ in the corpus" in cli("report", "1.json", "2.json").err


@pytest.mark.parametrize("mistake", [["-k", "nothing"], ["--no-such-flag"], ["--shard", "0/2"]], ids=str)
def test_a_run_that_exits_2_leaves_no_report_of_the_last(cli, suite, mistake):
    reports = ["--json", "r.json", "--junit=r.xml"]
    assert cli("check", *suite, *reports).code == 0
    passed = Path("r.json").read_bytes()
    assert cli("check", *suite, *mistake, *reports).code == 2
    assert sorted(path.name for path in Path().glob("r.*")) == ["r.json.stale", "r.xml.stale"]
    assert Path("r.json.stale").read_bytes() == passed
    assert cli("check", *suite, *reports).code == 0
    assert sorted(path.name for path in Path().glob("r.*")) == ["r.json", "r.xml"]


def test_no_report_takes_the_place_of_an_input_or_of_another(cli, suite):
    before = Path("suite.toml").read_text()
    assert (
        cli("check", *suite, "--json", "./suite.toml").code == 2 and Path("suite.toml").read_text() == before
    )
    assert cli("check", *suite, "--json", "x", "--html", "x").code == 2
    cli("check", *suite, "--json", "r.json")
    assert cli("report", "r.json", "--json", "r.json").code == 0 and pplreg.load("r.json")


def test_refresh_refuses_a_regressed_case_whose_twin_did_not_run(cli, suite, faulty):
    edit_suite('parity = ["whole-chunk"]', 'parity = ["flash-attn"]')
    options, before = [*suite, "--engine", faulty, "-k", "whole"], snapshot("baselines")
    done = cli("refresh", *options, fault="scale,no-context,renamed")
    assert (done.code, done.verdicts) == (125, {"whole": "error"}) and "in the case's twin" in done.out
    assert (
        cli("check", *options, "--calibrate", "--json", "r.json", fault="scale,no-context,renamed").code == 1
    )
    assert cli("refresh", "--from", "r.json").code == 1
    edit_result(
        "r.json",
        lambda saved: (saved.update(format=1), *map(saved["cases"][0].pop, ("acceptable", "outcomes"))),
    )
    assert cli("refresh", "--from", "r.json").code == 1 and snapshot("baselines") == before


def test_refresh_replaces_a_stale_floor_under_the_same_bits(cli, suite):
    before = snapshot("baselines")
    edit_baselines(lambda stored: stored["floor"].update(scatter=0.02))
    done = cli("refresh", *suite)
    assert "changed (identical)" in done.out and snapshot("baselines") == before


def test_exact_does_not_pass_without_bits_to_compare(cli, suite, faulty):
    move_to_another_platform()
    assert cli("check", *suite, "--exact").code == 0
    other_bits = cli("check", *suite, "--exact", "--engine", faulty, fault="rounding")
    edit_baselines(lambda stored: stored["identity"].update(weights="other"))
    for done in (other_bits, cli("check", *suite, "--exact")):
        assert done.code == 125 and "--exact has no bits to compare" in done.out


@pytest.mark.parametrize(
    "damage",
    [
        lambda saved: saved["cases"][0].pop("verdict"),
        lambda saved: saved["cases"][0].update(verdict=None),
        lambda saved: saved["cases"][0].update(update="changed"),
        lambda saved: saved["cases"].pop(0),
    ],
)
def test_a_saved_failure_that_lost_its_verdict_is_no_pass(cli, suite, faulty, damage):
    edit_suite("step = 1", "batch_size = 4\nparity = []")
    cli("refresh", *suite)
    assert cli("check", *suite, "--engine", faulty, "--json", "r.json", fault="nan").code == 1
    edit_result("r.json", damage)
    done = cli("report", "r.json")
    assert done.code == 125 and "whole" in done.text


def test_the_shipped_cases_that_leave_the_gpu_are_named():
    store, platform = BaselineStore(shipped("baselines")), "cuda-nvidia-h100-80gb-hbm3"
    runs = {
        path.stem: baseline.provenance.run
        for path in store.folder(platform, "sample").glob("*.json")
        if (baseline := store.load(platform, "sample", path.stem).baseline)  # an unsupported case has none
    }
    named = {
        name: left_on_cpu(run) for name, run in runs.items() if left_on_cpu(run) or heavy_ops_on_cpu(run)
    }
    assert named == {f"head128-tq{bits}_0-step{step}": ["matmuls"] for bits in (1, 2) for step in (1, 80)}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"engine": ""}, "--engine is empty"),
        ({"against": ""}, "--against is empty"),
        ({"baselines": ""}, "--baselines is empty"),
        ({"corpus": ""}, "--file is empty"),
        ({"suite": ""}, "there is no suite"),
        ({"suite": None, "model": ""}, "model is empty"),
        ({"model": "generated://tiny"}, "Drop it, or drop the suite"),
        ({"shard": (0, 2)}, "with I from 1 to N"),
        ({"shard": (3, 2)}, "with I from 1 to N"),
        ({"shard": "1/2"}, "shard: "),
        ({"jobs": 0}, "--jobs is 0"),
        ({"threads": 1.5}, "threads: "),
        ({"select": [1]}, "select"),
    ],
    ids=str,
)
def test_the_api_validates_as_the_command_line_does(suite, cli, options, words):
    with pytest.raises(pplreg.UsageError, match=words):
        pplreg.check(**{"suite": "suite.toml", **options})


def test_the_api_reads_a_tilde_as_the_home_folder(suite, cli, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert pplreg.refresh("suite.toml", select="whole", baselines="~/x", backend="CPU")
    assert (tmp_path / "home/x").is_dir() and not Path("~").exists()


def test_a_result_is_true_only_for_a_pass(suite, cli, faulty, monkeypatch):
    monkeypatch.setenv("FAULT", "scale")
    runs = [{}, {"engine": faulty}, {"baselines": "none"}]
    assert [bool(pplreg.check("suite.toml", backend="cpu", **options)) for options in runs] == [
        True,
        False,
        False,
    ]
