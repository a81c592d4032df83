"""A verdict as the terminal shows it: the answer first, and no more than a screen unless all is asked for."""

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pplreg.core.result import CaseResult, Result, Verdict
from pplreg.report import changed_code, figures, outline, overview

STYLES = {0: "green", 1: "bold red", 125: "yellow"}
_WIDTH = 118
_MOST_STORIES, _MOST_LINES_OF_A_STORY, _MOST_REMARKS = 2, 7, 3
_MOST_ROWS = {True: 12, False: 6}  # for a pass, and otherwise

Line = tuple[str, str | None]  # with its style


def style(case: CaseResult) -> str:
    if case.known:
        return "cyan"
    return "dim" if case.verdict is Verdict.SKIPPED else STYLES[case.exit_code]


@dataclass(frozen=True)
class Screen:
    result: Result
    verbose: bool

    @property
    def folded(self) -> bool:
        return len(self.result.cases) > overview.FEW_CASES and not self.verbose

    def answer(self) -> Iterator[Line]:
        result = self.result
        yield from (
            (text, "yellow") for text in (overview.extent(result), outline.nothing_measured(result)) if text
        )
        if changes := result.changes:
            yield from ((text, None) for text in changed_code.lines(changes))
        yield from ((text, None) for text in overview.exploration(result))
        culprits = [] if result.exploration else outline.culprit_lines(result, 2 if self.folded else None)
        yield from ((text, "bold" if text[0].isdigit() else None) for text in culprits)
        if miss := overview.nearest_miss(result):
            yield miss, None

    def failures(self) -> Iterator[Line]:
        failing = outline.worst_first(case for case in self.result.cases if case.exit_code)
        groups = overview.causes(self.result, failing, apart=self.verbose)
        shown = groups[:_MOST_STORIES] if self.folded else groups
        for first, *others in shown:
            alike = all(case.evidence == first.evidence for case in others)
            title = f"{overview.names([first, *others]) if alike else first.id}: {figures.status(first)}"
            yield title, style(first)
            most = _MOST_LINES_OF_A_STORY if self.folded else None
            log = (
                first.log[-3:] if self.folded or (self.result.exploration and not self.verbose) else first.log
            )
            yield from (
                (f"  {text}", None) for text in (*outline.findings(first)[:most], *(f"| {x}" for x in log))
            )
            if not alike:
                yield f"  the same cause seems to fail {overview.names(others)}", None
            if first.next_command:
                yield f"  next: {first.next_command}", "bold"
        if rest := [case for group in groups[len(shown) :] for case in group]:
            yield f"for other reasons: {overview.names(rest)}; -v tells each", style(rest[0])

    def rows(self) -> Sequence[CaseResult]:
        """Where cases are folded, those of real models, since only their perplexity means something."""
        if not self.folded:
            return [] if self.result.exploration else self.result.cases
        real = [case for case in self.result.cases if not case.random_weights and case.ppl]
        chosen = {
            case.id for case in sorted(real, key=lambda c: not c.exit_code)[: _MOST_ROWS[bool(self.result)]]
        }
        return [case for case in real if case.id in chosen]

    def families(self) -> Iterator[Line]:
        shown = {case.id for case in self.rows()}
        rest = outline.worst_first(case for case in self.result.cases if case.id not in shown)
        if self.folded and rest:
            random = sum(bool(case.random_weights) for case in rest)
            kinds = f" ({random} with random weights)" * bool(random)
            counted = changed_code.counted(len(rest), "more case" if shown else "case")
            yield f"{counted}{kinds}, by family; -v shows all:", None
            for text in overview.families(rest):
                yield from (
                    (part, None)
                    for part in textwrap.wrap(text, _WIDTH, initial_indent="  ", subsequent_indent="    ")
                )

    def _remarks_of(self, case: CaseResult) -> Sequence[str]:
        if self.folded and case.known:  # -k or -v shows its evidence
            return [case.known if case.inherited else "known failure of this engine"]
        warnings = [f"warning: {text}" for text in case.warnings]
        if self.folded:
            return ["more accurate than the other build"] * overview.is_more_accurate(case) + warnings
        same = case.verdict is Verdict.IDENTICAL and self.result.command != "variance"
        plain = same or (case.update == "new" and not (case.verdict and case.verdict.exit_code == 1))
        log = case.log if self.verbose else case.log[-3:]
        return [*([] if plain else case.evidence), *warnings, *(f"| {text}" for text in log)]

    def remarks(self) -> Iterator[Line]:
        """What the passing cases have to say, each thing once."""
        stories: dict[tuple[str, ...], list[CaseResult]] = {}
        for case in (case for case in self.result.cases if not case.exit_code):
            if told := tuple(self._remarks_of(case)):
                stories.setdefault(told, []).append(case)
        shown = list(stories.items())[: _MOST_REMARKS if self.folded else None]
        for told, cases in shown:
            if len(told) == 1 or self.folded:
                yield f"{overview.names(cases)}: {'; '.join(told)}", "dim"
                continue
            yield f"{overview.names(cases)}: {figures.status(cases[0])}", style(cases[0])
            yield from ((f"  {text}", None) for text in outline.lines(told))
        if len(stories) > len(shown):
            yield f"-v shows {changed_code.counted(len(stories) - len(shown), 'more warning')}", "dim"

    def notes(self) -> Iterator[Line]:
        notes = self.result.notes
        shown = (
            notes
            if not self.folded or len(notes) <= _MOST_REMARKS + 2
            else [*notes[:_MOST_REMARKS], notes[-1]]
        )
        yield from ((f"note: {text}", None) for text in shown)
        if len(notes) > len(shown):
            yield f"note: -v shows {len(notes) - len(shown)} more notes", None
