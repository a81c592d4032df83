"""What the failing cases of a run have in common."""

from collections.abc import Sequence

from pplreg.core.result import CaseResult, Verdict

_MOST_TRAITS = 3


def _blames_itself(case: CaseResult) -> bool:
    failed = [parity for parity in case.parity if parity.comparison.failed]
    return case.verdict is not Verdict.INCONSISTENT or any(parity.at_fault != "twin" for parity in failed)


def what_failures_share(cases: Sequence[CaseResult]) -> str | None:
    ran = [case for case in cases if case.traits and not case.known]
    failed = [case for case in ran if case.exit_code == 1 and _blames_itself(case)]
    rest = [case for case in ran if case.exit_code == 0]
    if len(failed) < 2:
        return None
    if not rest:
        return "every case that ran fails, so look at what all paths share"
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
        return "most cases fail, on every kind of path, so look at what all paths share"
    if not chosen:
        return f"the {len(failed)} failing cases share no path that the passing ones lack"
    return (
        f"only {', and of those only '.join(chosen)} fail ({len(failed)} of {len(failed) + len(rest)} "
        "such cases)"
    )
