"""Judges one drawn case with the gate's own checks, and leaves nothing of its model behind."""

import tempfile
import threading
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
from pplreg.core.case import Case, TwinKind
from pplreg.core.errors import PplregError
from pplreg.core.findings import Findings
from pplreg.core.models import Quantizing
from pplreg.core.progress import Progress
from pplreg.core.runs import Role
from pplreg.engine.executor import Executor
from pplreg.engine.pool import EnginePool, PoolStopped
from pplreg.engine.worker import Worker
from pplreg.inputs import identity
from pplreg.inputs.models import ModelStore
from pplreg.inputs.zoo import space
from pplreg.store.files import cache_dir

_CASES_IN_A_SEARCH = 10_000  # the limits allow for this many chances of a false alarm
# The audit cannot tell whether a graph is built rightly, so every draw gets the twins that can.
_OTHER_GRAPHS: tuple[TwinKind, ...] = ("whole-chunk", "plain", "alone")
# These mostly run kernels that other draws have audited, so they take turns.
_OTHER_KERNELS_OF_A_CPU: tuple[TwinKind, ...] = ("flash-attn", "repack", "threads", "fusion")
_OTHER_KERNELS_OF_A_GPU: tuple[TwinKind, ...] = ("flash-attn", "cpu", "graphs", "fusion")


class Bench:
    def __init__(self, workspace: Workspace, pool: EnginePool) -> None:
        self._workspace, self._pool = workspace, pool
        self._with_tables: Worker | None = None
        self._tables_in_use = threading.Lock()

    def symptoms(self, findings: Findings) -> list[Symptom]:
        return symptoms(findings, compared=bool(self._workspace.options.against))

    def _quantize(self, task: Quantizing) -> None:
        """A process takes seconds to make the tables of some types, so one does all of those."""
        if not space.needs_tables(task.file_type):
            return self._workspace.quantize(task, 1)
        with self._tables_in_use:
            if not (self._with_tables and self._with_tables.alive):
                self._with_tables = self._workspace.engines.bundled.worker(on_cpu=True)
            return self._with_tables.quantize(task, 1)

    @contextmanager
    def preparer(self) -> Iterator[tuple[Preparer, ModelStore]]:
        workspace = self._workspace
        with tempfile.TemporaryDirectory(dir=cache_dir("explore")) as folder:
            models = ModelStore(self._quantize, lambda _: None, Path(folder))
            try:
                yield (
                    Preparer(workspace.options, workspace.engines, models, Progress(), workspace.note),
                    models,
                )
            finally:
                for path in Path(folder).glob("*.gguf"):
                    identity.forget(path)

    def screen(self, case: Case, turn: int) -> Findings:
        """The first look at a draw."""
        others = _OTHER_KERNELS_OF_A_GPU if self._workspace.engines.tested.gpus else _OTHER_KERNELS_OF_A_CPU
        return self.examine(case.model_copy(update={"parity": (*_OTHER_GRAPHS, others[turn % len(others)])}))

    def examine(
        self, case: Case, checks: Collection[str] = CHECKS, confirming: bool = False, fresh: bool = False
    ) -> Findings:
        """To confirm a failure, it takes new processes and gathers all the evidence."""
        workspace = self._workspace
        executor = Executor(self._pool, workspace.engines, lambda _: None, (), fresh=fresh or confirming)
        try:
            with self.preparer() as (prepare, models):
                trial = plain = Trial(prepare(case), executor, models, _CASES_IN_A_SEARCH, lambda _: Lookup())
                if workspace.engines.against:
                    theirs = replace(plain, prepared=prepare(case, Role.AGAINST))
                    trial = replace(plain, find_baseline=lookup.on_against_engine, against=theirs)
                chosen = {name: check for name, check in CHECKS.items() if name in ("scoring", *checks)}
                findings = examine(replace(trial, diagnose=confirming), chosen)
        except (PplregError, OSError) as error:
            findings = {"scoring": [interrupted(error)]}
        if self._pool.stopped:  # its processes were killed, which would look like a crash
            raise PoolStopped("the search was stopped")
        return findings
