"""What lets a large result fit one screen: causes, families and the nearest miss."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from pplreg.core.result import CaseResult, Comparison, Measure, Result, Verdict
from pplreg.report import figures
from pplreg.report.changed_code import counted, listed
from pplreg.report.comparisons import MEASURES

FEW_CASES, _FEW_FAILURES = 20, 3
RANDOM_WEIGHTS = (
    "random weights, so a perplexity in the thousands is normal, and only its change means anything"
)
GLOSSARY = (
    "Scatter is how far the log-probabilities moved, on average. The noise floor is how far harmless "
    "rounding moves them."
)


def extent(result: Result) -> str | None:
    """Said wherever only a part of a suite ran."""
    chose = f"-k chose {len(result.planned)} of the suite's {result.suite_size} cases"
    parts = [chose] if result.suite_size and not {*(result.partial or ())} - {"interrupted"} else []
    if result.shard and result.shard[1] > 1 and not result.exploration:
        parts.append(
            f"shard {'/'.join(map(str, result.shard))} ran {len(result.cases)} of {len(result.planned)} cases"
        )
    return f"only a part of the suite ran: {', and '.join(parts)}" if parts else None


def _measures(case: CaseResult) -> Iterable[tuple[Measure, Comparison, str]]:
    sides = [
        (case.comparison, "its baseline"),
        *((each.comparison, f"its {each.twin} twin") for each in case.parity),
    ]
    return ((measure, side, name) for side, name in sides if side for measure in side.measures)


def is_more_accurate(case: CaseResult) -> bool:
    """Nothing else passes beyond its limits."""
    return bool(case.verdict is Verdict.EQUIVALENT and case.comparison and case.comparison.failed)


def nearest_miss(result: Result) -> str | None:
    """Among cases that passed with other bits than their baseline's."""
    passed = [case for case in result.cases if case.verdict is Verdict.EQUIVALENT and not case.known]
    passed = [case for case in passed if not is_more_accurate(case)]
    shares = [
        (abs(measure.value) / measure.limit, case.id, f"{MEASURES[measure.name]} against {side}")
        for case in passed
        for measure, _, side in _measures(case)
        if measure.limit
    ]
    if not shares or result.command != "check":
        return None
    share, name, what = max(shares)
    return f"nearest miss: {name}, where {what} is at {share:.0%} of its limit"


def _cause(case: CaseResult, blamed: Sequence[str]) -> object:
    ops = [each.op for each in case.culprits or ()]
    if case.exit_code != 1:
        return (case.verdict, *case.evidence)
    if case.verdict in (Verdict.CRASHED, Verdict.HUNG):
        return case.verdict, re.sub(r"\d+", "", "".join((*case.evidence[:1], *case.log[-1:])))
    # An audit samples, so a failure in which it named nothing most likely has the others' cause.
    return next((op for op in blamed if op in ops or not ops), case.verdict)


def causes(result: Result, cases: Sequence[CaseResult], apart: bool = False) -> list[list[CaseResult]]:
    """These failing cases in groups, each led by the one that tells its cause best."""
    blamed = list(dict.fromkeys(each.op for each in result.culprits))
    apart = apart or len(cases) <= _FEW_FAILURES or bool(result.exploration)
    groups: dict[object, list[CaseResult]] = {}
    for case in cases:
        story = (figures.status(case), *case.evidence, *case.warnings, *case.log)
        groups.setdefault(story if apart else _cause(case, blamed), []).append(case)
    return [sorted(group, key=lambda case: not case.culprits) for group in groups.values()]


def names(cases: Sequence[CaseResult]) -> str:
    return listed([case.id for case in cases], 4 if len(cases) <= 4 else 2)


def _family(case: CaseResult) -> str:
    """Of a skipped case, a reader asks what it needs."""
    return f"for want of {case.needs}" if case.needs else case.family or "others"


def families(cases: Sequence[CaseResult]) -> list[str]:
    """A sentence for each verdict."""
    by_status: dict[str, Counter[str]] = {}
    for case in cases:
        status = (
            "failing" if case.exit_code == 1 else figures.excuse(case) if case.known else figures.status(case)
        )
        by_status.setdefault(status, Counter())[_family(case)] += 1
    sentences = []
    for status, counts in by_status.items():
        total = f"{counts.total()} {status}"
        parts = listed([f"{count} {name}" for name, count in counts.most_common()], 7)
        sentences.append(total if parts == total else f"{total}: {parts}")
    return sentences


def exploration(result: Result) -> list[str]:
    if not (tally := result.exploration):
        return []
    ops = {op.partition("(")[0] for op in tally.ops}
    types = {op.partition("(")[2] for op in tally.ops} - {""}
    aside = {
        "were refused by the engine": tally.refused,
        "were too noisy or too rare to confirm": tally.undecided,
        "fail on the other build too": tally.older,
        "more failed, and were not looked into": tally.left_over,
    }
    return [
        f"--seed {tally.seed}: judged {counted(tally.judged, 'case')} in {tally.seconds:.0f} s, of "
        f"{counted(len(tally.architectures), 'architecture')}, with {len(ops)} kinds of op "
        f"and {len(types)} types",
        *filter(None, ["; ".join(f"{count} {what}" for what, count in aside.items() if count)]),
        *(
            f"{each.case}: {each.cause}, with {each.trigger} ({counted(each.failures, 'draw')})"
            f"; see {each.report}"
            for each in tally.discoveries
        ),
    ]


def glossary(texts: Iterable[str]) -> list[str]:
    return [GLOSSARY] * any(re.search("scatter|noise floor", text) for text in texts)
