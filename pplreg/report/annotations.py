"""GitHub workflow commands: an error for each case that failed or could not be measured."""

from pplreg.core.result import Result, exit_code
from pplreg.report import changed_code, figures, outline, speeds

# The runner undoes exactly these. In a property, a colon or a comma would end the value.
_MESSAGE = {"%": "%25", "\r": "%0D", "\n": "%0A"}
_PROPERTY = _MESSAGE | {":": "%3A", ",": "%2C"}


def _error(title: str, lines: list[str], level: str = "error") -> str:
    title = figures.printable(title).translate(str.maketrans(_PROPERTY))
    message = "\n".join(lines).translate(str.maketrans(_MESSAGE))
    return f"::{level} title={title}::{message}\n"


def render(result: Result) -> str:
    reason = outline.nothing_measured(result)
    # GitHub shows only a step's first ten errors, so the order matters. Its log omits titles.
    titled = (
        (f"{case.id}: {figures.status(case)}", case)
        for case in outline.worst_first(result.cases)
        if case.exit_code
    )
    errors = [_error(title, [figures.printable(title), *outline.story(case)]) for title, case in titled]
    errors += [
        _error("slower", outline.lines([speeds.line(s)])) for s in result.speeds or () if exit_code(s) == 1
    ]
    errors += [_error(figures.tally(result), outline.lines([reason]))] if reason else []
    if result.changes and (untested := changed_code.summary(result.changes)):
        errors.append(_error(untested, outline.lines(changed_code.lines(result.changes)), "warning"))
    return "".join(errors)
