"""Markdown, annotations, JUnit and tables, each read back as its consumer reads it."""

import csv
import io
import math
import re
import time
from urllib.parse import unquote
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import report_samples as samples
from markdown_it import MarkdownIt
from report_samples import CONTROLS_SHOWN, HOSTILE, SAMPLES

from pplreg.core.result import CaseResult, Result, Verdict
from pplreg.report import annotations, junit, markdown, saving, tables
from pplreg.store.results import load_result

SHOWN = HOSTILE + CONTROLS_SHOWN
FORMATS = ("markdown", "junit", "html", "chunks_csv", "tokens_csv")


def parse_markdown(result: Result) -> ElementTree.Element:
    page = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(markdown.render(result))
    return ElementTree.fromstring(f"<body>{page}</body>")


def texts(parent: ElementTree.Element, path: str) -> list[str]:
    return ["".join(element.itertext()) for element in parent.iterfind(path)]


def rows(table: ElementTree.Element) -> list[list[str]]:
    return [texts(row, "td") for row in table.iterfind("tbody/tr")]


def table_under(page, heading):
    parts = list(page)
    return rows(parts[next(at for at, part in enumerate(parts) if part.text == heading) + 1])


def parse_annotations(result: Result) -> list[tuple[str, str]]:
    found = [
        re.fullmatch("::error title=([^:,]*)::(.*)", line) for line in annotations.render(result).splitlines()
    ]
    return [(unquote(match[1]), unquote(match[2])) for match in found]


def parse_junit(result: Result) -> ElementTree.Element:
    return ElementTree.fromstring(junit.render(result).encode())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", SAMPLES)
def test_every_result_renders_in_every_format(name):
    result = SAMPLES[name]()
    for kind in FORMATS:
        assert saving.render(result, kind).encode().endswith(b"\n")
    suite = parse_junit(result)
    assert (suite.get("failures") != "0") == (result.exit_code == 1)
    assert (suite.get("failures") == suite.get("errors") == "0") == (result.exit_code == 0)
    assert bool(parse_annotations(result)) == bool(result.exit_code)
    for frame in tables.FRAMES.values():
        assert frame(result).dtypes.equals(frame(SAMPLES["empty"]()).dtypes)


def test_a_saved_result_renders_as_the_live_one():
    result = samples.mixed()
    saved = Result.model_validate_json(result.to_json())
    for kind in FORMATS:
        assert saving.render(saved, kind) == saving.render(result, kind)


def test_markdown_tells_of_failures_first():
    result = samples.mixed()
    page, wrong = parse_markdown(result), result.cases[2]
    assert texts(page, "h2")[0].startswith("pplreg check: FAIL: 1 error, 1 crashed")
    assert rows(page.find("table"))[0] == ["tested", str(result.engine)]
    assert texts(page, "h3") == [
        "dead: crashed",
        "nan: nonfinite",
        "racy: nondeterministic",
        "split: inconsistent",
        "wrong: regressed",
        "absent: error",
        "Cases",
        "Not tested",
        "To repeat it",
    ]
    blocks = texts(page, "pre")
    assert any("\n".join(wrong.evidence) in each for each in blocks)
    assert "pplreg locate -k wrong\n" in blocks
    assert texts(page, "details/pre")[0] == "  loading\nassert failed\n"
    assert texts(page, "details/pre")[-1].splitlines() == [
        *result.notes,
        "close: warning: ROPE newly ran on the CPU",
    ]
    assert table_under(page, "Not tested") == [["1 case", "for want of a GPU"]]
    assert ["regressed", "1", "wrong"] in table_under(page, "Cases")
    assert f"{wrong.ppl:.4f}" not in "".join(texts(page, ".//td"))  # its weights are random


def test_markdown_folds_many_passes_but_no_failure():
    passes = [CaseResult(id=f"case{at}", verdict=Verdict.IDENTICAL) for at in range(30)]
    page = parse_markdown(samples.with_cases(*passes, samples.regressed()))
    assert table_under(page, "Cases") == [
        ["regressed", "1", "wrong"],
        ["identical", "30", "case0, case1, case2, case3 and 26 more"],
    ]


def test_the_comment_gives_the_changed_op_and_a_real_models_divergence(cli, tiny, small, faulty):
    builds = [tiny, *small, "--engine", faulty, "--against", "bundled"]
    cli("check", *builds, "--json", "r.json", fault="scale")
    page = parse_markdown(load_result("r.json"))
    ((op, before, now, cases, shapes),) = table_under(page, "Changed ops: relative error against float64")
    assert (op, cases) == ("SWIGLU", "1") and float(before) < 1e-6 < 0.01 < float(now) and " x 32" in shapes
    ((*_, kl, same_top, verdict),) = table_under(page, "Real models")
    (exact,) = cli("compare", *builds, fault="scale").json["divergences"]
    assert 0.05 * exact["kl"]["mean"] < float(kl) < exact["kl"]["mean"] and verdict == "regressed"
    assert same_top == f"{exact['same_top']:.1%}" and "--against bundled" in texts(page, "pre")[-1]


