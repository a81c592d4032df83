"""One page that needs no script and no network."""

from functools import cache
from itertools import groupby
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from markupsafe import Markup

from pplreg.core.result import CaseResult, Measure, Result, Verdict
from pplreg.report import changed_code, charts, figures, op_map, outline, overview, sides, speeds
from pplreg.report.comparisons import MEASURES, percent

_TONES = {0: "pass", 1: "fail", 125: "unmeasured"}


class _Gauge(NamedTuple):
    name: str
    value: str
    limit: str
    width: int  # in percent; the limit is at 50
    failed: bool


def _gauge(measure: Measure) -> _Gauge:
    if measure.name in ("total", "chunk"):
        value, limit = percent(measure.value), f"±{percent(measure.limit, False)}"
    elif measure.name == "sharpness":
        value, limit = f"{measure.value:+.2g} nats", f"±{measure.limit:.2g}"
    else:
        value, limit = (
            figures.number(x, ",.0f" if x >= 100 else ".3g") for x in (measure.value, measure.limit)
        )
        value += " \N{MULTIPLICATION SIGN} floor"
    width = round(50 * abs(measure.value) / measure.limit) if abs(measure.value) < 2 * measure.limit else 100
    return _Gauge(MEASURES[measure.name], value, limit, width, measure.failed)


def _tone(case: CaseResult) -> str:
    unjudged = case.verdict in (None, Verdict.SKIPPED) or case.known
    return "plain" if unjudged else _TONES[case.exit_code]


def _printable(value: object) -> object:
    """Escaping leaves control characters alone, and a browser would drop them or hide them."""
    return figures.printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


@cache
def _page() -> Template:
    environment = Environment(
        loader=PackageLoader("pplreg.report"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_printable,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {
        "charts": charts,
        "figures": figures,
        "outline": outline,
        "sides": sides,
        "changed_code": changed_code,
        "op_map": op_map,
        "overview": overview,
        "speeds": speeds,
        "gauge": _gauge,
        "tone": _tone,
    }
    return environment.get_template("page.html")


def render(result: Result) -> str:
    numbered = enumerate(outline.worst_first(result.cases), 1)  # an id may not be fit for a link
    groups = [
        (status, list(cases)) for status, cases in groupby(numbered, lambda pair: figures.status(pair[1]))
    ]
    judged = result.exit_code or any(case.verdict for case in result.cases) or result.exploration
    failing = outline.worst_first(case for case in result.cases if case.exit_code)
    page = _page().render(
        result=result,
        opened={group[0].id for group in overview.causes(result, failing)},
        groups=groups,
        outcome=_TONES[result.exit_code] if judged else "plain",
        judged=judged,
    )
    # The templates' indentation adds up on a large page. No text from the result starts a line.
    return "".join(line.lstrip(" ") + "\n" for line in page.split("\n") if line)
