"""What the checks of one case share: its run, its baseline, and the way to ask for more runs."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from pplreg.core.baseline import Baseline
from pplreg.core.errors import Lack, PplregError
from pplreg.core.findings import TWINS_MUST_DO, Finding, NoBaseline, NotApplicable
from pplreg.core.outcomes import Outcome
from pplreg.core.records import NoiseFloor, Tolerance
from pplreg.core.runs import Role, Run, RunFailure, RunRequest
from pplreg.engine.executor import Executor
from pplreg.inputs.models import ModelStore
from pplreg.judge.compare import Limits
from pplreg.runner.prepared import PreparedCase

Extent = Literal["alone", "with-twins"]


@dataclass(frozen=True)
class Lookup:
    """The reference's outcomes and its baseline, or a finding that says why there is none."""

    baseline: Baseline | None = None
    cross_platform: bool = False
    findings: Sequence[Finding] = ()
    cpu_floor: NoiseFloor | None = None  # beside a GPU's baseline, that of the same case on a CPU
    outcomes: Sequence[Outcome] = ()
    may_lack: Callable[[], Collection[Lack]] = tuple  # what this engine may lack, though the reference has it

    @property
    def absence(self) -> NoBaseline | None:
        return next((finding for finding in self.findings if isinstance(finding, NoBaseline)), None)

    @property
    def twins_must_do(self) -> bool:
        return self.absence is not None and self.absence.kind in TWINS_MUST_DO


@dataclass(frozen=True)
class Trial:
    prepared: PreparedCase
    executor: Executor
    models: ModelStore
    suite_size: int
    find_baseline: Callable[["Trial"], Lookup] = lambda _: Lookup(findings=[NotApplicable()])
    against: "Trial | None" = None  # the same case on the --against engine
    calibrate: bool = False  # measure the floor, whether or not the verdict needs it
    diagnose: bool = False  # consult the float32 control about failures
    cpu_twin: bool = True
    strict: bool = False
    sanitize: Extent | None = None
    added_switches: Sequence[str] = ()
    # Python 3.11's cached_property has one lock for all instances, so the cases would wait for each other.
    _attempts: list[Run | RunFailure] = field(default_factory=list, init=False)
    _lookups: list[Lookup] = field(default_factory=list, init=False)

    @property
    def attempt(self) -> Run | RunFailure:
        """The case's own run, with its census of ops."""
        if not self._attempts:
            self._attempts.append(self._attempt())
        return self._attempts[0]

    @property
    def gets_dirty(self) -> bool:
        return "dirty" in self.prepared.case.parity

    def second_pass(self, run: Run, dirty: bool = False) -> RunRequest:
        """One brief run in another process serves as the census, the dirty twin and the rerun."""
        first = self.prepared.request()
        again = replace(first, batches=first.batches[:1], census=True, brief=True, avoid_process=run.process)
        return replace(again, job=replace(first.job, dirty=dirty))

    def _attempt(self) -> Run | RunFailure:
        if self.prepared.refusal:
            return self.prepared.refusal
        request = self.prepared.request()
        run = self.executor.run(request)
        if isinstance(run, RunFailure) or request.census:
            return run
        # The census makes a GPU synchronize more, which could hide a race, so there it gets its own pass.
        census = self.executor.run(self.second_pass(run, self.gets_dirty))
        if isinstance(census, RunFailure):
            census = self.executor.run(self.second_pass(run))
        if isinstance(census, RunFailure):
            return census
        if request.job.backend not in census.info.ops:
            cause = f"no op of this case ran on {request.job.backend}"
            if request.job.settings.gpu_layers == 0:  # the scheduler then chooses, and may choose none
                return RunFailure("unsupported", cause, lack="setting", advice="Offload more layers.")
            return RunFailure("error", f"{cause}. Offload more layers.")
        return replace(run, info=replace(run.info, ops=census.info.ops))

    @property
    def run(self) -> Run:
        """For the checks that follow a finished run."""
        assert isinstance(self.attempt, Run)
        return self.attempt

    @property
    def is_finite(self) -> bool:
        """Whether it ran to its end, with logits that can be compared."""
        return isinstance(self.attempt, Run) and not self.attempt.trace.first_nonfinite()

    @property
    def lookup(self) -> Lookup:
        if not self._lookups:
            self._lookups.append(self.find_baseline(self))
        return self._lookups[0]

    @property
    def sound_baseline(self) -> Baseline | None:
        """One of this platform, whose reference failed no check."""
        lookup = self.lookup
        is_sound = not (self.calibrate or lookup.cross_platform or any(x.signature for x in lookup.outcomes))
        return lookup.baseline if is_sound else None

    @property
    def is_settled(self) -> bool:
        """It has repeated the bits of a sound reference, and the suite asks no more of it then."""
        baseline = None if self.prepared.case.recheck_unchanged else self.sound_baseline
        return baseline is not None and baseline.trace.digests == self.run.trace.digests

    def is_bundled(self, role: Role) -> bool:
        try:
            engine, bundled = map(self.executor.engines, (role, Role.BUNDLED))
        except PplregError:
            return False
        return engine.contents.fingerprint == bundled.contents.fingerprint

    def limits(self, slack: float = 1, tolerance: Tolerance | None = None) -> Limits:
        return Limits(self.suite_size, slack, tolerance or self.prepared.case.tolerance)
