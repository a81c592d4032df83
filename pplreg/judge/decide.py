"""From findings to the verdict. No other code gives one."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from pplreg.core.findings import Finding, Findings, Kind
from pplreg.core.result import CaseResult, Verdict


@dataclass(frozen=True)
class Policy:
    strict: bool = False
    exact: bool = False
    recording: bool = False  # `refresh` is there to accept a change
    # What the case's declared failure covers here: all of it, or only its twin on this machine's CPU.
    known: Literal["case", "cpu-twin"] | None = None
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
    Rule(Kind.BEYOND_TOLERANCE, Verdict.REGRESSED, acceptable=True),
    Rule(Kind.ERROR_GREW, Verdict.REGRESSED, acceptable=True),
    Rule(Kind.ROUNDING, Verdict.REGRESSED, "exact", acceptable=True),
    Rule(Kind.MORE_EXACT, Verdict.REGRESSED, "exact", acceptable=True),
    Rule(Kind.WRONG_OP, Verdict.INCONSISTENT),
    Rule(Kind.DISAGREEMENT, Verdict.INCONSISTENT),
    Rule(Kind.FLOOR_TOO_HIGH, Verdict.INCONSISTENT),
    Rule(Kind.ERROR, Verdict.ERROR),
    Rule(Kind.TOO_NOISY, Verdict.ERROR),
    Rule(Kind.BASELINE_UNUSABLE, Verdict.ERROR),
    Rule(Kind.LIMIT_TOO_WIDE, Verdict.ERROR, acceptable=True),
    Rule(Kind.LEFT_THE_GPU, Verdict.ERROR, "strict", acceptable=True),
    Rule(Kind.NOT_AUDITED, Verdict.ERROR, "strict", acceptable=True),
    Rule(Kind.NO_BASELINE, Verdict.INCOMPARABLE, acceptable=True),
    Rule(Kind.OTHER_VARIABLES, Verdict.INCOMPARABLE, "strict", acceptable=True),
    Rule(Kind.OTHER_BACKEND, Verdict.INCOMPARABLE, "strict", acceptable=True),
    Rule(Kind.NO_BASELINE_HERE, Verdict.INCOMPARABLE, "exact", acceptable=True),
    Rule(Kind.ROUNDING_ACROSS_PLATFORMS, Verdict.INCOMPARABLE, "exact", acceptable=True),
    Rule(Kind.NO_BASELINE_YET, Verdict.SKIPPED, "exact", acceptable=True),
    Rule(Kind.MORE_EXACT, Verdict.EQUIVALENT, acceptable=True),
    Rule(Kind.ROUNDING, Verdict.EQUIVALENT, acceptable=True),
    Rule(Kind.ROUNDING_ACROSS_PLATFORMS, Verdict.EQUIVALENT, acceptable=True),
    Rule(Kind.SAME_BITS, Verdict.IDENTICAL, acceptable=True),
    Rule(Kind.TWIN_AGREES, Verdict.EQUIVALENT, acceptable=True),
    Rule(Kind.NO_BASELINE_HERE, Verdict.SKIPPED, acceptable=True),
    Rule(Kind.NO_BASELINE_YET, Verdict.SKIPPED, acceptable=True),
    Rule(Kind.SKIPPED, Verdict.SKIPPED),
)
# A fault can show as noise that no limit can judge, so a declared failure covers these too.
_NOISE = (Kind.TOO_NOISY, Kind.LIMIT_TOO_WIDE)
_STEADY = (Kind.FLOOR_TOO_HIGH, Kind.WRONG_OP)  # a change can be seen behind these
# How a result from before `acceptable` was stored tells that a twin did not finish.
_UNFINISHED_TWIN = ("this happened in the case's twin", "the same case with", "no noise floor can be")


@dataclass(frozen=True)
class Decision:
    verdict: Verdict | None  # None where nothing was judged and nothing went wrong, as in `score`
    acceptable: bool  # as a baseline
    rules: Sequence[Rule] = ()  # all that applied, the deciding one first
    unanswered: Sequence[str] = ()  # planned checks with no finding
    declared: Sequence[Finding] = ()  # covered by the case's known failure
    older: Sequence[Finding] = ()  # the --against engine has them too
    excused: bool = False  # it passes only because those are set aside
    mended: bool = False  # the known failure had its chance, and did not show


def _rules(findings: Iterable[Finding], policy: Policy) -> list[Rule]:
    kinds = {finding.kind for finding in findings}
    return [
        rule
        for rule in PRECEDENCE
        if rule.kind in kinds and (not rule.only_if or getattr(policy, rule.only_if))
    ]


def fails(finding: Finding, policy: Policy | None = None) -> bool:
    return any(rule.verdict.exit_code == 1 for rule in _rules([finding], policy or Policy()))


def is_fault(finding: Finding, policy: Policy | None = None) -> bool:
    """It fails, or shows noise that may be a fault."""
    return finding.kind in _NOISE or fails(finding, policy)


def _in_scope(finding: Finding, policy: Policy) -> bool:
    return policy.known == "case" or bool(policy.known and finding.twin and finding.twin.kind == "cpu")


def decide(findings: Findings, policy: Policy) -> Decision:
    everything = [finding for found in findings.values() for finding in found]
    unanswered = [check for check, found in findings.items() if not found]
    declared = [f for f in everything if _in_scope(f, policy) and is_fault(f, policy)]
    if declared and policy.known == "case":  # it is expected to fail, so nothing else is asked of it
        rules = _rules(declared, policy)
        return Decision(rules[0].verdict, False, rules, declared=declared, excused=True)

    older = [f for f in everything if f.older and not any(f is other for other in declared)]
    set_aside = [*declared, *older]
    standing = [f for f in everything if not any(f is other for other in set_aside)]
    rules = _rules(standing, policy)
    # A fault of the case's own run that is older than the change still hides the change.
    hidden = any(finding.twin is None and finding.kind not in _STEADY for finding in older)
    if unanswered or hidden:
        rules = sorted({*rules, Rule(Kind.ERROR, Verdict.ERROR)}, key=PRECEDENCE.index)
    if policy.recording:  # what stops the recording is told before what it would accept
        rules.sort(key=lambda rule: rule.acceptable)
    verdict = rules[0].verdict if rules else None
    chance = (
        verdict in (Verdict.IDENTICAL, Verdict.EQUIVALENT)
        if policy.known == "case"
        else any(f.kind is Kind.TWIN_AGREES and _in_scope(f, policy) for f in standing)
    )
    return Decision(
        verdict,
        acceptable=bool(rules) and all(rule.acceptable for rule in rules) and not older,
        rules=rules,
        unanswered=unanswered,
        declared=declared,
        older=older,
        excused=bool(set_aside) and verdict is not None and verdict.exit_code == 0,
        mended=chance and not set_aside,
    )


def is_acceptable(saved: CaseResult) -> bool:
    """Whether a saved case may become a baseline."""
    if saved.acceptable is not None:
        return saved.acceptable
    return (
        saved.verdict in (Verdict.IDENTICAL, Verdict.EQUIVALENT, Verdict.REGRESSED, Verdict.INCOMPARABLE)
        and not any(parity.comparison.failed for parity in saved.parity)
        and not any(line.startswith(_UNFINISHED_TWIN) for line in saved.evidence)
    )
