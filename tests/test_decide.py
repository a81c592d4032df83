"""The precedence of verdicts, as a table."""

import ast
from dataclasses import dataclass
from itertools import permutations
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import pplreg
from pplreg.core.findings import Finding, Kind, Twin
from pplreg.core.outcomes import EXCUSED
from pplreg.judge.decide import PRECEDENCE, Policy, decide

FAILURES = ["CRASH", "HANG", "NONFINITE", "VARIANCE", "BEYOND_TOLERANCE", "DISAGREEMENT", "FLOOR_TOO_HIGH"]
FAILURES += ["ERROR_GREW", "WRONG_OP", "ABILITY_LOST"]
UNMEASURED = ["ERROR", "TOO_NOISY", "BASELINE_UNUSABLE", "LIMIT_TOO_WIDE", "NO_BASELINE", "DOUBTED_OP"]


@dataclass(frozen=True)
class Found(Finding):
    name: str

    @property
    def kind(self):
        return Kind[self.name]


def found(word):
    """As "CRASH", or "CRASH/cpu/inherited" for one in the CPU twin that the reference has too."""
    name, *marks = word.split("/")
    twin = next((Twin(mark, "", "") for mark in marks if mark not in EXCUSED), None)
    return Found(name, twin=twin, standing=next((mark for mark in marks if mark in EXCUSED), None))


def policy(words):
    return Policy(**dict.fromkeys(words.split(), True))


# The findings, the policy; the verdict, whether `refresh` may accept it, and whether a failure is excused.
TABLE = [
    ("SAME_BITS TWIN_AGREES", "strict exact", "identical", True, False),
    ("ROUNDING TWIN_AGREES", "strict", "equivalent", True, False),
    ("ROUNDING", "exact", "regressed", True, False),
    ("SKIPPED", "strict exact", "skipped", True, False),
    ("CRASH HANG", "", "crashed", False, False),
    ("HANG NONFINITE", "", "hung", False, False),
    ("NONFINITE VARIANCE", "", "nonfinite", False, False),
    ("VARIANCE BEYOND_TOLERANCE", "", "nondeterministic", False, False),
    ("BEYOND_TOLERANCE DISAGREEMENT/cpu", "", "regressed", False, False),
    ("SAME_BITS DISAGREEMENT/cpu ERROR", "", "inconsistent", False, False),
    ("FLOOR_TOO_HIGH NO_BASELINE", "", "inconsistent", False, False),
    ("BEYOND_TOLERANCE ERROR/cpu", "", "regressed", False, False),
    ("SAME_BITS TOO_NOISY/cpu", "", "error", False, False),
    ("BASELINE_UNUSABLE TWIN_AGREES", "", "error", False, False),
    ("LIMIT_TOO_WIDE TWIN_AGREES", "", "error", True, False),
    ("NO_BASELINE TWIN_AGREES", "", "incomparable", True, False),
    # Ops against exact arithmetic.
    ("ROUNDING WRONG_OP", "", "inconsistent", False, False),
    ("NO_BASELINE WRONG_OP", "recording", "inconsistent", False, False),
    ("ROUNDING ERROR_GREW", "", "regressed", True, False),
    ("MORE_EXACT", "strict", "equivalent", True, False),
    ("MORE_EXACT", "exact", "regressed", True, False),
    ("ROUNDING DOUBTED_OP", "recording", "error", False, False),
    # Fallbacks.
    ("SAME_BITS LEFT_THE_GPU OTHER_VARIABLES OTHER_BACKEND", "exact", "identical", True, False),
    ("SAME_BITS LEFT_THE_GPU", "strict", "error", True, False),
    ("SAME_BITS OTHER_VARIABLES", "strict", "incomparable", True, False),
    ("BEYOND_TOLERANCE OTHER_VARIABLES", "strict", "regressed", True, False),
    ("ROUNDING_ACROSS_PLATFORMS OTHER_BACKEND", "strict", "incomparable", True, False),
    ("ROUNDING_ACROSS_PLATFORMS", "", "equivalent", True, False),
    ("ROUNDING_ACROSS_PLATFORMS", "exact", "incomparable", True, False),
    ("NO_BASELINE_HERE TWIN_AGREES", "", "equivalent", True, False),
    ("NO_BASELINE_HERE", "", "skipped", True, False),
    ("NO_BASELINE_HERE TWIN_AGREES", "exact", "incomparable", True, False),
    ("JUDGED_BY_ITSELF TWIN_AGREES", "strict", "equivalent", True, False),
    ("JUDGED_BY_ITSELF TWIN_AGREES", "exact", "skipped", True, False),
    ("JUDGED_BY_ITSELF DISAGREEMENT/fusion", "exact", "inconsistent", False, False),
    # `refresh` is told what stops it.
    ("BEYOND_TOLERANCE", "recording", "regressed", True, False),
    ("BEYOND_TOLERANCE DISAGREEMENT/cpu", "recording", "inconsistent", False, False),
    ("BEYOND_TOLERANCE ERROR/cpu", "recording", "error", False, False),
    # Failures that are excused.
    ("CRASH/known", "", "crashed", True, True),
    ("NO_BASELINE DISAGREEMENT/whole-chunk/known", "strict", "inconsistent", True, True),
    ("ERROR DISAGREEMENT/whole-chunk/declared", "", "error", False, False),
    ("ROUNDING WRONG_OP/inherited", "", "equivalent", True, True),
    ("SAME_BITS NONFINITE/cpu/known", "", "identical", True, True),
    ("BEYOND_TOLERANCE NONFINITE/cpu/known", "", "regressed", True, False),
    ("NO_BASELINE NONFINITE/cpu/known", "", "incomparable", True, False),
    ("SAME_BITS DISAGREEMENT/cpu/inherited CRASH/flash-attn", "", "crashed", False, False),
    ("JUDGED_BY_ITSELF VARIANCE/inherited", "", "nondeterministic", True, True),
]