def test_markdown_fits_a_comment_and_says_what_it_left_out():
    cases = [
        CaseResult(
            id=f"case{at}",
            verdict=Verdict.CRASHED,
            evidence=[f"died {chr(0x4E00 + at)}"],
            log=["x" * 5000] * 12,
        )
        for at in range(2000)
    ]
    text = markdown.render(samples.with_cases(*cases))
    assert len(text) < 65_536
    assert "evidence for 1988 more" in text and "1,996 more" in text


def test_markdown_tells_a_shared_story_once():
    cases = [CaseResult(id=name, verdict=Verdict.ERROR, evidence=["no model"]) for name in "abcdef"]
    assert texts(parse_markdown(samples.with_cases(*cases)), "h3") == [
        "a, b, c, d and 2 more: error",
        "Cases",
        "To repeat it",
    ]


def test_markdown_of_the_other_commands():
    score = samples.real("score")
    assert f"perplexity {score.cases[0].ppl:.4f}" in texts(parse_markdown(score), "h2")[0]
    ladder = parse_markdown(samples.broken_ladder())
    assert texts(ladder, "h2") == ["pplreg ladder: 3 precisions, 1 broken"]
    assert [row[:2] for row in table_under(ladder, "Against the reference")] == [
        ["1", "F16"],
        ["2", "Q8_0"],
        ["broken", "Q4_0"],
    ]
    assert "1. RMS_NORM on cpu (tensor norm-1, layer 1" in "".join(
        texts(parse_markdown(samples.located()), "pre")
    )


@pytest.mark.parametrize("make", [samples.hostile, samples.hostile_ladder])
def test_markdown_keeps_outside_text_in_code(make):
    page = parse_markdown(make())
    assert not {"script", "img", "a"} & {element.tag for element in page.iter()}
    assert SHOWN in texts(page, ".//td/code")
    for element in page.iter():
        assert "@someone" not in (element.tail or "")
        assert element.tag == "code" or "@someone" not in (element.text or "")


def test_markdown_keeps_backticks_at_the_ends_of_an_id():
    assert ["skipped", "1", f"`{SHOWN}`"] in table_under(parse_markdown(samples.hostile()), "Cases")


def test_an_annotation_for_each_case_that_did_not_pass():
    found = dict(parse_annotations(samples.mixed()))
    assert [title.split(":")[0] for title in found] == ["dead", "nan", "racy", "split", "wrong", "absent"]
    assert found["absent: error"] == "absent: error\nno such model\nName another."
    assert found["wrong: regressed"].endswith("\nnext: pplreg locate -k wrong")


def test_outside_text_cannot_start_another_workflow_command():
    ((title, message),) = parse_annotations(samples.hostile())
    assert title == f"{SHOWN}: regressed"
    assert message.split("\n")[1] == SHOWN


def test_a_change_that_refresh_accepts_is_no_failure():
    result = samples.with_cases(
        samples.regressed().model_copy(update={"update": "changed"}), command="refresh"
    )
    assert annotations.render(result) == ""
    assert parse_junit(result).get("failures") == "0"


def test_junit_keeps_failures_errors_and_skips_apart():
    result = samples.mixed()
    root = parse_junit(result)
    for element in (root, root.find("testsuite")):
        assert [element.get(key) for key in ("tests", "failures", "errors")] == ["9", "5", "1"]
    assert root.find("testsuite").get("skipped") == "1"
    cases = {case.get("name"): case for case in root.iter("testcase")}
    assert cases["wrong"].find("failure").get("type") == "regressed"
    assert cases["wrong"].findtext("failure").endswith("next: pplreg locate -k wrong")
    assert float(root.find(".//property[@name='wrong.ppl']").get("value")) == result.cases[2].ppl
    assert cases["absent"].find("error").get("message") == "error: no such model"
    assert cases["gpu"].find("skipped").get("message") == "skipped: needs a GPU"
    assert cases["dead"].findtext("system-err") == "  loading\nassert failed"
    assert [child.tag for child in cases["same"]] == ["system-out"]


# The attributes and the children that the schema of Jenkins' xUnit plugin allows, of those that are used.
JENKINS_ALLOWS = {
    "testsuites": ("name tests failures errors time", "testsuite"),
    "testsuite": ("name tests failures errors skipped time timestamp", "properties testcase system-out"),
    "properties": ("", "property"),
    "property": ("name value", ""),
    "testcase": ("name classname time", "failure error skipped system-out system-err"),
    **dict.fromkeys(("failure", "error", "skipped"), ("type message", "")),
    **dict.fromkeys(("system-out", "system-err"), ("", "")),
}


