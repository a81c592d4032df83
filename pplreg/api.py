"""The commands as functions. Keywords are the command line's long flags, with underscores."""

from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pplreg.commands import check as checking
from pplreg.commands import ladder as laddering
from pplreg.commands import locate as locating
from pplreg.commands import refresh as refreshing
from pplreg.commands import score as scoring
from pplreg.commands import variance as hunting
from pplreg.commands.lab import Lab
from pplreg.commands.merge import merge
from pplreg.commands.options import Options
from pplreg.core import result as results
from pplreg.core.errors import UsageError, suggest
from pplreg.core.result import Result
from pplreg.inputs.suite import Suite, load_suite, single_case

if TYPE_CHECKING:
    import pandas as pd

Name = str | Path
_OPTIONS = {field.name for field in fields(Options)} - {"suite_arguments"}
_CONVERSIONS = {"engine": str, "against": str, "corpus": str, "headers": Path, "baselines": Path}


def _prepare(suite: Name | None, keywords: dict[str, Any]) -> tuple[Lab, Suite]:
    given = {name: value for name, value in keywords.items() if value is not None}
    options = {
        name: _CONVERSIONS.get(name, lambda same: same)(given.pop(name)) for name in _OPTIONS & set(given)
    }
    if isinstance(options.get("select"), str):
        options["select"] = (options["select"],)
    if "model" in given and suite is None:
        chosen = single_case(str(given.pop("model")), **given)
    elif given:
        name = next(iter(given))
        raise UsageError(f"{name!r} is no option for a suite; {suggest(name, _OPTIONS)}")
    else:
        chosen = load_suite(suite or "default")
    return Lab(Options(**options, suite_arguments=("--suite", str(suite)) if suite else ())), chosen


def check(suite: Name | None = None, **options: Any) -> Result:
    """Run a suite, or the one `model`, against its baselines or the engine `against`."""
    lab, chosen = _prepare(suite, options)
    with lab:
        return checking.check(lab, chosen)


def refresh(suite: Name | None = None, **options: Any) -> Result:
    """Record baselines. Nothing is written unless the result's exit code is 0."""
    lab, chosen = _prepare(suite, options)
    with lab:
        return refreshing.refresh(lab, chosen)


def score(model: Name, corpus: Name | None = None, **options: Any) -> Result:
    """One perplexity, by llama-perplexity's protocol."""
    lab, chosen = _prepare(None, {"model": model, "corpus": corpus, **options})
    with lab:
        return scoring.score(lab, chosen)


def variance(
    suite: Name | None = None,
    *,
    runs: int | None = None,
    duration: float | None = None,
    load: int = 0,
    vary_threads: bool = False,
    **options: Any,
) -> Result:
    """Hunt nondeterminism and hangs."""
    lab, chosen = _prepare(suite, options)
    with lab:
        return hunting.variance(lab, chosen, hunting.Hunt(runs, duration, load, vary_threads))


def locate(suite: Name | None = None, *, budget: float | None = None, **options: Any) -> Result:
    """Name the op behind a difference, in `culprits`."""
    lab, chosen = _prepare(suite, options)
    with lab:
        return locating.locate(lab, chosen, budget)


def ladder(model: Name, types: Sequence[str] | None = None, **options: Any) -> Result:
    """Compare precisions, in `rungs`."""
    lab, chosen = _prepare(None, {"model": model, **options})
    with lab:
        return laddering.ladder(lab, chosen, types)


def load(path: Name, *more: Name) -> Result:
    """Open saved results, merged as `pplreg report` merges them."""
    return merge([results.load_result(each) for each in (path, *more)])


def frame(result: Result, rows: str = "cases") -> "pd.DataFrame":
    """A DataFrame with a row for each of the result's cases, chunks, tokens or rungs."""
    from pplreg.report.tables import FRAMES

    if rows not in FRAMES:
        raise UsageError(f"there is no table of {rows!r}; {suggest(rows, FRAMES)}")
    return FRAMES[rows](result)
