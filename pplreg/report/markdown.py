"""GitHub's Markdown, for a job summary or a pull request.

Text from outside goes only in code spans and blocks: GitHub finds mentions and links even after a backslash.
"""

import re
from collections.abc import Iterable, Sequence

from pplreg.core.result import CaseResult, Result, Verdict
from pplreg.report import comment, figures, outline, overview, speeds
from pplreg.report.changed_code import listed

# A comment on a pull request holds 65,536 characters.
_MOST_STORIES, _MOST_ROWS, _MOST_NAMES, _LONGEST_LOG_LINE = 12, 150, 4, 200
_OF_WORDS: tuple[str, ...] = (
    "case",
    "verdict",
    "model",
    "work",
    "finding",
    "what",
    "is",
    "run",
    "gives",
    "op",
    "shapes",
)
_OF_WORDS += ("why", "kernel", "run by")


def _backticks(text: str, least: int) -> str:
    """A run of them that nothing in the text can close."""
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def code(text: str) -> str:
    text = figures.printable(text) or " "
    ticks, pad = _backticks(text, 1), " " if {text[0], text[-1]} & {"`", " "} else ""
    return f"{ticks}{pad}{text}{pad}{ticks}"


def block(lines: Iterable[str], language: str = "text") -> str:
    text = "\n".join(outline.lines(lines))
    fence = _backticks(text, 3)
    return f"{fence}{language}\n{text}\n{fence}" if text else ""


def _section(title: str, *parts: str) -> list[str]:
    return [f"### {title}", *parts] if any(parts) else []


def _folded(summary: str, body: str) -> str:
    return body and f"<details><summary>{summary}</summary>\n\n{body}\n\n</details>"


def table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    rule = [":--" if column in _OF_WORDS else "--:" for column in columns]
    text = "\n".join(
        "| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |"
        for row in (columns, rule, *rows[:_MOST_ROWS])
    )
    more = f"\n\nThe HTML report has the other {len(rows) - _MOST_ROWS}." if len(rows) > _MOST_ROWS else ""
    return text + more if rows else ""


def _verdict(case: CaseResult) -> str:
    return f"**{figures.status(case)}**" if case.exit_code else figures.status(case)


def _coded(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return table(columns, [list(map(code, row)) for row in rows])


def _cases(result: Result) -> list[str]:
    """The perplexity of random weights would only mislead."""
    if result.rungs or (result.command == "score" and len(result.cases) == 1):
        return []
    cases = outline.worst_first(result.cases)
    real, rest = (
        [c for c in cases if bool(c.ppl and not c.random_weights) == kind] for kind in (True, False)
    )
    models = [[code(case.id), *comment.model_cells(case), _verdict(case)] for case in real]
    by_verdict: dict[str, list[str]] = {}
    for case in rest:
        by_verdict.setdefault(_verdict(case), []).append(case.id)
    others = [[verdict, str(len(ids)), code(listed(ids))] for verdict, ids in by_verdict.items()]
    return [
        *_section("Real models", table(comment.MODEL_COLUMNS, models)),
        *_section("Other cases" if real else "Cases", table(("verdict", "count", "case"), others)),
    ]


def _changes(result: Result) -> list[str]:
    ops = [[code(name), *rest] for name, *rest in comment.changed_ops(result)]
    return [
        *_section("Changed kernels", _coded(("kernel", "run by"), comment.kernels(result))),
        *_section("Changed ops: relative error against float64", table(comment.OP_COLUMNS, ops)),
    ]


def _speeds(result: Result) -> list[str]:
    rows = [[code(cells[0]), *cells[1:]] for cells in map(speeds.cells, result.speeds or ())]
    return _section("Speed", table(speeds.COLUMNS, rows))


def _failures(result: Result) -> list[str]:
    groups, parts = overview.causes(result, outline.worst_first(c for c in result.cases if c.exit_code)), []
    for cases in groups[:_MOST_STORIES]:
        first, names = cases[0], ", ".join(code(case.id) for case in cases[:_MOST_NAMES])
        more = f" and {len(cases) - _MOST_NAMES} more" if len(cases) > _MOST_NAMES else ""
        log = block(line[:_LONGEST_LOG_LINE] for line in first.log)
        parts += [
            f"### {names}{more}: {figures.status(first)}",
            f"The evidence is that of {code(first.id)}."
            * any(case.evidence != first.evidence for case in cases),
            block(outline.findings(first)),
            _folded("The end of the engine's log", log),
            f"Next:\n\n{block([first.next_command], 'sh')}" if first.next_command else "",
        ]
    if untold := sum(map(len, groups[_MOST_STORIES:])):
        parts.append(f"The HTML report has the evidence for {untold} more.")
    return parts


def _remarks(result: Result) -> list[str]:
    """What a passing case has to say: its warnings, why it was skipped, how far a hunt went."""
    told: dict[str, list[str]] = {}
    for case in (case for case in result.cases if not case.exit_code):
        skipped = case.verdict is Verdict.SKIPPED and not case.needs
        telling = skipped or figures.fails_as_known(case) or result.command == "variance"
        for text in (*(case.evidence if telling else ()), *(f"warning: {text}" for text in case.warnings)):
            told.setdefault(text, []).append(case.id)
    if len(result.cases) > overview.FEW_CASES:  # a comment has no room for the evidence of each known failure
        known = {text for case in result.cases if case.known for text in case.evidence}
        known |= {f"warning: {text}" for case in result.cases if case.known for text in case.warnings}
        told = {text: ids for text, ids in told.items() if text not in known}
    return [
        f"{', '.join(ids) if len(ids) <= _MOST_NAMES else f'{ids[0]} and {len(ids) - 1} more'}: {text}"
        for text, ids in told.items()
    ]


def _ladder(result: Result) -> list[str]:
    rungs = [[rank, code(name), *rest] for rank, name, *rest in map(figures.rung_cells, result.rungs)]
    spreads = [[code(name), *rest] for name, *rest in map(figures.divergence_cells, result.divergences or ())]
    return _section(
        "Against the reference",
        table(figures.RUNG_COLUMNS, rungs),
        table(figures.DIVERGENCE_COLUMNS, spreads),
        figures.DIVERGENCE_LEGEND * bool(spreads),
        block(outline.rung_lines(result)),
    )


def render(result: Result) -> str:
    notes = [*result.notes, *_remarks(result)]
    parts = [
        f"## pplreg {result.command}: {outline.headline(result)}",
        table(("what", "is"), [[name, code(value)] for name, value in comment.setup(result)]),
        block([*filter(None, [outline.nothing_measured(result)]), *overview.exploration(result)]),
        *_section("Culprits, likeliest first", block(outline.culprit_lines(result))),
        *_failures(result),
        *_changes(result),
        *_cases(result),
        *_speeds(result),
        *_ladder(result),
        *_section("Not tested", _coded(("what", "why"), comment.untested(result))),
        *_section("To repeat it", block(result.repeat or (), "sh")),
        _folded("Notes", block(notes)),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"
