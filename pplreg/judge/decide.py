"""From findings to the verdict. No other code gives one."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from pplreg.core.findings import Finding, Findings, Kind, each_finding
from pplreg.core.outcomes import EXCUSED, Outcome
from pplreg.core.result import Verdict, exit_code


@dataclass(frozen=True)
class Policy:
    strict: bool = False
    exact: bool = False
    recording: bool = False  # `refresh` is there to accept a change
    stored_baselines: bool = True  # not an --against engine


@dataclass(frozen=True)
class Rule:
    kind: Kind
    verdict: Verdict
    only_if: Literal["strict", "exact"] | None = None
    acceptable: bool = False  # the run may still become a baseline


# The first rule that meets a finding gives the verdict.
PRECEDENCE = (
    Rule(Kind.CRASH, Verdict.CRASHED),
    Rule(Kind.HANG, Verdict.HUNG),
    Rule(Kind.NONFINITE, Verdict.NONFINITE),
    Rule(Kind.VARIANCE, Verdict.NONDETERMINISTIC),
    Rule(Kind.ABILITY_LOST, Verdict.REGRESSED),
    Rule(Kind.BEYOND_TOLERANCE, Verdict.REGRESSED, acceptable=True),
    Rule(Kind.ERROR_GREW, Verdict.REGRESSED, acceptable=True),
    Rule(Kind.ROUNDING, Verdict.REGRESSED, "exact", acceptable=True),
    Rule(Kind.MORE_EXACT, Verdict.REGRESSED, "exact", acceptable=True),
    Rule(Kind.HAZARD, Verdict.INCONSISTENT),
    Rule(Kind.WRONG_OP, Verdict.INCONSISTENT),
    Rule(Kind.DISAGREEMENT, Verdict.INCONSISTENT),
    Rule(Kind.FLOOR_TOO_HIGH, Verdict.INCONSISTENT),
    Rule(Kind.ERROR, Verdict.ERROR),
    Rule(Kind.DOUBTED_OP, Verdict.ERROR),
    Rule(Kind.TOO_NOISY, Verdict.ERROR),
    Rule(Kind.BASELINE_UNUSABLE, Verdict.ERROR),
    Rule(Kind.LIMIT_TOO_WIDE, Verdict.ERROR, acceptable=True),
    Rule(Kind.LEFT_THE_GPU, Verdict.ERROR, "strict", acceptable=True),
    Rule(Kind.NO_BASELINE, Verdict.INCOMPARABLE, acceptable=True),
    Rule(Kind.OTHER_VARIABLES, Verdict.INCOMPARABLE, "strict", acceptable=True),
    Rule(Kind.OTHER_BACKEND, Verdict.INCOMPARABLE, "strict", acceptable=True),
    Rule(Kind.NO_BASELINE_HERE, Verdict.INCOMPARABLE, "exact", acceptable=True),
    Rule(Kind.ROUNDING_ACROSS_PLATFORMS, Verdict.INCOMPARABLE, "exact", acceptable=True),
    Rule(Kind.JUDGED_BY_ITSELF, Verdict.SKIPPED, "exact", acceptable=True),
    Rule(Kind.MORE_EXACT, Verdict.EQUIVALENT, acceptable=True),
    Rule(Kind.ROUNDING, Verdict.EQUIVALENT, acceptable=True),
    Rule(Kind.ROUNDING_ACROSS_PLATFORMS, Verdict.EQUIVALENT, acceptable=True),
    Rule(Kind.SAME_BITS, Verdict.IDENTICAL, acceptable=True),
    Rule(Kind.TWIN_AGREES, Verdict.EQUIVALENT, acceptable=True),
    Rule(Kind.NO_BASELINE_HERE, Verdict.SKIPPED, acceptable=True),
    Rule(Kind.JUDGED_BY_ITSELF, Verdict.SKIPPED, acceptable=True),
    Rule(Kind.SKIPPED, Verdict.SKIPPED, acceptable=True),
)
_COMPARED = (Kind.SAME_BITS, Kind.ROUNDING, Kind.ROUNDING_ACROSS_PLATFORMS, Kind.MORE_EXACT)


@dataclass(frozen=True)
class Decision:
    verdict: Verdict | None  # None where nothing was judged and nothing went wrong, as in `score`
    acceptable: bool  # as a baseline, leaving aside the failures that are excused
    rules: Sequence[Rule] = ()  # all that applied, the deciding one first
    unanswered: Sequence[str] = ()  # planned checks with no finding
    excused: bool = False  # it passes only because a failure is set aside


def _rules(findings: Iterable[Finding], policy: Policy) -> list[Rule]:
    kinds = {finding.kind for finding in findings}
    return [
        rule
        for rule in PRECEDENCE
        if rule.kind in kinds and (not rule.only_if or getattr(policy, rule.only_if))
    ]


def outcomes_of(findings: Iterable[Finding]) -> list[Outcome]:
    """A check is sound only if nothing else became of it."""
    outcomes = list(dict.fromkeys(filter(None, (finding.outcome for finding in findings))))
    spoiled = {(each.check, each.subject) for each in outcomes if each.state != "sound"}
    return [each for each in outcomes if each.state != "sound" or (each.check, each.subject) not in spoiled]


def _on_the_host(finding: Finding) -> bool:
    return finding.twin is not None and finding.twin.kind == "cpu"


def decide(findings: Findings, policy: Policy) -> Decision:
    unanswered = [check for check, found in findings.items() if not found]
    excused = [each for each in each_finding(findings) if each.standing in EXCUSED]
    rules = _rules((each for each in each_finding(findings) if each.standing not in EXCUSED), policy)
    # A case that is known to fail needs no baseline, unless only its twin on the host's CPU does.
    if any(each.standing != "inherited" and not _on_the_host(each) for each in excused):
        rules = [rule for rule in rules if rule.kind is not Kind.NO_BASELINE]
    if unanswered:
        rules = sorted({*rules, Rule(Kind.ERROR, Verdict.ERROR)}, key=PRECEDENCE.index)
    if policy.recording:  # what stops the recording is told before what it would accept
        rules.sort(key=lambda rule: rule.acceptable)
    acceptable = bool(rules or excused) and all(rule.acceptable for rule in rules)
    passes = not rules or not exit_code(rules[0].verdict) or (policy.recording and acceptable)
    # Unless its logits have passed a comparison, the excused failure is all there is to say of the case.
    if excused and passes and not any(rule.kind in _COMPARED for rule in rules):
        rules = _rules(excused, policy)
    return Decision(
        rules[0].verdict if rules else None, acceptable, rules, unanswered, bool(excused) and passes
    )
