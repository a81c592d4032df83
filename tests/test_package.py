"""The API, `init`, the wheel, and the promise that stored files keep opening."""

import json
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import pplreg
from pplreg.core.case import FIXED
from pplreg.core.records import Identity
from pplreg.core.result import FORMAT
from pplreg.inputs.known_faults import awaiting
from pplreg.inputs.suite import load_suite
from pplreg.store.baselines import BaselineStore, size_budget
from pplreg.store.files import shipped

SAMPLES = Path(__file__).with_name("formats")
SHIPPED = sorted(shipped("baselines").glob("*/*"))


def test_the_api_gives_what_the_command_line_does(cli, suite):
    printed = cli("check", *suite, "-k", "whole").case()
    result = pplreg.check("suite.toml", select="whole", backend="cpu")
    assert (result.exit_code, result.cases[0].verdict, result.cases[0].ppl) == (
        0,
        "identical",
        printed["ppl"],
    )
    assert list(pplreg.frame(result, "chunks")["ppl"]) == [chunk["ppl"] for chunk in printed["chunks"]]
    with pytest.raises(pplreg.UsageError, match="did you mean 'strict'"):
        pplreg.check("suite.toml", stict=True)


def test_the_api_lists_renders_and_raises(cli, suite):
    assert [case.id for case in pplreg.cases("suite.toml")] == ["whole", "decode"]
    assert [case.quantize for case in pplreg.cases(select="smollm2-q4_0")] == ["Q4_0"]
    saved = pplreg.load(SAMPLES / "1/check.json")
    printed = cli("report", SAMPLES / "1/check.json", "--markdown", "r.md")
    assert (pplreg.render(saved), pplreg.render(saved, "markdown")) == (printed.out, Path("r.md").read_text())
    assert len(repr(saved)) < 200 and len(repr(saved.cases[0])) < 100
    with pytest.raises(pplreg.UsageError, match="did you mean 'html'"):
        pplreg.render(saved, "htm")
    pplreg.raise_for_failure(pplreg.load(SAMPLES / "1/score.json"))
    with pytest.raises(AssertionError, match="next: pplreg refresh") as failure:
        pplreg.raise_for_failure(pplreg.check("suite.toml", select="whole", baselines="none", backend="cpu"))
    assert failure.value.exit_code == 125


def test_init_starts_a_suite_that_runs(cli, tiny):
    Path("mod\u00e8les x").mkdir()
    Path("mod\u00e8les x/My Model.gguf").write_bytes(tiny.read_bytes())
    assert cli("init", "mod\u00e8les x/My Model.gguf", "--quantize", "q8_0", "-o", "ci/suite.toml").code == 0
    assert cli("init", tiny, "-o", "ci/suite.toml").code == 2
    options = ["--suite", "ci/suite.toml", "-f", "sample", "-t", 1]
    assert cli("refresh", *options).code == 0
    assert cli("check", *options).verdicts == dict.fromkeys(
        ["my-model", "my-model-step1", "my-model-step4"], "identical"
    )


@pytest.mark.parametrize(
    "module", ["pplreg.cli.main", "pplreg.engine.child.session", "pplreg.commands.check"]
)
def test_heavy_imports_stay_out_of_start_up(module):
    code = f"import sys, {module}; print(*sys.modules)"
    loaded = set(
        subprocess.run(
            [sys.executable, "-c", code], capture_output=True, text=True, check=True
        ).stdout.split()
    )
    heavy = {"pandas", "datasets", "gguf", "huggingface_hub", "llama_cpp", "jinja2"}
    assert not loaded & (heavy if "commands" in module else heavy | {"pydantic", "rich"})


def test_the_wheel_holds_all_that_a_run_needs(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path],
        cwd=SAMPLES.parents[1],
        check=True,
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path)
    command = [
        sys.executable,
        "-m",
        "pplreg",
        "check",
        "-k",
        "moe-f16",
        "-f",
        "sample",
        "--backend",
        "cpu",
        "--html",
        "r.html",
    ]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    doctor = subprocess.run([*command[:3], "doctor"], cwd=tmp_path, capture_output=True, text=True)
    assert str(tmp_path / "pplreg/baselines") in doctor.stdout


