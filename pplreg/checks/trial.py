"""What the checks of one case share: its run, its baseline, and the way to ask for more runs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from pplreg.checks.prepared import PreparedCase
from pplreg.core.baseline import Baseline
from pplreg.core.errors import PplregError
from pplreg.core.findings import TWINS_MUST_DO, Finding, NoBaseline
from pplreg.core.records import NoiseFloor, Tolerance
from pplreg.core.runs import Role, Run, RunFailure, RunRequest
from pplreg.engine.executor import Executor
from pplreg.inputs.models import ModelStore
from pplreg.judge.compare import Limits


@dataclass(frozen=True)
class Lookup:
    """The baseline, or a finding that says why there is none."""

    baseline: Baseline | None = None
    cross_platform: bool = False
    findings: Sequence[Finding] = ()
    cpu_floor: NoiseFloor | None = None  # beside a GPU's baseline, that of the same case on a CPU

    @property
    def absence(self) -> NoBaseline | None:
        return next((finding for finding in self.findings if isinstance(finding, NoBaseline)), None)

    @property
    def twins_must_do(self) -> bool:
        return self.absence is not None and self.absence.kind in TWINS_MUST_DO


def census_pass(request: RunRequest, run: Run) -> RunRequest:
    """In another process, so that it can also serve as the rerun."""
    return replace(request, batches=request.batches[:1], census=True, avoid_process=run.process)


@dataclass(frozen=True)
class Trial:
    prepared: PreparedCase
    executor: Executor
    models: ModelStore
    suite_size: int
    find_baseline: Callable[["Trial"], Lookup] = lambda _: Lookup()
    against: "Trial | None" = None  # the same case on the --against engine
    calibrate: bool = False  # measure the floor, whether or not the verdict needs it
    diagnose: bool = False  # consult the float32 control about failures
    cpu_twin: bool = True

    @cached_property
    def outcome(self) -> Run | RunFailure:
        """The case's own run, with its census of ops."""
        request = self.prepared.request()
        run = self.executor.run(request)
        if isinstance(run, RunFailure) or request.census:
            return run
        # The census makes a GPU synchronize more, which could hide a race, so there it gets its own pass.
        census = self.executor.run(census_pass(request, run))
        if isinstance(census, RunFailure):
            return census
        if request.job.backend not in census.info.ops:
            return RunFailure(
                "error", f"no op of this case ran on {request.job.backend}. Offload more layers."
            )
        return replace(run, info=replace(run.info, ops=census.info.ops))

    @property
    def run(self) -> Run:
        """For the checks that follow a finished run."""
        assert isinstance(self.outcome, Run)
        return self.outcome

    @cached_property
    def lookup(self) -> Lookup:
        return self.find_baseline(self)

    def is_bundled(self, role: Role) -> bool:
        try:
            engine, bundled = map(self.executor.engines, (role, Role.BUNDLED))
        except PplregError:
            return False
        return engine.contents.fingerprint == bundled.contents.fingerprint

    def limits(self, slack: float = 1, tolerance: Tolerance | None = None) -> Limits:
        return Limits(self.suite_size, slack, tolerance or self.prepared.case.tolerance)
