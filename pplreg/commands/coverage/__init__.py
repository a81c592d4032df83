"""Works out which kernels a checkout changes, and which cases run them."""

import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from pplreg.commands.coverage import record
from pplreg.commands.coverage.base import Base, base_of
from pplreg.commands.coverage.probing import Prober
from pplreg.commands.workspace import Workspace
from pplreg.core.case import Case
from pplreg.core.changes import Changes, Demand
from pplreg.core.errors import PplregError
from pplreg.engine.coverage import diff
from pplreg.engine.coverage.search import Search
from pplreg.inputs.models import GENERATED
from pplreg.inputs.suite import Suite, load_suite
from pplreg.store.files import cache_dir


def by_cost(cases: Sequence[Case]) -> tuple[list[Case], list[Case]]:
    """Generated models take a moment, and real ones seconds."""
    cheap = [case for case in cases if case.model.startswith(GENERATED)]
    return cheap, [case for case in cases if not case.model.startswith(GENERATED)]


def _spare_cases(workspace: Workspace, suite: Suite) -> list[Case]:
    """Those that only `full` has. They are optional, as the user's baselines may lack them."""
    options = workspace.options
    if not suite.built_in or options.select:
        return []
    own = {case.id for case in suite.cases}
    full = options.model_copy(update={"shard": None}).cases(load_suite("full"))
    spare = [
        case.model_copy(update={"optional": True}) for case in full if case.id not in own and not case.known
    ]
    index, count = options.shard or (1, 1)
    return [case for case in spare[index - 1 :: count] if workspace.can_run(case)]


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
    prober.reached = {
        case.id: prober.reached[case.id] for case in (*cases, *added) if case.id in prober.reached
    }
    return added


@contextmanager
def changed_kernels(workspace: Workspace, base: Base) -> Iterator[tuple[Search, list[diff.Edit]]]:
    tested = workspace.engines.tested
    assert tested.build.source is not None
    edits = diff.edits(base.tree, tested.build.source)
    with tempfile.TemporaryDirectory(dir=cache_dir("coverage")) as scratch:
        workspace.progress.step("working out which kernels changed")
        search = Search(tested, workspace.engines.against, base.tree, Path(scratch))
        search.run(edits)
        yield search, edits


def measure(workspace: Workspace, suite: Suite) -> tuple[Changes | None, list[Case]]:
    """What changed and ran, and the cases to run beside the suite's."""
    options, started = workspace.options, time.monotonic()
    cases = [case for case in options.cases(suite) if workspace.can_run(case)]
    if not (base := base_of(workspace, cases, suite.built_in)):
        if options.require_coverage:
            raise PplregError(
                "--require-coverage needs to know what changed. Name a checkout with --engine, and a git ref "
                "or another checkout with --against."
            )
        if workspace.engines.tested.build.source:
            workspace.note(
                "what this checkout changes is not known, nor whether that ran; --against REF tells"
            )
        return None, []
    tree = workspace.engines.tested.build.source
    assert tree is not None
    with changed_kernels(workspace, base) as (search, edits):
        reached, obstacle, added = dict[str, set[str]](), None, list[Case]()
        if any(each.signs for each in search.sought):
            workspace.progress.step("tracing which cases run them")
            with closing(Prober(workspace, search)) as prober:
                added = _probe(prober, cases, _spare_cases(workspace, suite))
                reached, obstacle = prober.reached, prober.obstacle
    demand: Demand = "all" if options.require_coverage else "none" if options.allow_untested else "some"
    changes = Changes(
        base=base.name,
        files=record.files(edits, base.changed_files, search.sought, set().union(*reached.values())),
        kernels=record.kernels(search.sought, reached, obstacle, tree),
        demand=demand,
        added_cases=[case.id for case in added],
        seconds=round(time.monotonic() - started, 1),
    )
    return changes, added
