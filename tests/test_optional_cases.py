"""Cases that came after someone's baselines or engine, and the one file that holds their baselines."""

import json
import shutil
from pathlib import Path

import pytest
from conftest import edit_suite, snapshot

from pplreg.inputs.suite import load_suite
from pplreg.store.files import shipped

NEWER = """
[[case]]
id = "newer-{model}"
corpus = "fixed"
optional = true
parity = []
matrix.model = ["generated://qwen3", "generated://lfm2"]
"""


@pytest.fixture
def grown(suite):
    with Path("suite.toml").open("a") as file:
        file.write(NEWER)
    return [*suite, "-k", "newer"]


@pytest.fixture
def pack(cli, grown):
    assert cli("refresh", *grown).code == 0
    (path,) = Path("baselines").glob("*/fixed/*")
    return path


def test_a_newer_case_gets_every_twin_and_a_note_also_under_strict(cli, grown, faulty):
    done = cli("check", *grown, "--strict")
    assert (done.code, set(done.verdicts.values())) == (0, {"equivalent"}) and "are newer than" in done.out
    assert {twin["twin"] for twin in done.case()["parity"]} >= {"flash-attn", "fusion", "threads"}
    assert cli("check", *grown, "--strict", "--engine", faulty, fault="fused-bias").code == 1
    exact = cli("check", *grown, "-k", "whole", "--strict", "--exact")
    assert (exact.code, exact.verdicts["newer-qwen3"]) == (0, "skipped")
    assert {case.get("needs") for case in exact.json["cases"]} == {None, "a baseline"}


def test_with_no_baselines_at_all_it_is_not_measured(cli, grown):
    assert cli("check", *grown, "--baselines", "empty").code == 125


def test_the_first_releases_baselines_pass_the_built_in_suite(cli):
    platform = cli("score", "generated://tiny", "-f", "sample", "-c", 16, "--chunks", 1).json["platform"]
    if not (shipped("baselines") / platform).exists():
        pytest.skip("this platform has no shipped baselines")
    shutil.copytree(shipped("baselines") / platform / "sample", f"baselines/{platform}/sample")
    done = cli("check", "--strict", "-f", "sample", "-k", "moe-f16", "-k", "zoo-gpt-oss-step1")
    assert (done.code, done.verdicts) == (0, {"moe-f16": "identical", "zoo-gpt-oss-step1": "equivalent"})


def test_one_file_serves_every_corpus_and_keeps_the_other_cases(cli, grown, pack, faulty):
    Path("other.txt").write_text("Some other words. " * 100)
    assert set(cli("check", *grown, "-f", "other.txt", "--strict").verdicts.values()) == {"identical"}
    before = pack.read_text().splitlines()
    assert (
        cli(
            "refresh", "--suite", "suite.toml", "-k", "newer-qwen3", "--engine", faulty, fault="rounding"
        ).code
        == 0
    )
    after = pack.read_text().splitlines()
    assert [old == new for old, new in zip(before, after, strict=True)] == [True, False]


@pytest.mark.parametrize(
    "damage",
    [
        lambda line: line[:-20],
        lambda line: line.replace('"trace":"', '"trace":"AAAA'),
        lambda line: f"<<<<<<< ours\n{line}\n=======\n{line}\n>>>>>>> theirs",
    ],
)
def test_a_damaged_line_is_an_error_of_its_case_until_it_is_refreshed(cli, grown, pack, damage):
    whole = pack.read_text()
    first, second = whole.splitlines()
    pack.write_text(f"{first}\n{damage(second)}\n")
    done = cli("check", *grown)
    assert done.verdicts == {"newer-qwen3": "error", "newer-lfm2": "identical"} and "corrupt" in done.out
    assert cli("refresh", *grown).code == 0 and pack.read_text() == whole


def test_a_line_of_a_newer_format_is_never_overwritten(cli, grown, pack):
    pack.write_text(
        "".join(
            json.dumps(json.loads(line) | {"format": 99}) + "\n" for line in pack.read_text().splitlines()
        )
    )
    before = snapshot("baselines")
    assert cli("refresh", *grown).code == 125 and snapshot("baselines") == before


def test_an_engine_that_lacks_the_architecture_skips_it_unless_it_had_it(cli, grown, prefix):
    for library in prefix.glob("lib/libllama.so*"):
        library.write_bytes(library.read_bytes().replace(b"lfm2\0", b"lfm0\0"))
    older = [*grown, "--engine", prefix]
    done = cli("check", *older, "--strict")
    assert (done.code, done.verdicts["newer-lfm2"]) == (
        0,
        "skipped",
    ) and "unknown model architecture" in done.out
    assert cli("check", *grown, "--against", prefix).verdicts["newer-lfm2"] == "equivalent"
    assert cli("check", *older, "--against", "bundled").verdicts["newer-lfm2"] == "error"
    assert cli("refresh", *grown).code == 0
    assert cli("check", *older, "--strict").verdicts["newer-lfm2"] == "error"


def test_the_terminal_counts_many_passing_cases_and_tells_a_known_failure_in_a_line(cli):
    few_models = [f"generated://{name}" for name in ("llama", "llama3", "phi2", "gpt-oss", "recurrent")]
    quick = [f"-k={c.id}" for c in load_suite("default").cases if c.model in few_models and not c.known]
    done = cli("check", *quick, "-k", "zoo-known-shift-yarn")
    lines = done.out.splitlines()
    assert done.code == 0 and len(done.verdicts) > 20 and len(lines) < 15
    assert "zoo-known-shift-yarn: known failure" in done.out and "newer than" not in done.out
    assert "disagrees with plain decoding" in cli("check", "-k", "zoo-known-shift-yarn").out


@pytest.mark.parametrize(("needed", "verdict"), [("llama", "equivalent"), ("not-yet-written", "skipped")])
def test_a_case_can_ask_for_an_engine_of_some_age(cli, grown, needed, verdict):
    edit_suite("optional = true", f'optional = true\nneeds_architecture = "{needed}"')
    assert cli("check", *grown, "-k", "whole").verdicts["newer-qwen3"] == verdict
