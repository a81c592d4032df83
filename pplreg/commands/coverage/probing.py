"""Runs cases on the traced engine, to see which of them reach the changed code."""

import fnmatch
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from pplreg.checks.trial import Trial
from pplreg.checks.twins import twins_of
from pplreg.core.case import Case
from pplreg.core.errors import PplregError
from pplreg.core.runs import Reach, Role, Run, RunRequest, Tokens
from pplreg.core.threads import side_by_side
from pplreg.engine.coverage.sought import Sought, Traced
from pplreg.engine.machine import fast_cores
from pplreg.runner.prepared import PreparedCase
from pplreg.runner.runner import Runner


class CaseTrace(NamedTuple):
    work: int  # of one run
    runs: list[Reach]  # its own, and those of its twins


class Prober:
    """It runs only a case's first batch: the later ones have the same shapes."""

    def __init__(self, runner: Runner, traced: Traced, sought: Sequence[Sought] = ()) -> None:
        self._runner, self._jobs = runner, runner.options.jobs or min(fast_cores(), 16)
        self._engine = runner.engines.add_traced(traced)
        self._executor = runner.begin(self._jobs)
        self._sought, self._symbols = sought, traced.symbols
        self._wanted = {sign for each in sought for sign in each.signs}
        self._patterns = [sign for sign in self._wanted if "*" in sign]
        self.reached: dict[str, set[str]] = {}  # the sought signs of each case
        self.traces: dict[str, CaseTrace] = {}  # of the cases whose every run finished
        self.died_in, self._errors, self._any_ran = list[str](), list[str](), False

    def obstacle(self, hidden: Collection[str]) -> str | None:
        """Why code may have run unseen. The hidden cases would not have tested it anyway."""
        deaths = [f"the engine died while {name} was traced" for name in self.died_in if name not in hidden]
        return next(iter(deaths or ([] if self._any_ran or self.died_in else self._errors)), None)

    def close(self) -> None:
        self._runner.begin()
        self._engine.close()

    def _run(self, request: RunRequest, case: Case) -> Reach | None:
        if not isinstance(run := self._executor.run(request), Run):
            self.died_in += [case.id] * run.is_death
            self._errors.append(f"the traced engine does not run: {run.cause}")
            return None
        self._any_ran = True
        signs = {self._symbols.get(sign, sign) for sign in run.reach.signs}
        signs |= {each for each in self._patterns if fnmatch.filter(signs, each)}
        # The threads divide a node among them, so another count of them makes another shape.
        shapes = (f"{shape} {run.info.threads}" for shape in run.reach.shapes)
        return Reach(frozenset(signs), frozenset(shapes))

    def _requests(self, prepared: PreparedCase, twins: bool) -> Iterator[RunRequest]:
        yield replace(prepared.request(), brief=not twins)
        case, added = prepared.case, self._runner.engines.added_switches
        trial = Trial(prepared, self._executor, self._runner.models, 1, added_switches=added)
        # Where an unchanged case skips its twins, an edit that only they run would go untested.
        if twins and case.recheck_unchanged and isinstance(trial.attempt, Run):
            yield from (request for _, request in twins_of(trial, case.parity) if not request.job.dirty)

    def reach(self, case: Case, twins: bool = False) -> set[str]:
        """Without its twins, a case also leaves out the later ones of many equal steps."""
        self._runner.progress.tick(f"tracing {case.id}")
        try:
            prepared = self._runner.prepare(case)
            first = Tokens.of(prepared.tokens.ids[: prepared.batches[0].stop].copy())
            prepared = replace(prepared, tokens=first, engine=self._engine, role=Role.TRACED)
            runs = [self._run(replace(each, census=True), case) for each in self._requests(prepared, twins)]
        except (PplregError, OSError) as error:
            self._errors.append(f"the traced engine does not run: {error}")
            return set()
        finished = [run for run in runs if run is not None]
        if len(finished) == len(runs):
            self.traces[case.id] = CaseTrace(prepared.work(case.settings), finished)
        return {sign for run in finished for sign in self._wanted & run.signs}

    def probe(self, cases: Sequence[Case], twins: bool, wanted: Callable[[], object] = lambda: True) -> None:
        """For as long as something is `wanted`."""

        def one(case: Case) -> None:
            if wanted():
                self.reached[case.id] = self.reached.get(case.id, set()) | self.reach(case, twins)

        side_by_side(one, cases, self._jobs)

    def missing(self, ids: Collection[str] | None = None, lines: bool = True) -> list[set[str]]:
        """The signs of each kernel, and each line, that none of these cases reached."""
        seen = {
            sign for name, signs in list(self.reached.items()) if ids is None or name in ids for sign in signs
        }
        goals = (
            goal for each in self._sought for goal in (each.signs, *(each.lines.values() if lines else ()))
        )
        return [goal for goal in goals if goal and not goal & seen]
