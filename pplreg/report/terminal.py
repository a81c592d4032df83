"""The result as a table, followed by the evidence for whatever did not pass."""

import errno
import io
import math
import os
from collections import Counter
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from pplreg.core.case import FIXED
from pplreg.core.result import CaseResult, Result, Verdict
from pplreg.report import figures, outline
from pplreg.report.case_record import OLDER

_STYLES = {0: "green", 1: "bold red", 125: "yellow"}
_PIPED_WIDTH = 200  # a log has no width, and a wrapped table cannot be searched
_PLOT_WIDTH = 40
_MOST_UNFOLDED = 20


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """rich would exit with 1, which means that the kernels are wrong."""
        raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE))


def make_console(stderr: bool = False) -> Console:
    console = _Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _PIPED_WIDTH
    return console


def line(console: Console, text: str, style: str | None = None) -> None:
    console.print(Text(figures.printable(text), style=style or ""), soft_wrap=True)


def _table(
    console: Console, columns: Sequence[str], rows: Iterable[Sequence[str | Text]], left: set[str]
) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for column in columns:
        table.add_column(column, justify="left" if column in left else "right", overflow="fold")
    for row in rows:
        table.add_row(*(Text(figures.printable(cell)) if isinstance(cell, str) else cell for cell in row))
    console.print(table)
    console.print()


def _style(case: CaseResult) -> str:
    if case.known:
        return "cyan"
    return "dim" if case.verdict is Verdict.SKIPPED else _STYLES[case.exit_code]


def _folded(result: Result) -> list[CaseResult]:
    """The zoo's cases that do not fail the run, where they would bury the rest."""
    quiet = [case for case in result.cases if case.corpus == FIXED and not case.exit_code]
    return quiet if len(quiet) > _MOST_UNFOLDED else []


def _case_table(console: Console, result: Result) -> None:
    columns = ["case", "perplexity", "baseline", "change", "verdict"]
    folded = _folded(result)
    # The evidence below says what each of these needs.
    folded += [
        case for case in result.cases if folded and case.verdict is Verdict.SKIPPED and not case.corpus
    ]
    hidden = {case.id for case in folded}
    rows: list[list[str | Text]] = [
        [
            case.id,
            figures.number(case.ppl),
            figures.number(case.baseline_ppl),
            figures.change(case.change),
            Text(figures.status(case), style=_style(case)),
        ]
        for case in result.cases
        if case.id not in hidden
    ]
    for (status, style), count in Counter((figures.status(c), _style(c)) for c in folded).most_common():
        name = f"{count} more case{'s' * (count > 1)}"
        rows.append([name, *[""] * (len(columns) - 2), Text(status, style=style)])
    _table(console, columns, rows, {"case", "verdict"})


def _evidence(console: Console, result: Result) -> None:
    """Cases with the very same story, such as a missing model, tell it once."""
    stories: dict[tuple[str, ...], list[CaseResult]] = {}
    folded = {case.id for case in _folded(result)}
    for case in sorted(result.cases, key=lambda case: (case.exit_code != 0, case.exit_code == 1)):
        plain = case.verdict is Verdict.IDENTICAL and result.command != "variance"
        told = [] if plain or case.update == "new" or case.id in folded else case.evidence
        story = (*told, *(f"warning: {text}" for text in case.warnings), *(f"| {text}" for text in case.log))
        if case.id in folded and case.known:  # `-k` shows its evidence
            story = (case.known if case.known == OLDER else f"known failure: {case.known}",)
        if story:
            stories.setdefault((figures.status(case), *story), []).append(case)
    for (status, *lines), cases in stories.items():
        names = (
            ", ".join(case.id for case in cases)
            if len(cases) <= 4
            else f"{cases[0].id} and {len(cases) - 1} more"
        )
        if not cases[0].exit_code and len(lines) == 1:
            line(console, f"{names}: {lines[0]}", "dim")
            continue
        line(console, f"{names}: {status}", _style(cases[0]))
        for text in lines:
            for part in text.split("\n"):
                line(console, f"  {part}")
        if cases[0].next_command:
            line(console, f"  next: {cases[0].next_command}", "bold")
    if stories:
        console.print()


def _ladder(console: Console, result: Result) -> None:
    _table(console, figures.RUNG_COLUMNS, map(figures.rung_cells, result.rungs), {"type"})
    for rung in result.rungs:
        line(
            console,
            f"{rung.type}: {rung.problem or figures.tensor_types(rung.tensor_types)}",
            "red" if rung.problem else None,
        )
    drawn = sorted(
        ((r.file_bytes or 0, r.kl_divergence, r.type) for r in result.rungs if r.rank and r.kl_divergence),
        reverse=True,
    )
    if drawn:
        low = math.log10(min(divergence for _, divergence, _ in drawn)) - 0.5
        scale = _PLOT_WIDTH / (math.log10(max(divergence for _, divergence, _ in drawn)) - low)
        console.print()
        rows = [
            [
                name,
                figures.size(count),
                f"{'#' * max(1, round((math.log10(divergence) - low) * scale))} {divergence:.2g}",
            ]
            for count, divergence, name in drawn
        ]
        title = "KL divergence, on a log scale (shorter is better)"
        _table(console, ["type", "file", title], rows, {"type", title})


def _score(console: Console, case: CaseResult) -> None:
    total, running = 0.0, []
    for count, chunk in enumerate(case.chunks, 1):
        total += math.log(chunk.ppl) if chunk.ppl else math.nan
        running.append(f"[{count}]{math.exp(total / count):.4f},")
    # A rich table takes longer over a whole corpus than a GPU takes to score a tenth of it.
    rows = (f"{n:5}  {figures.number(chunk.ppl):>10}" for n, chunk in enumerate(case.chunks, 1))
    print("chunk  perplexity", *rows, sep="\n", file=console.file)
    line(console, "".join(running))
    line(
        console,
        f"Final estimate: PPL = {figures.number(case.ppl)} +/- {figures.number(case.ppl_error, '.5f')}",
    )


def show(result: Result, console: Console) -> None:
    if heading := figures.heading(result):
        line(console, heading, "bold")
    scored = result.command == "score"
    if scored and (provenance := result.cases[0].provenance):
        run = provenance.run
        line(
            console,
            f"{run.layers_offloaded}/{run.layers} layers offloaded, {run.threads} threads, tensors: "
            f"{figures.tensor_types(provenance.tensor_types)}",
        )
        _score(console, result.cases[0])
    elif result.rungs:
        _ladder(console, result)
    elif not scored and result.platform:
        _case_table(console, result)
    _evidence(console, result)
    for text in outline.culprit_lines(result):
        line(console, text, "bold" if text[0].isdigit() else None)
    for note in outline.notes(result):
        line(console, f"note: {note}")
    if result.command not in ("score", "ladder") or result.exit_code:
        line(console, figures.tally(result), _STYLES[result.exit_code])


def render(result: Result) -> str:
    show(
        result,
        Console(file=(text := io.StringIO()), width=_PIPED_WIDTH, color_system=None, force_jupyter=False),
    )
    return text.getvalue()
