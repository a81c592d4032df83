"""Works out which kernels a checkout changes, and which cases run them."""

import tempfile
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from pplreg.checks.lookup import StoredBaselines
from pplreg.checks.trial import Extent
from pplreg.commands.coverage import lost, quick, record, reference_map, sanitized
from pplreg.commands.coverage.base import Base, base_of
from pplreg.commands.coverage.probing import Prober
from pplreg.core.backends import backend_named
from pplreg.core.case import Case
from pplreg.core.changes import Changes, Demand
from pplreg.core.errors import PplregError
from pplreg.core.result import CaseResult
from pplreg.engine import sanitizer
from pplreg.engine.coverage import diff
from pplreg.engine.coverage.tracing import TracePlan
from pplreg.inputs.known_faults import may_fail
from pplreg.inputs.suite import Suite, load_suite
from pplreg.runner.runner import Runner
from pplreg.store.files import cache_dir


def by_cost(cases: Sequence[Case]) -> tuple[list[Case], list[Case]]:
    """Generated models take a moment, and real ones seconds."""
    cheap = [case for case in cases if case.generated]
    return cheap, [case for case in cases if not case.generated]


def _spare_cases(runner: Runner, suite: Suite) -> list[Case]:
    """Those that only `full` has. They are optional, as the user's baselines may lack them."""
    options = runner.options
    if not suite.built_in or options.select or options.op:
        return []
    own = {case.id for case in suite.cases}
    full = options.model_copy(update={"shard": None}).cases(load_suite("full"))
    spare = [case.model_copy(update={"optional": True}) for case in full if case.id not in own]
    if options.strict and not options.against:  # then each needs a baseline
        stored = StoredBaselines(options.baselines, suite.built_in, strict=True)
        with suppress(PplregError):  # each case reports what is wrong with its own
            spare = [case for case in spare if stored.engine(runner.engines.tested.platform, [case])]
    index, count = options.shard or (1, 1)
    return [case for case in spare[index - 1 :: count] if runner.can_run(case)]


def _probe(prober: Prober, cases: Sequence[Case], spare: Sequence[Case]) -> list[Case]:
    """Each step is taken only while something is unreached. Returns the spare cases that reach more."""
    (cheap, dear), (spare_cheap, spare_dear) = by_cost(cases), by_cost(spare)
    prober.probe(cheap, twins=False)
    prober.probe(cheap, True, prober.missing)
    prober.probe(dear, True, prober.missing)
    prober.probe(spare_cheap, True, prober.missing)
    prober.probe(spare_dear, False, lambda: prober.missing(lines=False))
    chosen, added = {case.id for case in cases}, []
    for case in spare:
        if len(prober.missing(chosen | {case.id})) < len(prober.missing(chosen)):
            chosen.add(case.id)
            added.append(case)
    return added


def _trace(runner: Runner, suite: Suite, plan: TracePlan, cases: list[Case]) -> tuple[Prober, quick.Chosen]:
    cheap, dear = by_cost(cases)
    is_quick = runner.options.quick and not quick.obstacle(runner, plan)
    on_base = reference_map.of_base(runner, plan, cheap) if is_quick else {}
    runner.progress.step("tracing which cases run them")
    with closing(Prober(runner, plan.traced, plan.sought)) as prober:
        if not is_quick:
            return prober, quick.Chosen([*cases, *_probe(prober, cases, _spare_cases(runner, suite))])
        choice = quick.Choice(runner, plan, prober, cases)
        choice.trace(cheap, on_base)
        if not (choice.deaths or any(prober.reached.values())):
            choice.cases += _probe(prober, dear, _spare_cases(runner, suite))
        return prober, choice.made()


@contextmanager
def changed_kernels(runner: Runner, base: Base) -> Iterator[tuple[TracePlan, list[diff.Edit]]]:
    tested = runner.engines.tested
    assert tested.build.sources is not None
    edits = diff.edits(base.tree, tested.build.sources.tree)
    with tempfile.TemporaryDirectory(dir=cache_dir("scratch")) as scratch:
        runner.progress.step("working out which kernels changed")
        plan = TracePlan(tested, runner.engines.against, base.tree, Path(scratch))
        plan.run(edits)
        yield plan, edits


