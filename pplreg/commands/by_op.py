"""Chooses the cases that run an op, for `check --op`."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache

from pplreg.checks.lookup import StoredBaselines
from pplreg.core.case import Case
from pplreg.core.errors import PplregError, UsageError, suggest
from pplreg.core.runs import Run
from pplreg.core.threads import side_by_side
from pplreg.engine.machine import fast_cores
from pplreg.inputs.known_faults import may_fail
from pplreg.inputs.suite import Suite
from pplreg.runner.runner import Runner


def _names(ops: Mapping[str, Sequence[str]]) -> set[str]:
    """Each op with its type of weights, as MUL_MAT(Q4_0), and without."""
    return {name.upper() for some in ops.values() for op in some for name in (op, op.partition("(")[0])}


class _Census:
    """The ops of each case. None are known of one that does not run."""

    def __init__(self, runner: Runner, suite: Suite, cases: Sequence[Case]) -> None:
        options, self._runner = runner.options, runner
        self._cases, self._jobs = {case.id: case for case in cases}, options.jobs or fast_cores()
        self._stored = StoredBaselines(options.baselines, suite.built_in, options.strict)
        self._executor = runner.begin(self._jobs)
        self.live, self.recorded = cache(self._live), cache(self._recorded)

    def _live(self, name: str) -> set[str]:
        self._runner.progress.tick(f"listing the ops of {name}")
        with suppress(PplregError, OSError):
            request = self._runner.prepare(self._cases[name]).request()
            run = self._executor.run(replace(request, batches=request.batches[:1], census=True, brief=True))
            return _names(run.info.ops if isinstance(run, Run) else {})
        return set()

    def _recorded(self, name: str) -> set[str]:
        with suppress(PplregError):  # the case reports what is wrong with its baseline
            return _names(self._stored.ops(self._runner.engines.tested.platform, self._cases[name]))
        return set()

    def of_all(self, trusting: bool) -> dict[str, set[str]]:
        """If `trusting`, a baseline's list spares the run."""
        ops = side_by_side(
            lambda name: (trusting and self.recorded(name)) or self.live(name), self._cases, self._jobs
        )
        return dict(zip(self._cases, ops, strict=True))

    def running(self, op: str) -> set[str]:
        """With the cases whose ops are not known, since that op may be what stops them."""
        platform = self._runner.engines.tested.platform
        for trusting in (True, False):  # the engine may have gained or lost the op since the baselines
            ops = self.of_all(trusting)
            named = [name for name, own in ops.items() if op in own]
            silent = [name for name, own in ops.items() if not own]
            if any(op in self.live(name) or not self.live(name) for name in named):
                return {*named, *silent}
        if unexpected := {name for name in silent if not may_fail(self._cases[name], platform)}:
            return unexpected
        known = {name for own in ops.values() for name in own if ("(" in name) == ("(" in op)}
        raise UsageError(f"none of these cases runs the op {op}; {suggest(op, known)}")


def chosen(runner: Runner, suite: Suite, cases: Sequence[Case]) -> list[Case]:
    census = _Census(runner, suite, cases)
    wanted = (op.strip().upper() for given in runner.options.op for op in given.split(","))
    names = {name for op in wanted for name in census.running(op)}
    return [case for case in cases if case.id in names]
