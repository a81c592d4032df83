"""Shrinks a saved failure, and writes the files that show it without pplreg."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pplreg.commands.explore.bench import Bench
from pplreg.commands.explore.draws import choice_of
from pplreg.commands.explore.failures import failures, is_like
from pplreg.commands.explore.retrial import Retrial
from pplreg.commands.verdicts import judged
from pplreg.core.backends import GPU_BACKENDS
from pplreg.core.case import Case
from pplreg.core.errors import PplregError
from pplreg.core.exhibit import Exhibit
from pplreg.core.result import FAIL, CaseResult, Result
from pplreg.engine.build import discovery
from pplreg.engine.machine import default_threads
from pplreg.inputs.suite import Suite, make_case
from pplreg.reproducer import folder as folders
from pplreg.reproducer.folder import Failing
from pplreg.runner.options import Options
from pplreg.runner.runner import Runner
from pplreg.search import shrinking

DEFAULT_FOLDER = Path("pplreg-repro")
_MOST_CASES, _TRIES = 4, 3
_HANG_SECONDS = 10.0  # for a generated model, as each try that hangs waits so long


def _kinds(record: CaseResult) -> set[str]:
    return {each.signature.kind for each in record.outcomes if each.signature}


def _chosen(saved: Result, select: tuple[str, ...]) -> list[CaseResult]:
    """The likeliest to give the most come first. A known failure is taken only by its name."""
    failing = {each.id: each for each in saved.cases if each.exit_code == FAIL or (select and each.known)}
    if not failing:
        raise PplregError("no case of this result fails, so there is nothing to reproduce. Name another.")
    defined = [each for each in failing.values() if each.definition]
    if not (cases := [make_case(x.definition or {}, x.id).model_copy(update={"id": x.id}) for x in defined]):
        raise PplregError("this result does not hold its cases' settings. Run the command again with --json.")
    first = saved.culprits[0].op if saved.culprits else None

    def order(case: Case) -> tuple[bool, bool, bool, int]:
        named = {each.op for each in failing[case.id].culprits or ()}
        return not case.generated, first not in named, bool(case.settings.cache_op), case.settings.cells

    return [failing[case.id] for case in sorted(Suite(saved.suite, tuple(cases)).select(select), key=order)]


def options_for(saved: Result, **given: Any) -> Options:
    """The run's own engines, unless others are named. The bundled one stands in for stored baselines."""
    kept = {} if "engine" in given else saved.engine_options or {}
    options = Options.of(**kept | given)
    first = _chosen(saved, options.select)[0]
    built_in = {discovery.library_name(path) for path in discovery.bundled().all_libraries()}
    backend = GPU_BACKENDS.get(options.backend)
    serves = (
        options.engine != discovery.BUNDLED
        and not first.known
        and (not backend or f"ggml-{backend.library}" in built_in)
    )
    hangs = first.random_weights and "hang" in _kinds(first)
    return options.model_copy(
        update={
            "against": options.against or (discovery.BUNDLED if serves else None),
            "timeout": options.timeout or (_HANG_SECONDS if hangs else None),
        }
    )


def _again(runner: Runner, bench: Bench, record: CaseResult) -> Failing | None:
    case = make_case(record.definition or {}, record.id)
    runner.progress.step(f"running {case.id} again")
    for _ in range(_TRIES if "variance" in _kinds(record) else 1):
        if found := failures(findings := bench.examine(case, confirming=True)):
            failure = min(found, key=lambda new: not any(is_like(new, old) for old in record.outcomes))
            return Failing(case, failure, judged(runner.options, "explore", case, findings))
    return None


def _smallest_first(runner: Runner, bench: Bench, seen: Failing) -> Iterator[Failing]:
    retrial, provenance = Retrial(runner, bench, seen.failure), seen.record.provenance
    start = choice_of(seen.case, provenance.run.threads if provenance else default_threads())
    if (fails := retrial.while_shrinking(start))(start):
        smallest = shrinking.smallest(trigger := shrinking.plainest(start, fails), fails)
        choices = [smallest, *[trigger] * (trigger != smallest)]
        yield from filter(None, (retrial.confirmed(each, seen.case.id) for each in choices))
    yield seen


def repro(runner: Runner, saved: Result, folder: Path) -> list[Exhibit]:
    folders.refuse_foreign(folder)
    runner.confirm_backend()
    run, bench = Result(command="check", suite=saved.suite, **runner.described()), Bench(runner)
    records, written = _chosen(saved, runner.options.select)[:_MOST_CASES], False
    for seen in filter(None, (_again(runner, bench, record) for record in records)):
        if exhibits := folders.write(folder, run, _smallest_first(runner, bench, seen), bench.opened):
            return exhibits
        written = True
    if written:
        raise PplregError(
            f"only pplreg's own checks show this failure. {folder} holds its case and its model."
        )
    raise PplregError(
        f"{', '.join(each.id for each in records)} did not fail again. Check that the engine is still that "
        "run's. A rare fault needs `pplreg variance`, and a sanitizer's report already names its kernel."
    )