def _to_sanitize(
    runner: Runner, plan: TracePlan, prober: Prober, cases: Sequence[Case]
) -> dict[str, Extent] | None:
    """None where changed kernels ran, and the backend's sanitizer is not there to look at them."""
    tested = runner.engines.tested
    backend, own = backend_named(tested.backend), {case.id for case in cases}
    instances = sanitized.on_the_device(plan.sought, backend.sources) if backend.sanitizer else []
    traces = {name: trace for name, trace in prober.traces.items() if name in own}
    chosen = sanitized.chosen(
        instances, traces, [case.id for case in cases if may_fail(case, tested.platform)]
    )
    return chosen if not chosen or sanitizer.find(tested) else None


def _no_longer_run(runner: Runner, edits: Sequence[diff.Edit], cases: Sequence[Case]) -> list[str]:
    try:
        return lost.no_longer_run(runner, cases) if edits and not runner.options.quick else []
    except PplregError as error:
        runner.note(f"it is not known whether the branch still runs all the reference's kernels: {error}")
        return []


@dataclass(frozen=True)
class Coverage:
    cases: list[Case]  # to judge
    spared: Mapping[str, Collection[str]]
    first: set[str]  # the ids of those that run the change, or died while they were traced
    sanitized: dict[str, Extent]
    changes: Callable[[Sequence[CaseResult]], Changes]  # what changed and ran, once the cases are judged


def measure(runner: Runner, suite: Suite, cases: Sequence[Case]) -> Coverage | None:
    options, started = runner.options, time.monotonic()
    runner.engines.refuse_one_engine_twice()
    if not (base := base_of(runner, cases, suite.built_in)):
        if options.require_coverage:
            raise PplregError(
                "--require-coverage needs to know what changed. Name a checkout with --engine, and a git ref "
                "or another checkout with --against."
            )
        if runner.engines.tested.build.source:
            runner.note("what this checkout changes is not known, nor whether that ran; --against REF tells")
        quick.note_whole_suite(runner, "the change is not known without a checkout and --against")
        return None
    with changed_kernels(runner, base) as (plan, edits):
        if why := quick.obstacle(runner, plan):
            quick.note_whole_suite(runner, why)
        traceable = any(each.signs for each in plan.sought)
        prober, (chosen, spared) = (
            _trace(runner, suite, plan, list(cases)) if traceable else (None, quick.Chosen(list(cases)))
        )
    to_sanitize = _to_sanitize(runner, plan, prober, chosen) if prober else {}
    gone = _no_longer_run(runner, edits, cases)
    own, judged = {case.id for case in cases}, {case.id for case in chosen}
    demand: Demand = "all" if options.require_coverage else "none" if options.allow_untested else "some"
    seconds = round(time.monotonic() - started, 1)

    def changes(records: Sequence[CaseResult]) -> Changes:
        hidden = {case.id for case in records if case.known or case.is_hidden}
        looked_at = sanitized.looked_at(records)
        reached, obstacle = (prober.reached, prober.obstacle(hidden)) if prober else ({}, None)
        seen = {name: signs for name, signs in reached.items() if name in judged and name not in hidden}
        return Changes(
            base=base.name,
            files=record.files(edits, base.changed_files, plan.sought, set().union(*seen.values())),
            kernels=record.kernels(plan.sought, seen, obstacle, plan.tree),
            demand=demand,
            added_cases=[case.id for case in chosen if case.id not in own],
            no_longer_run=gone,
            sanitized=None if to_sanitize is None else looked_at,
            seconds=seconds,
        )

    first = {*(name for name, signs in prober.reached.items() if signs), *prober.died_in} if prober else set()
    return Coverage(chosen, spared, first, to_sanitize or {}, changes)
