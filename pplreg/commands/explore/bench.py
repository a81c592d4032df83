"""Judges one drawn case with the gate's own checks, and leaves nothing of its model behind."""

import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from pplreg.checks import lookup
from pplreg.checks.plan import CHECKS, examine
from pplreg.checks.trial import Trial
from pplreg.commands.verdicts import interrupted
from pplreg.core.case import Case, TwinKind
from pplreg.core.errors import PplregError
from pplreg.core.findings import Findings, Interrupted
from pplreg.core.progress import Progress
from pplreg.core.runs import Role, Run
from pplreg.engine.age import is_older
from pplreg.engine.machine import memory_for_this_process
from pplreg.engine.pool import PoolStopped
from pplreg.inputs import identity
from pplreg.inputs.models import ModelStore
from pplreg.runner.preparation import Preparer
from pplreg.runner.runner import Runner
from pplreg.store.files import cache_dir

_CASES_IN_A_SEARCH = 10_000  # the limits allow for this many chances of a false alarm
# The audit cannot tell whether a graph is built rightly, so every draw gets the twins that can.
_OTHER_GRAPHS: tuple[TwinKind, ...] = ("whole-chunk", "plain", "alone", "ubatches", "dirty")
# These mostly run kernels that other draws have audited, so they take turns.
_OTHER_KERNELS_OF_A_CPU: tuple[TwinKind, ...] = ("flash-attn", "repack", "threads", "fusion", "switches")
_OTHER_KERNELS_OF_A_GPU: tuple[TwinKind, ...] = ("flash-attn", "cpu", "graphs", "fusion", "switches")


def _with_second_opinion(trial: Trial, findings: Findings, prepare: Preparer) -> Findings:
    """With no other build, the bundled engine tells a model that no engine takes from a lost ability."""
    own, *rest = findings["scoring"]
    if trial.against or not (
        isinstance(own, Interrupted)
        and own.failure.may_be_refusal
        and own.failure.lack not in ("setting", "op")
    ):
        return findings
    theirs = replace(trial, prepared=prepare.even_if_refused(trial.prepared.case, Role.BUNDLED))
    may_lack = trial.is_bundled(Role.TESTED) or is_older(trial.prepared.engine, theirs.prepared.engine.info)
    lost = not may_lack and isinstance(theirs.attempt, Run)
    return {
        "scoring": [
            replace(own, standing="skipped" if not lost else "lost" if own.failure.lack else None),
            *rest,
        ]
    }


class Bench:
    def __init__(self, runner: Runner) -> None:
        self._runner, self._pool = runner, runner.executor.pool

    @contextmanager
    def _preparer(self, case: Case) -> Iterator[tuple[Preparer, ModelStore]]:
        runner = self._runner
        with tempfile.TemporaryDirectory(dir=cache_dir("scratch")) as folder:
            models = ModelStore(runner.quantize, Progress(), memory_for_this_process, Path(folder))
            models = models if case.generated else runner.models
            try:
                yield Preparer(runner.options, runner.engines, models, Progress(), runner.note), models
            finally:
                for path in Path(folder).glob("*.gguf"):
                    identity.forget(path)

    @contextmanager
    def opened(self, case: Case, fresh: bool = True) -> Iterator[tuple[Trial, Preparer]]:
        runner, case = self._runner, case.model_copy(update={"optional": True})
        with self._preparer(case) as (prepare, models):
            trial = Trial(
                prepare.even_if_refused(case), runner.executor.apart(fresh), models, _CASES_IN_A_SEARCH
            )
            if runner.engines.against:
                theirs = replace(trial, prepared=prepare.even_if_refused(case, Role.AGAINST))
                trial = replace(trial, find_baseline=lookup.on_against_engine, against=theirs)
                trial = replace(trial, added_switches=runner.engines.added_switches)
            yield trial, prepare

    def screen(self, case: Case, turn: int) -> Findings:
        """The first look at a draw."""
        others = _OTHER_KERNELS_OF_A_GPU if self._runner.engines.tested.gpus else _OTHER_KERNELS_OF_A_CPU
        return self.examine(case.model_copy(update={"parity": (*_OTHER_GRAPHS, others[turn % len(others)])}))

    def examine(
        self, case: Case, checks: Collection[str] = CHECKS, confirming: bool = False, fresh: bool = False
    ) -> Findings:
        """To confirm a failure, it takes new processes and gathers all the evidence."""
        try:
            with self.opened(case, fresh or confirming) as (trial, prepare):
                chosen = {name: check for name, check in CHECKS.items() if name in ("scoring", *checks)}
                findings = examine(replace(trial, diagnose=confirming), chosen)
                findings = _with_second_opinion(trial, findings, prepare)
        except (PplregError, OSError) as error:
            findings = {"scoring": [interrupted(error)]}
        if self._pool.stopped:  # its processes were killed, which would look like a crash
            raise PoolStopped("the search was stopped")
        return findings
