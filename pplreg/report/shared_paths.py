"""What the failing cases of a run have in common."""

from collections.abc import Sequence

from pplreg.core.result import CaseResult, Verdict

_MOST_TRAITS = 3


def _blames_itself(case: CaseResult) -> bool:
    failed = [parity for parity in case.parity if parity.comparison.failed]
    return case.verdict is not Verdict.INCONSISTENT or any(parity.at_fault != "twin" for parity in failed)


def _has_other_bits(case: CaseResult) -> bool:
    """Another platform's bits differ anyway."""
    now, then = case.provenance, case.baseline_provenance
    return bool(
        now and then and now.platform == then.platform and case.comparison and case.comparison.measures
    )


def what_failures_share(cases: Sequence[CaseResult]) -> str | None:
    """A fault also changes cases that are too noisy to fail, so the line is drawn at other bits."""
    ran = [case for case in cases if case.traits and not case.known]
    failed = [case for case in ran if case.exit_code == 1 and _blames_itself(case)]
    rest = [case for case in ran if case.exit_code == 0 and not _has_other_bits(case)]
    if len(failed) < 2:
        return None
    touched = [case for case in ran if case.exit_code == 0 and _has_other_bits(case)]
    failed, verb = [*failed, *touched], "changed" if touched else "fail"
    if not rest:
        return f"every case that ran {'changed' if touched else 'fails'}, so look at what all paths share"
    shared = [trait for trait in failed[0].traits if all(trait in case.traits for case in failed)]
    chosen: list[str] = []
    while shared and rest and len(chosen) < _MOST_TRAITS:  # each time, the trait that rules most passes out
        best = min(shared, key=lambda trait: sum(trait in case.traits for case in rest))
        remaining = [case for case in rest if best in case.traits]
        if len(remaining) == len(rest):
            break
        chosen.append(best)
        rest = remaining
    if not chosen and len(failed) >= 2 * len(rest):
        return f"most cases {verb}, on every kind of path, so look at what all paths share"
    # Where most cases with those traits pass, the cause is something else, such as a size.
    if not chosen or len(rest) > len(failed):
        return None
    return (
        f"only {', and of those only '.join(chosen)} {verb} ({len(failed)} of {len(failed) + len(rest)} "
        "such cases)"
    )
