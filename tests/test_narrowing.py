"""`--quick`, `--op` and `--skip` run a part of the suite, say so, and leave out nothing that is needed."""

from pathlib import Path

import pytest
from checkouts import commit_all, edit, write
from conftest import edit_suite

import pplreg
from pplreg.core.runs import Role

ROPE_LINE = "    int position = *(int *)node->src[1]->data;\n"
MORE_CASES = """
[[case]]
id = "again"
chunks = 4

[[case]]
id = "no-flash"
flash_attn = "off"
step = 5
"""


@pytest.fixture
def four_cases(suite):
    """`again` has the shapes of `whole`, and more work."""
    Path("suite.toml").write_text(Path("suite.toml").read_text() + MORE_CASES)
    edit_suite('parity = ["whole-chunk"]', "parity = []")
    return suite


@pytest.fixture
def quick(cli, four_cases, checkout):
    return lambda *more: cli(
        "check", *four_cases, "--engine", "checkout", "--against", "master", "--quick", *more
    )


def add_to_rope(line):
    edit(ROPE_LINE, f"{ROPE_LINE}    {line}\n")


def traced(requests):
    return [each for each in requests if each.request.role is Role.TRACED]


def test_quick_runs_each_shape_once_and_traces_the_base_once(cli, quick, requests):
    add_to_rope("scale(node, 0, 0, 2);")
    done, first = quick("--json", "saved.json"), len(traced(requests))
    saved = pplreg.load("saved.json")
    assert done.code == 0 and [case.id for case in saved.cases] == ["whole", "decode", "no-flash"]
    assert all("partial" in text.splitlines()[0] for text in (done.out, cli("report", "saved.json").out))
    edit("scale(node, 0, 0, 2);", "scale(node, 0, 0, 3);")
    requests.clear()
    assert quick().code == 0 and (first, len(traced(requests))) == (6, 3)  # `again` starts as `whole` does


@pytest.mark.parametrize(("tokens", "case"), [(1, "decode"), (5, "no-flash"), (64, "whole")])
@pytest.mark.slow_variants
def test_quick_catches_a_fault_of_any_one_shape(quick, tokens, case):
    add_to_rope(f"scale(node, 0, ggml_nelements(node), 1 + 0.2f * (node->ne[2] == {tokens}));")
    done = quick()
    assert done.code == 1 and done.verdicts[case] == "regressed"


@pytest.mark.slow
def test_quick_gives_many_shapes_a_screening_and_looks_closer_at_one_that_fails(quick, requests):
    edit_suite('[[case]]\nid = "again"\nchunks = 4\n', "")
    steps = list(range(17, 26))
    Path("suite.toml").write_text(
        f'{Path("suite.toml").read_text()}[[case]]\nid = "s"\nmatrix.step = {steps}\n'
    )
    add_to_rope("scale(node, 0, ggml_nelements(node), 1 + 0x2p-23f);")
    done = quick()
    screened = [case["id"] for case in done.json["cases"] if not case.get("audit")]
    assert done.code == 0 and len(screened) >= 4
    assert len(done.verdicts) == 12 and "partial" in done.out.splitlines()[0]
    assert f"the other {len(screened)} are judged by their logits" in done.out
    name = next(name for name in screened if name.startswith("s-"))
    edit("1 + 0x2p-23f);", f"1 + 0.2f * (node->ne[2] == {name.removeprefix('s-step=')}));")
    requests.clear()
    done = quick()
    assert done.code == 1 and done.case(name)["audit"] and len(traced(requests)) <= 7


def test_quick_runs_the_case_whose_twin_alone_reaches_the_change(quick):
    edit_suite('flash_attn = "off"\n', "")
    edit_suite('id = "decode"', 'id = "decode"\nparity = ["flash-attn"]')
    edit('    if (on("softmax-gain"))', "    if (1)")
    done = quick()
    assert (done.code, done.verdicts) == (1, {"decode": "inconsistent"})


def test_quick_finds_a_line_that_the_first_choice_of_cases_does_not_run(quick):
    edit_suite("chunks = 4", "chunks = 4\nrope_freq_base = 1234.0")
    add_to_rope("if (((float *)node->op_params)[5] == 1234) {\n        scale(node, 0, 9, 2);\n    }")
    done = quick()
    assert done.code == 1 and done.verdicts["again"] == "regressed"


@pytest.mark.parametrize(
    ("change", "code", "why"),
    [
        (lambda: write("docs/ops.md", "Words.\n"), 0, "no kernel of this build has changed"),
        (lambda: write("ggml/src/more.c", "void unused() {\n}\n"), 125, "no case was seen to run the change"),
        (lambda: write("ggml/src/more.S", "nop\n"), 0, "cannot be traced"),
        (lambda: add_to_rope("if (node->ne[2] == 5) abort();"), 1, "the engine died while it was traced"),
    ],
)
@pytest.mark.slow_variants
def test_quick_runs_the_whole_suite_where_it_cannot_choose(quick, change, code, why):
    change()
    done = quick()
    assert done.code == code and why in done.out and "--quick runs the whole suite" in done.out
    assert len(done.json["planned"]) == 4 and not done.json.get("partial")


def test_quick_without_a_base_runs_the_whole_suite(cli, suite):
    done = cli("check", *suite, "--quick")
    assert (done.code, len(done.verdicts)) == (0, 2) and "--quick runs the whole suite" in done.out


def test_quick_passes_over_a_case_that_is_known_to_fail(quick):
    edit_suite('id = "whole"', 'id = "whole"\nknown = "it is wrong on some machines"')
    commit_all()
    add_to_rope("scale(node, 0, 0, 2);")
    assert set(quick().verdicts) == {"again", "decode", "no-flash"}


@pytest.mark.parametrize("recorded_first", [False, True])
def test_op_chooses_the_cases_that_run_it(cli, four_cases, recorded_first):
    if recorded_first:
        assert cli("refresh", *four_cases).code == 0
    done = cli("check", *four_cases, "--op", "soft_max")
    assert list(done.verdicts) == ["no-flash"] and done.json["partial"] == ["--op"]
    assert len(cli("check", *four_cases, "--op", "SOFT_MAX,FLASH_ATTN_EXT").verdicts) == 4


def test_an_op_that_no_case_runs_is_refused(cli, suite):
    done = cli("check", *suite, "--op", "SWIGLO")
    assert done.code == 2 and "SWIGLU" in done.err


def test_op_keeps_a_case_that_dies_before_its_ops_are_known(cli, four_cases, faulty):
    done = cli("check", *four_cases, "--engine", faulty, "--op", "SOFT_MAX", fault="softmax-abort")
    assert (done.code, done.verdicts) == (1, {"no-flash": "crashed"})


def test_skip_leaves_cases_out_and_says_so(cli, suite):
    done = cli("check", *suite, "--skip", "dec*")
    assert (done.code, done.verdicts) == (0, {"whole": "identical"}) and "partial" in done.out.splitlines()[0]
    assert [cli("check", *suite, "--skip", pattern).code for pattern in ("*", "misspelt")] == [2, 2]
    assert [case.id for case in pplreg.check("suite.toml", skip="whole", backend="cpu").cases] == ["decode"]


def test_shards_cannot_be_narrowed(cli, suite):
    assert cli("check", *suite, "--quick", "--shard", "1/2").code == 2
