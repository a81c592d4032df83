"""What the written reports say of a result, and in which order."""

import json
from collections.abc import Iterable, Mapping

from pplreg.core.result import CaseResult, Result, Verdict
from pplreg.report import changed_code, figures, overview, speeds

_MOST_CULPRITS = 4
_NO_SETTINGS = ("id", "model", "corpus", "offline_corpus", "parity", "requires")


def worst_first(cases: Iterable[CaseResult]) -> list[CaseResult]:
    """Failures, then what could not be measured, then passes; each by verdict, in the suite's order."""
    order = [*reversed(Verdict), None]

    def place(case: CaseResult) -> tuple[int, bool, int, str]:
        urgency = (1, 125, 0).index(case.exit_code)
        return urgency, case.verdict is Verdict.SKIPPED, order.index(case.verdict), figures.status(case)

    return sorted(cases, key=place)


def nothing_measured(result: Result) -> str | None:
    """Why the run as a whole cannot pass, whatever its cases' verdicts."""
    if result.errors:
        return "\n".join(result.errors)
    if result.interrupted:
        return "the run was interrupted, so it tells only of the cases that had finished"
    if result.idle_gpus:
        return (
            f"on {', '.join(result.idle_gpus)}, every case left its matmuls or its attention to the CPU, "
            "so the GPU was not measured. Check that the device supports them, or pass --backend cpu."
        )
    if result.nothing_ran:
        if any(case.known for case in result.cases):
            return "every case that ran has a failure that hides all else, so nothing was measured"
        return "no case ran, so nothing was measured"
    if result.changes and result.untested:
        return changed_code.way_forward(result.changes)
    return speeds.undecided(result.speeds or ())


def headline(result: Result) -> str:
    """`score` and `ladder` judge nothing, so they do not say PASS."""
    if result.exit_code == 0 and result.command == "score" and len(result.cases) == 1:
        case = result.cases[0]
        return f"perplexity {figures.number(case.ppl)} ± {figures.number(case.ppl_error, '.5f')}"
    if result.exit_code == 0 and result.rungs:
        broken = sum(rung.problem is not None for rung in result.rungs)
        return f"{len(result.rungs)} {'precisions' if result.command == 'ladder' else 'compared'}" + (
            f", {broken} broken" if broken else ""
        )
    return figures.tally(result)


def notes(result: Result) -> list[str]:
    return [*filter(None, (nothing_measured(result), overview.extent(result))), *result.notes]


def answer(result: Result) -> list[str]:
    """What stands between the verdict and the evidence."""
    changes = changed_code.lines(result.changes) if result.changes else []
    return lines([*changes, *overview.exploration(result), *filter(None, [overview.nearest_miss(result)])])


def lines(texts: Iterable[str]) -> list[str]:
    """Single lines that hold no control character."""
    return [figures.printable(line) for text in texts for line in text.split("\n")]


def findings(case: CaseResult) -> list[str]:
    defined = [f"the case is {case_line(case.definition)}"] if case.definition and case.exit_code else []
    return lines([*defined, *case.evidence, *(f"warning: {text}" for text in case.warnings)])


def case_line(keys: Mapping[str, object]) -> str:
    """Its model, and then the settings that are not the usual ones."""
    told = {name: value for name, value in keys.items() if name not in _NO_SETTINGS}
    settings = ", ".join(f"{name}={json.dumps(value).replace(chr(34), '')}" for name, value in told.items())
    return f"{keys.get('model')}{f' with {settings}' * bool(told)}"


def story(case: CaseResult) -> list[str]:
    """The findings, and what to do about them."""
    return findings(case) + lines([f"next: {case.next_command}"] if case.next_command else [])


def culprit_lines(result: Result, most: int | None = None) -> list[str]:
    """One fault shows in every weight type that it touches, so the list can be long."""
    most = most or _MOST_CULPRITS
    told, before = [], ""
    for place, culprit in enumerate(result.culprits[:most], 1):
        details = figures.culprit_details(culprit)  # the ops of a fused kernel share theirs
        told.append(f"{place}. {figures.culprit_title(culprit)}" + f"\n   {details}" * (details != before))
        before = details
    rest = (
        f"{each.op}({each.weight_type})" if each.weight_type else each.op for each in result.culprits[most:]
    )
    return lines([*told, *([f"also wrong: {others}"] if (others := ", ".join(rest)) else [])])


def rung_lines(result: Result) -> list[str]:
    return lines(
        f"{rung.type}: {rung.problem or figures.tensor_types(rung.tensor_types)}" for rung in result.rungs
    )
