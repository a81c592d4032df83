"""`speed`. The fault that it must find is a sleep, many times as long as the work."""

import math
from pathlib import Path

import numpy as np
import pytest

from pplreg.core.result import exit_code
from pplreg.core.speed import Speed
from pplreg.judge.speed import ratio, student

MODEL = ["generated://tiny", "-c", 32, "-t", 1, "--duration", 0.5]


def test_students_quantiles():
    assert [student(freedom, 0.05) for freedom in (1, 5, 30)] == pytest.approx(
        [12.706, 2.571, 2.042], rel=2e-3
    )
    assert student(5, 0.01) == pytest.approx(4.032, rel=2e-3)


def test_the_interval_holds_though_processes_differ_and_the_load_comes_in_bursts():
    random = np.random.default_rng(0)

    def one_round():
        times = np.exp(random.normal(0, 0.03, 2) + random.normal(0, 0.02, (5, 2))) * [1.1, 1]
        return times * np.where(random.random((5, 2)) < 0.1, 3, 1)

    intervals = [ratio([one_round() for _ in range(8)], among=1)[1:] for _ in range(300)]
    assert sum(low < 1 / 1.1 < high for low, high in intervals) >= 280
    assert np.median([math.log(high / low) for low, high in intervals]) < 0.1


@pytest.mark.parametrize(("low", "high", "code"), [(0.96, 1.0, 0), (0.9, 0.97, 125), (0.85, 0.94, 1)])
def test_only_a_whole_interval_decides(low, high, code):
    rates = {"tokens_per_second": 1, "against_tokens_per_second": 1}
    keys = {"workload": "w", "regime": "prompt", "tokens": 1, "ratio": low, "rounds": 6, **rates}
    assert exit_code(Speed(**keys, low=low, high=high, least=0.95)) == code


def test_a_slowdown_fails_its_own_regime_and_joins_a_check(cli, suite, faulty):
    builds = ["--engine", faulty, "--against", "bundled"]
    done = cli("speed", *MODEL, *builds, "--max-slowdown", 20, "--junit", "r.xml", fault="slow")
    by_regime = {each["regime"]: each for each in done.json["speeds"]}
    assert done.code == 1 and list(by_regime) == ["prompt", "small batches", "generation"]
    assert (
        by_regime["generation"]["high"] < 0.8
        and by_regime["prompt"]["high"] > by_regime["generation"]["high"]
    )
    assert "beyond --max-slowdown" in done.out and "<failure" in Path("r.xml").read_text()
    Path("last.json").rename("speed.json")
    assert cli("check", *suite, *builds, "--json", "check.json").code == 0
    joined = cli("report", "check.json", "speed.json", "--markdown", "comment.md", "--html", "page.html")
    assert joined.code == 1 and all(
        words in Path("comment.md").read_text() for words in ("2 identical", "### Speed")
    )
    assert cli("check", *suite, "--json", "other.json").code == 0
    assert "of different builds" in cli("report", "other.json", "speed.json").err


def test_an_op_is_timed_alone_and_at_a_depth(cli, faulty):
    words = [*MODEL, "--engine", faulty, "--against", "bundled", "-d", "0,100", "--op", "rope"]
    done = cli("speed", *words, "--max-slowdown", 500000, fault="slow")
    rows = {(x["regime"], x.get("depth"), x.get("op")): x for x in done.json["speeds"]}
    assert done.code == 0 and len(rows) == 12 and "generation at depth 100, ROPE alone" in done.out
    alone, whole = rows["generation", 100, "ROPE"], rows["generation", 100, None]
    assert alone["ratio"] < whole["ratio"] < 0.8 and alone["share"] > 0.3
    assert "does not run SSM_SCAN" in cli("speed", *words, "--op", "ssm_scan").err


def test_only_a_row_that_is_still_open_gets_more_rounds(cli, monkeypatch):
    """Real intervals depend on the machine's load, so the prompt's is made wide and the others narrow."""
    intervals = {}

    def interval(rounds, among):
        return intervals.setdefault(id(rounds), (1, 0.99, 1.01) if intervals else (1, 0.5, 2))

    monkeypatch.setattr("pplreg.commands.speed.ratio", interval)
    done = cli("speed", *MODEL, "--against", "bundled", "--max-slowdown", 5)
    still_open, *settled = (row["rounds"] for row in done.json["speeds"])
    assert done.code == 125 and still_open >= 6 and settled == [4, 4]


@pytest.mark.parametrize(
    ("words", "told"),
    [
        ([], "--against"),
        (["--against", "bundled", "--max-slowdown", -1], "a percentage"),
        (["--duration", 0], "over 0"),
        (["-d", "4k"], "no list of numbers"),
    ],
)
def test_wrong_options(cli, words, told):
    done = cli("speed", *words)
    assert done.code == 2 and told in done.err