@pytest.mark.parametrize(("findings", "words", "verdict", "acceptable", "excused"), TABLE)
def test_precedence(findings, words, verdict, acceptable, excused):
    for order in permutations(map(found, findings.split())):
        decision = decide({"checks": order}, policy(words))
        assert (decision.verdict, decision.acceptable, decision.excused) == (verdict, acceptable, excused)


def test_a_planned_check_with_no_finding_is_not_measured():
    decision = decide({"baseline": [found("SAME_BITS")], "parity": []}, Policy())
    assert (decision.verdict, decision.acceptable, decision.unanswered) == ("error", False, ["parity"])
    assert decide({"scoring": [found("CRASH")], "baseline": []}, Policy()).verdict == "crashed"


def test_every_kind_of_finding_has_a_rule():
    assert {rule.kind for rule in PRECEDENCE} == set(Kind) - {Kind.NOTHING_WRONG}


@given(st.sets(st.sampled_from([kind.name for kind in Kind]), min_size=1), st.booleans(), st.booleans())
def test_nothing_hides_a_failure_or_a_gap(names, strict, exact):
    verdict = decide({"checks": [found(name) for name in names]}, Policy(strict, exact)).verdict
    if names & set(FAILURES):
        assert verdict.exit_code == 1
    elif names & set(UNMEASURED):
        assert verdict.exit_code != 0


def test_no_other_code_sets_a_verdict():
    setters = set()
    for path in Path(pplreg.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            stores = (
                isinstance(node, ast.Attribute) and node.attr == "verdict" and isinstance(node.ctx, ast.Store)
            )
            passes = isinstance(node, ast.keyword) and node.arg == "verdict"
            if stores or passes:
                setters.add(f"{path.name}: {ast.unparse(node)}")
    copied_into_a_report = {"junit.py: verdict=case.verdict"}
    assert setters - copied_into_a_report == {"case_record.py: verdict=decision.verdict"}
