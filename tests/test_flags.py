"""A flag is known by its whole name, so that a mistyped or foreign one never runs something else."""

from pathlib import Path

import pytest

from pplreg.cli.main import main
from pplreg.cli.parser import make_parser

COMMANDS = ["check", "refresh", "score", "variance", "locate", "explore", "speed", "ladder", "compare"]
COMMANDS += ["doctor", "list"]
UNKNOWN = [
    "-hff",
    "-hfd=a/b",
    "-de",
    "-tb",
    "-ncmoed",
    "-fit",
    "-mg",
    "-vv",
    "-vh",
    "-v=h",
    "-t4",
    "-jx",
    "--hel",
]


def exit_code(*words):
    with pytest.raises(SystemExit) as stop:
        main(words)
    return stop.value.code


@pytest.mark.parametrize(
    "command", [[], ["report", "r.json"], ["repro", "r.json"], ["init", "m.gguf"], *([x] for x in COMMANDS)]
)
def test_an_unknown_flag_is_refused_by_name(command, capsys):
    for flag in UNKNOWN:
        for words in ([flag, "1"], ["--help", flag]):
            assert exit_code(*command, *words) == 2
            assert f"unrecognized arguments: {flag}." in capsys.readouterr().err


def test_a_prefix_is_no_flag(cli):
    done = cli("check", "-d", 4096)
    assert done.code == 2 and "unrecognized arguments: -d. `pplreg check --help`" in done.err


def test_values_may_be_joined_or_negative():
    words = [
        "check",
        "-k=-odd",
        "-j4",
        "-t",
        "4",
        "-ngl",
        "-1",
        "-ctk=q8_0",
        "--timeout",
        "-.5",
        "--",
        "-m.gguf",
    ]
    given = make_parser().parse_args(words)
    assert (given.select, given.jobs, given.threads, given.gpu_layers) == (["-odd"], 4, 4, "-1")
    assert (given.cache_type_k, given.timeout, given.model) == ("q8_0", -0.5, "-m.gguf")


@pytest.mark.parametrize(
    ("words", "code"), [(["-h"], 0), (["-hff", "a"], 2), (["-h", "-x"], 2), (["-k", "-h"], 2)]
)
def test_only_real_help_leaves_an_old_report_in_place(tmp_path, words, code):
    (report := Path(tmp_path, "r.json")).write_text("an earlier pass")
    assert exit_code("check", "--json", str(report), *words) == code
    assert report.exists() == (code == 0)
