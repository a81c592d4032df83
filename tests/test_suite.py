from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pplreg.core.errors import UsageError
from pplreg.inputs.suite import load_suite
from pplreg.store.baselines import file_name

CASE = '[[case]]\nid = "a"\nmodel = "m.gguf"\n'


@pytest.fixture
def load(tmp_path):
    def write_and_load(text):
        (tmp_path / "suite.toml").write_bytes(text.encode() if isinstance(text, str) else text)
        return load_suite(tmp_path / "suite.toml")

    return write_and_load


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (CASE + "ctx_sise = 3", "did you mean 'ctx_size'"),
        (CASE + "tolerance.totl = 3", "did you mean 'total'"),
        ("[default]\n" + CASE, "did you mean 'defaults'"),
        (CASE + "tolerance.total = nan", "tolerance.total"),
        (CASE + "tolerance.total = 0", "greater than 0"),
        (CASE + "chunks = 0", "chunks is 0"),
        (CASE + "chunks = true", "chunks cannot be true"),
        (CASE + 'quantize = "Q4_KM"', "did you mean 'Q4_K_M'"),
        (CASE + 'flash_attn = "maybe"', "flash_attn"),
        (CASE + 'flash_attn = false\ncache_type_v = "q8_0"', "needs flash attention"),
        (CASE + "matrix.step = []", "at least one value"),
        (
            CASE
            + "".join(
                f"matrix.{key} = {list(range(4, 204))}\n" for key in ("step", "chunks", "ctx_size", "threads")
            ),
            "over the limit",
        ),
        (CASE + CASE.replace('"a"', '"A"'), "two cases have the id"),
        (CASE.replace("[[case]]", "[case]"), "double brackets"),
        (CASE.replace("m.gguf", "hf://no-repo"), "no hub address"),
        ('[[case]]\nid = "a"', "model: field required"),
        ("format = 2\n" + CASE, "Upgrade pplreg"),
        ("", "has no cases"),
        ("id = ", "not valid TOML"),
        (CASE.encode("utf-16"), "Save it as UTF-8"),
        ("#" * (2 << 20), "over the limit of 1 MiB"),
    ],
    ids=range(21),
)
def test_a_wrong_suite_gets_one_clear_message(load, text, words):
    with pytest.raises(UsageError, match=words):
        load(text)


def test_a_suite_as_people_save_it(load):
    clean = load(CASE + 'quantize = "Q4_K_M"\ncache_type_k = "q8_0"\nflash_attn = "on"\n')
    messy = "\ufeff" + (CASE + 'quantize = "q4_k_m"\ncache_type_k = "Q8_0"\nflash_attn = true\n').replace(
        "\n", "\r\n"
    )
    assert load(messy).cases == clean.cases


def test_a_matrix_sweeps_and_names_its_cases(load, tmp_path):
    text = '[defaults]\nenv.A = 1\n[[case]]\nid = "x-{step}"\nmodel = "m.gguf"\nenv.B = "2"\n'
    cases = load(text + 'matrix = { step = [1, 2], flash_attn = ["on", "off"] }').cases
    assert [case.id for case in cases] == [
        f"x-{step}-flash_attn={fa}" for step in (1, 2) for fa in ("on", "off")
    ]
    assert (cases[3].settings.step, cases[3].settings.flash_attn) == (2, "off")
    assert (cases[0].env, Path(cases[0].model)) == ({"A": "1", "B": "2"}, tmp_path / "m.gguf")


def test_selection():
    suite = load_suite("default")
    assert [case.id for case in suite.select(["smollm2-f16"])] == ["smollm2-f16"]
    assert [case.id for case in suite.select(["CTX2048", "moe-*0"])] == ["head128-f16-ctx2048", "moe-q4_0"]
    assert [case.id for case in suite.select(["smollm2-f16-ctx2048"])] == ["smollm2-f16-ctx2048"]  # of `full`
    shards = [case.id for index in (1, 2, 3) for case in suite.select(shard=(index, 3))]
    assert sorted(shards) == sorted(case.id for case in suite.cases)
    with pytest.raises(UsageError, match=r"matches no case of default; `pplreg list` shows them$"):
        suite.select(["smollm2-f16", "nothing"])


@pytest.mark.parametrize(
    "arguments",
    [
        ["-c", "64"],
        ["m.gguf", "--suite", "full"],
        ["--suite", "nope"],
        ["--backend", "cdua"],
        ["--timeout", "0"],
        ["--shard", "3/2"],
        ["--engine", ""],
        ["-k", "nope"],
        ["--json", "."],
    ],
)
def test_a_wrong_command_line_exits_2(cli, arguments):
    done = cli("check", *arguments)
    assert done.code == 2 and "error:" in done.err


@given(st.text(), st.text())
def test_any_id_is_one_file_name_of_its_own(first, second):
    name = file_name(first)
    assert Path(name).name == name and not name.startswith(".") and 0 < len(name) < 120
    assert (name == file_name(second)) == (first == second)
