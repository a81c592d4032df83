"""Prints a result."""

import errno
import io
import math
import os
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from pplreg.core.result import CaseResult, Result
from pplreg.report import figures, overview, speeds
from pplreg.report.verdict_screen import STYLES, Line, Screen, style

_PIPED_WIDTH = 200  # a log has no width, and a wrapped table cannot be searched
_PLOT_WIDTH = 40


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
    console.print()
    console.print(table)


def _lines(console: Console, lines: Iterable[Line]) -> None:
    for each in lines:
        line(console, *each)


def _case_table(console: Console, cases: Sequence[CaseResult]) -> None:
    rows: list[list[str | Text]] = [
        [
            case.id,
            figures.number(case.ppl) + ("*" if case.random_weights else " "),
            figures.number(case.baseline_ppl),
            figures.change(case.change),
            Text(figures.status(case), style=style(case)),
        ]
        for case in cases
    ]
    _table(console, ["case", "perplexity", "baseline", "change", "verdict"], rows, {"case", "verdict"})
    if any(case.random_weights for case in cases):
        line(console, f"* The model has {overview.RANDOM_WEIGHTS}.", "dim")


def _verdict(console: Console, screen: Screen) -> None:
    result = screen.result
    answer, failures, remarks = (
        list(part) for part in (screen.answer(), screen.failures(), screen.remarks())
    )
    _lines(console, [*answer, *([("", None), *failures] if failures else [])])
    if result.speeds:
        _table(console, speeds.COLUMNS, map(speeds.cells, result.speeds), {"model", "work", "finding"})
        line(console, speeds.LEGEND, "dim")
    if result.platform and result.command not in ("score", "ladder", "compare") and (rows := screen.rows()):
        _case_table(console, rows)
    _lines(console, [*screen.families(), *remarks, *screen.notes()])
    _lines(
        console,
        ((text, "dim") for text in overview.glossary(text for text, _ in (*answer, *failures, *remarks))),
    )


def _ladder(console: Console, result: Result) -> None:
    _table(console, figures.RUNG_COLUMNS, map(figures.rung_cells, result.rungs), {"model"})
    if result.divergences:
        _table(
            console, figures.DIVERGENCE_COLUMNS, map(figures.divergence_cells, result.divergences), {"model"}
        )
        line(console, figures.DIVERGENCE_LEGEND)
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
    if len(drawn) > 1:
        low = math.log10(min(divergence for _, divergence, _ in drawn)) - 0.5
        scale = _PLOT_WIDTH / (math.log10(max(divergence for _, divergence, _ in drawn)) - low)
        rows = [
            [
                name,
                figures.size(count),
                f"{'#' * max(1, round((math.log10(divergence) - low) * scale))} {divergence:.2g}",
            ]
            for count, divergence, name in drawn
        ]
        title = "KL divergence, on a log scale (shorter is better)"
        _table(console, ["model", "file", title], rows, {"model", title})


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


def show(result: Result, console: Console, verbose: bool = False) -> None:
    """The verdict is also the last line, where a log is read from."""
    judged = result.command not in ("score", "ladder", "compare") or result.exit_code
    verdict = [(figures.tally(result), STYLES[result.exit_code])] if judged else []
    _lines(console, [*verdict, *((text, "bold") for text in [figures.heading(result)] if text)])
    if result.command == "score" and (provenance := result.cases[0].provenance):
        run = provenance.run
        line(
            console,
            f"{run.layers_offloaded}/{run.layers} layers offloaded, {run.threads} threads, tensors: "
            f"{figures.tensor_types(provenance.tensor_types)}",
        )
        _score(console, result.cases[0])
    elif result.rungs:
        _ladder(console, result)
    _verdict(console, Screen(result, verbose))
    _lines(console, verdict)


def render(result: Result) -> str:
    show(
        result,
        Console(file=(text := io.StringIO()), width=_PIPED_WIDTH, color_system=None, force_jupyter=False),
    )
    return text.getvalue()
