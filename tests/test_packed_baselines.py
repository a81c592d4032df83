"""The one file that holds the baselines of the fixed corpus, whole and damaged."""

import json
from pathlib import Path

import pytest
from conftest import snapshot

SUITE = """
[[case]]
id = "{model}"
corpus = "fixed"
optional = true
ctx_size = 32
chunks = 1
threads = 1
parity = []
matrix.model = ["generated://lfm2", "generated://qwen3"]
"""
RUN = ["--suite", "suite.toml"]


@pytest.fixture
def pack(cli):
    Path("suite.toml").write_text(SUITE)
    assert cli("refresh", *RUN).code == 0
    (path,) = Path("baselines").glob("*/fixed/*")
    return path


def test_one_file_serves_every_corpus_and_keeps_the_other_cases(cli, pack, faulty):
    Path("other.txt").write_text("Some other words. " * 100)
    assert set(cli("check", *RUN, "-f", "other.txt", "--strict").verdicts.values()) == {"identical"}
    before = pack.read_text().splitlines()
    assert cli("refresh", *RUN, "-k", "qwen3", "--engine", faulty, fault="rounding").code == 0
    assert [old == new for old, new in zip(before, pack.read_text().splitlines(), strict=True)] == [
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda line: line[:-20], "line 2"),
        (lambda line: line.replace('"trace":"', '"trace":"AAAA'), "line 2"),
        (lambda line: line.replace('"ppl"', '"pll"'), "line 2"),
        (lambda line: f"<<<<<<< ours\n{line}\n=======\n{line}\n>>>>>>> theirs", "lines 3 and 5"),
    ],
)
@pytest.mark.slow_variants
def test_a_damaged_line_is_an_error_of_its_case_until_that_is_refreshed(cli, pack, faulty, damage, words):
    first, second = pack.read_text().splitlines()
    pack.write_text(f"{first}\n{damage(second)}\n")
    done = cli("check", *RUN)
    assert done.verdicts == {"lfm2": "identical", "qwen3": "error"} and words in done.out
    assert cli("refresh", *RUN, "-k", "lfm2", "--engine", faulty, fault="rounding").code == 0
    assert cli("check", *RUN, "-k", "qwen3").code == 125
    assert cli("refresh", *RUN).code == 0 and pack.read_text() == f"{first}\n{second}\n"


@pytest.mark.parametrize("content", ["", "\n\n", "\ufeff"])
@pytest.mark.slow_variants
def test_an_emptied_file_is_an_error(cli, pack, content):
    pack.write_text(content)
    done = cli("check", *RUN)
    assert done.code == 125 and "line 1 is empty" in done.out
    assert cli("refresh", *RUN).code == 0 and cli("check", *RUN, "--strict").code == 0


def test_a_line_that_names_no_case_is_an_error_and_is_never_dropped(cli, pack):
    first, second = pack.read_text().splitlines()
    pack.write_text(f"{first}\n{second[40:]}\n")
    before = snapshot("baselines")
    for command in ("check", "refresh"):
        done = cli(command, *RUN, "-k", "lfm2")
        assert done.code == 125 and "line 2 is no baseline" in done.out
    assert snapshot("baselines") == before


def test_a_lost_line_or_file_does_not_pass_a_strict_check(cli, pack):
    pack.write_text(pack.read_text().splitlines()[0])
    assert cli("check", *RUN, "--strict").verdicts == {"lfm2": "identical", "qwen3": "incomparable"}
    pack.unlink()
    assert cli("check", *RUN, "--strict").code == 125


def test_a_file_as_an_editor_saves_it_is_the_same(cli, pack):
    pack.write_bytes(b"\xef\xbb\xbf" + pack.read_bytes().replace(b"\n", b"\r\n \r\n"))
    assert cli("check", *RUN, "--strict", "--exact").code == 0


def test_a_line_of_a_newer_format_is_never_overwritten(cli, pack):
    lines = (json.dumps(json.loads(line) | {"format": 99}) for line in pack.read_text().splitlines())
    pack.write_text("\n".join(lines))
    before = snapshot("baselines")
    assert cli("refresh", *RUN).code == 125 and snapshot("baselines") == before