@pytest.mark.parametrize("name", SAMPLES)
def test_junit_keeps_to_the_schema_of_jenkins(name):
    for element in parse_junit(SAMPLES[name]()).iter():
        attributes, children = (set(names.split()) for names in JENKINS_ALLOWS[element.tag])
        assert set(element.attrib) <= attributes and {child.tag for child in element} <= children


def test_a_run_of_skips_alone_is_no_pass():
    result = SAMPLES["all_skipped"]()
    root = parse_junit(result)
    assert (root.find("testsuite").get("skipped"), root.get("errors")) == ("2", "1")
    assert "NOT MEASURED" in texts(parse_markdown(result), "h2")[0]
    assert len(parse_annotations(result)) == 1


def test_junit_holds_characters_that_xml_forbids():
    case = parse_junit(samples.hostile()).find(".//testcase")
    assert case.get("name") == SHOWN
    assert case.findtext("system-err").startswith(SHOWN)


def test_the_table_of_cases():
    result = samples.mixed()
    frame = tables.cases(result).set_index("case")
    assert frame.exit_code.tolist() == [case.exit_code for case in result.cases]
    assert frame.verdict["wrong"] == "regressed"
    assert frame.change["wrong"] == result.cases[2].change
    assert frame.scatter["wrong"] > frame.scatter_limit["wrong"] > frame.scatter["close"]
    assert math.isnan(frame.ppl["nan"])
    assert tables.cases(samples.real("score")).verdict.isna().all()


def test_merged_cases_keep_their_own_engines():
    frame = tables.cases(samples.merged())
    assert frame.platform[1] == "cuda-h100"
    assert ["abc1234" in engine for engine in frame.engine] == [False, True]


def test_the_csv_of_chunks():
    frame = pd.read_csv(io.StringIO(tables.chunks_csv(samples.mixed())), keep_default_na=False, na_values="")
    wrong = frame[frame.case == "wrong"]
    assert wrong.chunk.tolist() == [1, 2, 3, 4]
    assert wrong.chunk[wrong.nll_change.abs() > wrong.nll_limit].tolist() == [samples.FAULT_CHUNK]
    np.testing.assert_allclose(wrong.change, wrong.ppl / wrong.baseline_ppl - 1, atol=1e-12)
    assert frame[frame.case == "nan"].ppl.isna().tolist() == [False, True, False, True]


def test_the_csv_of_tokens():
    case = samples.regressed()
    frame = pd.read_csv(io.StringIO(tables.tokens_csv(samples.with_cases(samples.skipped(), case))))
    assert list(frame) == [
        "case",
        "chunk",
        "position",
        "nll",
        "baseline_nll",
        "change",
        "distance",
        "entropy",
    ]
    assert np.array_equal(frame.nll.to_numpy(np.float32), case.trace.nll.ravel())
    assert math.exp(frame.baseline_nll.mean()) == pytest.approx(case.baseline_ppl)
    off = frame[frame.distance > samples.FAULT_NATS / 10]
    assert set(off.chunk) == {samples.FAULT_CHUNK}
    assert off.position.tolist() == list(
        range(samples.FAULT_POSITION, samples.FIRST_POSITION + samples.SCORED)
    )
    np.testing.assert_allclose(off.change, samples.FAULT_NATS, atol=1e-5)


def test_tokens_without_a_baseline_have_no_change():
    frame = tables.tokens(samples.real("score"))
    assert frame.nll.notna().all() and frame[["baseline_nll", "change", "distance"]].isna().all(axis=None)


def test_a_table_of_150_000_tokens_is_quick():
    result = samples.with_cases(samples.regressed(repeats=1250))
    started = time.process_time()
    assert len(tables.tokens(result)) > 150_000
    assert time.process_time() - started < 2


def test_the_table_of_rungs():
    result = samples.broken_ladder()
    frame = tables.rungs(result).set_index("type")
    assert frame["rank"].tolist() == [1, 2, pd.NA]
    assert frame.kl_divergence["Q8_0"] == result.rungs[1].kl_divergence
    assert frame.change_low["Q8_0"] < frame.change["Q8_0"] < frame.change_high["Q8_0"]


@pytest.mark.parametrize("render", [tables.chunks_csv, tables.tokens_csv])
@pytest.mark.parametrize(
    ("name", "cell"),
    [
        *((name, f"'{name}") for name in ("+1", "-1", "@SUM(1)", " =1", "\uff1d1", HOSTILE)),
        ("a;=1", "a;'=1"),
        ("\t=1\r\n", r"\t=1\r\n"),
        ("q4-k,m", "q4-k,m"),
    ],
)
def test_no_cell_is_a_formula(render, name, cell):
    result = samples.with_cases(samples.equivalent(name))
    lines = list(csv.DictReader(io.StringIO(render(result))))
    assert {line["case"] for line in lines} == {cell}
    assert not any(line["change"].startswith("'") for line in lines)
    assert tables.chunks(result).case[0] == name