@pytest.mark.parametrize("folder", SHIPPED, ids=lambda folder: f"{folder.parent.name}/{folder.name}")
def test_shipped_baselines_cover_the_full_suite_within_their_budget(folder):
    store, platform = BaselineStore(shipped("baselines")), folder.parent.name
    backend = platform.partition("-")[0]
    runnable = {None, backend, "cpu" if backend == "cpu" else "gpu"}
    runnable |= {"multi-gpu"} if backend == "cuda" else set()
    cases = [case for case in load_suite("full").cases if case.requires in runnable]
    cases = [case for case in cases if case.settings.split_mode != "row"]  # the pinned engine has none
    packed = folder.name == FIXED
    cases = [case for case in cases if (case.corpus == FIXED) == packed]
    loaded = {case.id: store.load(platform, folder.name, case.id) for case in cases}
    for case in cases:
        if loaded[case.id] or not awaiting(case, platform):  # a case that is known to fail may have none
            assert Identity.settings_of(case.settings).items() <= loaded[case.id].identity.settings.items()
    recorded = sum(map(bool, loaded.values()))
    rows = {case.id for case in load_suite("full").cases if case.settings.split_mode == "row"}
    assert not store.others(platform, folder.name, {*loaded, *rows})
    assert len(list(folder.iterdir())) == (1 if packed else store.count(platform, folder.name) + recorded)
    assert sum(path.stat().st_size for path in folder.iterdir()) <= size_budget(folder.name)


def test_every_link_in_the_docs_leads_somewhere():
    root = SAMPLES.parents[1]
    for page in (*root.glob("*.md"), *root.glob("docs/**/*.md")):
        for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            titles = re.findall(r"(?m)^#+ (.*)", (page.parent / path if path else page).read_text())
            assert anchor in ("", *(re.sub(r"[^\w\- ]", "", x.lower()).replace(" ", "-") for x in titles)), (
                page
            )


def holds(whole, part):
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


@pytest.mark.parametrize("folder", sorted(SAMPLES.iterdir()), ids=lambda folder: folder.name)
def test_every_format_still_opens_whole(cli, folder):
    store = BaselineStore(folder / "baselines")
    stored = store.load(store.platforms("sample")[0], "sample", "decode")
    assert stored.baseline.trace.nll.shape == (2, 15) and stored.baseline.floor.scatter > 0
    assert {each.check for each in stored.outcomes if each.state == "sound"} >= {
        "run",
        "rerun",
        "ops",
        "floor",
    }
    packed = store.load(store.platforms(FIXED)[0], FIXED, "zoo-llama-whole")
    assert packed.baseline.trace.nll.shape == (1, 47)
    assert [case.id for case in load_suite(folder / "suite.toml").cases][:2] == ["whole", "decode"]
    results = sorted(folder.glob("*.json"))
    assert results
    for path in results:
        saved = json.loads(path.read_text(encoding="utf-8"))
        assert holds(json.loads(pplreg.load(path).to_json()), saved | {"format": FORMAT})
        assert cli("report", path, "--html", "page.html", "--markdown", "page.md").code in (0, 1)
    assert cli("refresh", "--from", folder / "refresh.json", "--accept-failures").code == 0
    assert BaselineStore(Path("baselines")).load(stored.setup.platform, "sample", "decode").baseline


def test_what_format_1_excused_stays_excused(cli):
    done = cli("report", SAMPLES / "1/known.json")
    assert done.code == 0 and "PASS: 1 known" in done.out


def test_a_failure_that_format_2_stored_is_still_a_failure():
    store = BaselineStore(SAMPLES / "2/baselines")
    stored = store.load(store.platforms("sample")[0], "sample", "dies")
    assert stored.baseline is None and stored.outcomes[0].signature.signal == "SIGABRT"
