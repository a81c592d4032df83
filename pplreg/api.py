"""The commands as functions. Keywords are the command line's long flags, with underscores."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pplreg.commands import check as checking
from pplreg.commands import compare as comparing
from pplreg.commands import explore as exploring
from pplreg.commands import ladder as laddering
from pplreg.commands import locate as locating
from pplreg.commands import refresh as refreshing
from pplreg.commands import repro as reproducing
from pplreg.commands import score as scoring
from pplreg.commands import speed as timing
from pplreg.commands import variance as hunting
from pplreg.commands.merge import merge
from pplreg.core.case import Case
from pplreg.core.divergence import DivergenceLimits
from pplreg.core.errors import CheckFailed, UsageError, suggest
from pplreg.core.result import Result
from pplreg.inputs.suite import Suite, load_suite, single_case
from pplreg.report import saving
from pplreg.runner.options import Options, flag_words
from pplreg.runner.runner import Runner
from pplreg.store.results import load_result

if TYPE_CHECKING:
    import pandas as pd

Name = str | Path
_OPTIONS = set(Options.model_fields) - {"suite_arguments"}


def _prepare(suite: Name | None, keywords: dict[str, Any]) -> tuple[Runner, Suite]:
    given = {name: value for name, value in keywords.items() if value is not None}
    words = flag_words("--suite", suite) if suite else []
    options = Options.of(**{name: given.pop(name) for name in _OPTIONS & set(given)}, suite_arguments=words)
    if "model" in given and suite is not None:
        raise UsageError("a model stands for a suite of one case. Drop it, or drop the suite.")
    if "model" in given:
        return Runner(options), single_case(str(given.pop("model")), **given)
    if given:
        name = next(iter(given))
        raise UsageError(f"{name!r} is no option for a suite; {suggest(name, _OPTIONS)}")
    return Runner(options), load_suite("default" if suite is None else suite)


def cases(
    suite: Name | None = None,
    select: str | Sequence[str] = (),
    shard: tuple[int, int] | None = None,
    skip: str | Sequence[str] = (),
) -> list[Case]:
    """The cases of a suite, as `pplreg list` shows them. It needs no engine."""
    return Options.of(select=select, shard=shard, skip=skip).cases(
        load_suite("default" if suite is None else suite)
    )


def check(suite: Name | None = None, **options: Any) -> Result:
    """Run a suite, or the one `model`, against its baselines or the engine `against`."""
    runner, chosen = _prepare(suite, options)
    with runner:
        return checking.check(runner, chosen)


def refresh(suite: Name | None = None, **options: Any) -> Result:
    """Record baselines. Nothing is written unless the result's exit code is 0."""
    runner, chosen = _prepare(suite, options)
    with runner:
        return refreshing.refresh(runner, chosen)


def score(model: Name, corpus: Name | None = None, **options: Any) -> Result:
    """One perplexity, by llama-perplexity's protocol."""
    runner, chosen = _prepare(None, {"model": model, "corpus": corpus, **options})
    with runner:
        return scoring.score(runner, chosen)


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
    runner, chosen = _prepare(suite, options)
    with runner:
        return hunting.variance(runner, chosen, hunting.Hunt(runs, duration, load, vary_threads))


def locate(suite: Name | None = None, *, budget: float | None = None, **options: Any) -> Result:
    """Name the op behind a difference, in `culprits`."""
    runner, chosen = _prepare(suite, options)
    with runner:
        return locating.locate(runner, chosen, budget)


def explore(
    *, duration: float | None = None, seed: int | None = None, output: Name | None = None, **options: Any
) -> Result:
    """Search generated cases for one that fails, in `exploration` and `cases`."""
    with Runner(Options.of(**options)) as runner:
        return exploring.explore(runner, duration, seed, Path(output).expanduser() if output else None)


def speed(
    model: Name | None = None,
    *,
    duration: float | None = None,
    max_slowdown: float | None = None,
    depth: int | Sequence[int] | None = None,
    **options: Any,
) -> Result:
    """Time the engine beside the one that `against` names, in `speeds`."""
    runner, chosen = _prepare(None, {"model": model, **options})
    with runner:
        return timing.speed(
            runner,
            chosen if model else None,
            duration,
            max_slowdown,
            [depth] if isinstance(depth, int) else depth,
        )


def repro(result: Result, output: Name = reproducing.DEFAULT_FOLDER, **options: Any) -> Path:
    """Write the folder that shows a failure of the result without pplreg."""
    with Runner(reproducing.options_for(result, **options)) as runner:
        reproducing.repro(runner, result, Path(output))
    return Path(output)


def compare(model: Name, *others: Name, **options: Any) -> Result:
    """The others against the first model, or one model on two builds, in `divergences`."""
    limits = DivergenceLimits.of(**{name: options.pop(name, None) for name in DivergenceLimits.model_fields})
    runner, chosen = _prepare(None, {"model": model, **options})
    with runner:
        return comparing.compare(runner, chosen, list(map(str, others)), limits)


def ladder(model: Name, types: Sequence[str] | None = None, **options: Any) -> Result:
    """Compare precisions, in `rungs`."""
    runner, chosen = _prepare(None, {"model": model, **options})
    with runner:
        return laddering.ladder(runner, chosen, types)


def load(path: Name, *more: Name) -> Result:
    """Open saved results, merged as `pplreg report` merges them."""
    return merge([load_result(each) for each in (path, *more)])


def render(result: Result, kind: str = "text") -> str:
    """A report: what the terminal shows, or the file of the flag of that name."""
    if kind not in saving.KINDS:
        raise UsageError(f"there is no report {kind!r}; {suggest(kind, saving.KINDS)}")
    return saving.render(result, kind)


def raise_for_failure(result: Result) -> None:
    """Also where it could not measure."""
    if not result:
        raise CheckFailed(render(result), result.exit_code)


def frame(result: Result, rows: str = "cases") -> "pd.DataFrame":
    """A DataFrame with a row for each of the result's cases, chunks, tokens or rungs."""
    from pplreg.report.tables import FRAMES

    if rows not in FRAMES:
        raise UsageError(f"there is no table of {rows!r}; {suggest(rows, FRAMES)}")
    return FRAMES[rows](result)
