"""Runs cases on the traced engine, to see which of them reach the changed code."""

import fnmatch
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from pplreg.checks.trial import Trial
from pplreg.checks.twins import twin_of
from pplreg.commands.workspace import Workspace
from pplreg.core.case import Case
from pplreg.core.errors import PplregError
from pplreg.core.runs import Role, Run, RunRequest, Tokens
from pplreg.engine.coverage.search import Search
from pplreg.engine.executor import Executor
from pplreg.engine.machine import fast_cores


class Prober:
    """It runs only a case's first batch: the later ones have the same shapes."""

    def __init__(self, workspace: Workspace, search: Search) -> None:
        self._workspace, self._jobs = workspace, workspace.options.jobs or min(fast_cores(), 16)
        self._engine = workspace.engines.add_traced(search.build, search.tracers)
        self._executor = Executor(workspace.open_pool(self._jobs), workspace.engines, workspace.note, ())
        self._sought = search.sought
        self._wanted = {sign for each in search.sought for sign in each.signs}
        self._patterns = [sign for sign in self._wanted if "*" in sign]
        self.reached: dict[str, set[str]] = {}  # the signs of each case
        self._deaths, self._errors, self._any_ran = list[str](), list[str](), False

    @property
    def obstacle(self) -> str | None:
        """Why code may have run unseen."""
        return next(iter(self._deaths or ([] if self._any_ran else self._errors)), None)

    def close(self) -> None:
        self._executor.stop()
        self._engine.close()

    def signs(self, request: RunRequest, case: Case) -> set[str]:
        if not isinstance(run := self._executor.run(request), Run):
            if run.kind in ("crashed", "hung") and not case.known:
                self._deaths.append(f"the engine died while {case.id} was traced")
            self._errors.append(f"the traced engine does not run: {run.cause}")
            return set()
        self._any_ran = True
        return (self._wanted & run.signs) | {
            each for each in self._patterns if fnmatch.filter(run.signs, each)
        }

    def _requests(self, case: Case, twins: bool) -> Iterator[RunRequest]:
        prepared = self._workspace.prepare(case)
        first = Tokens.of(prepared.tokens.ids[: prepared.batches[0].stop].copy())
        prepared = replace(prepared, tokens=first, engine=self._engine, role=Role.TRACED)
        yield prepared.request()
        trial = Trial(prepared, self._executor, self._workspace.models, 1)
        if twins and isinstance(trial.outcome, Run):
            yield from (twin[1] for kind in case.parity if (twin := twin_of(trial, kind)))

    def reach(self, case: Case, twins: bool = False) -> set[str]:
        self._workspace.progress.tick(f"tracing {case.id}")
        try:
            return {sign for request in self._requests(case, twins) for sign in self.signs(request, case)}
        except (PplregError, OSError) as error:
            self._errors.append(f"the traced engine does not run: {error}")
            return set()

    def probe(self, cases: Sequence[Case], twins: bool, wanted: Callable[[], object] = lambda: True) -> None:
        """For as long as something is `wanted`."""

        def one(case: Case) -> None:
            if wanted():
                self.reached[case.id] = self.reached.get(case.id, set()) | self.reach(case, twins)

        threads = ThreadPoolExecutor(self._jobs)
        try:
            list(threads.map(one, cases))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def missing(self, ids: Collection[str] | None = None, lines: bool = True) -> list[set[str]]:
        """The signs of each kernel, and each line, that none of these cases reached."""
        seen = {
            sign for name, signs in list(self.reached.items()) if ids is None or name in ids for sign in signs
        }
        goals = (
            goal for each in self._sought for goal in (each.signs, *(each.lines.values() if lines else ()))
        )
        return [goal for goal in goals if goal and not goal & seen]
