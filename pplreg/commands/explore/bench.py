"""Judges one drawn case with the gate's own checks, and leaves nothing of its model behind."""

import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from pplreg.checks import lookup
from pplreg.checks.plan import CHECKS, examine
from pplreg.checks.trial import Lookup, Trial
from pplreg.commands.explore.symptom import Symptom, symptoms
from pplreg.commands.preparation import Preparer
from pplreg.commands.verdicts import interrupted
from pplreg.commands.workspace import Workspace
from pplreg.core.case import Case
from pplreg.core.errors import PplregError
from pplreg.core.findings import Findings
from pplreg.core.progress import Progress
from pplreg.core.runs import Role
from pplreg.engine.executor import Executor
from pplreg.engine.pool import EnginePool, PoolStopped
from pplreg.inputs import identity
from pplreg.inputs.models import ModelStore
from pplreg.store.files import cache_dir

_CASES_IN_A_SEARCH = 10_000  # the limits allow for this many chances of a false alarm


class Bench:
    def __init__(self, workspace: Workspace, pool: EnginePool) -> None:
        self._workspace, self._pool = workspace, pool

    def symptoms(self, findings: Findings) -> list[Symptom]:
        return symptoms(findings, compared=bool(self._workspace.options.against))

    def retire_processes(self) -> None:
        self._pool.retire()

    @contextmanager
    def preparer(self) -> Iterator[tuple[Preparer, ModelStore]]:
        workspace = self._workspace
        with tempfile.TemporaryDirectory(dir=cache_dir("explore")) as folder:
            models = ModelStore(lambda task: workspace.quantize(task, 1), lambda _: None, Path(folder))
            try:
                yield (
                    Preparer(workspace.options, workspace.engines, models, Progress(), workspace.note),
                    models,
                )
            finally:
                for path in Path(folder).glob("*.gguf"):
                    identity.forget(path)

    def examine(self, case: Case, checks: Collection[str] = CHECKS, diagnose: bool = False) -> Findings:
        workspace = self._workspace
        executor = Executor(self._pool, workspace.engines, lambda _: None, ())
        try:
            with self.preparer() as (prepare, models):
                trial = plain = Trial(prepare(case), executor, models, _CASES_IN_A_SEARCH, lambda _: Lookup())
                if workspace.engines.against:
                    theirs = replace(plain, prepared=prepare(case, Role.AGAINST))
                    trial = replace(plain, find_baseline=lookup.on_against_engine, against=theirs)
                chosen = {name: check for name, check in CHECKS.items() if name in ("scoring", *checks)}
                findings = examine(replace(trial, diagnose=diagnose), chosen)
        except (PplregError, OSError) as error:
            findings = {"scoring": [interrupted(error)]}
        if self._pool.stopped:  # its processes were killed, which would look like a crash
            raise PoolStopped("the search was stopped")
        return findings
