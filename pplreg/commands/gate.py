"""Plans the cases of `check`, `refresh` and `locate` on the pool, and gives each its checks."""

import threading
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from pplreg.checks import lookup
from pplreg.checks.plan import CHECKS, Check, examine
from pplreg.checks.prepared import work_of
from pplreg.checks.trial import Lookup, Trial
from pplreg.checks.twins import twin_of
from pplreg.commands.preparation import DEFAULT_CHUNKS
from pplreg.commands.verdicts import interrupted, known_scope
from pplreg.commands.workspace import Workspace
from pplreg.core.case import Case
from pplreg.core.errors import PplregError
from pplreg.core.findings import Findings
from pplreg.core.runs import Role, RunFailure
from pplreg.engine.executor import Executor
from pplreg.engine.machine import default_threads, fast_cores
from pplreg.engine.pool import MOST_ON_A_GPU
from pplreg.inputs.suite import Suite

_MOST_JOBS = 16  # unless --jobs asks for more
_MOST_GENERATING = 4  # each holds its largest tensor in memory several times over
_CORES_FOR_A_TWIN = 4  # about


def _grouped(cases: Sequence[Case]) -> list[Case]:
    """Cases that can share a loaded model, next to each other."""
    order: dict[object, int] = {}
    keys = {case.id: (case.model, case.quantize, tuple(sorted(case.env.items()))) for case in cases}
    for key in keys.values():
        for length in (1, 2, 3):
            order.setdefault(key[:length], len(order))
    return sorted(cases, key=lambda case: [order[keys[case.id][:length]] for length in (1, 2, 3)])


@dataclass
class Gate:
    workspace: Workspace
    suite: Suite
    find_baseline: Callable[[Trial], Lookup] | None = None  # in place of the one that the options name
    calibrate: bool = False  # whatever the options say
    diagnose: bool = True
    large_cpu_twins: bool = True  # they take minutes
    first: Collection[str] = ()  # the ids of cases to start with
    checks: Mapping[str, Check] = field(default_factory=lambda: CHECKS)
    cached_roles: Collection[Role] = (Role.AGAINST,)  # the engine under test must really run

    def __post_init__(self) -> None:
        options = self.workspace.options
        self._stored = lookup.StoredBaselines(options.baselines, self.suite.built_in, options.strict)
        self._lock = threading.Lock()
        # Loading a GPU's driver takes a second or two in each process, so they all begin now.
        with suppress(PplregError, OSError):  # `each_case` meets the same error, and reports it
            if (engine := self.workspace.engines.tested).may_use_gpu:
                wanted = min(options.jobs or _MOST_JOBS, fast_cores(), len(options.cases(self.suite)))
                engine.start_early(on_cpu=False, count=min(wanted, MOST_ON_A_GPU["plain"] + 1))
                engine.start_early(on_cpu=True, count=wanted // _CORES_FOR_A_TWIN)

    def _jobs(self, cases: Sequence[Case]) -> int:
        asked, on_cpu = self.workspace.options.jobs, self.workspace.engines.tested.backend == "cpu"
        threads = min(
            (case.settings.threads or (default_threads() if on_cpu else 1) for case in cases), default=1
        )
        room = max(1, fast_cores() // threads)
        if asked and room < min(asked, len(cases)):
            self.workspace.progress.note(
                f"each case takes {threads} of {fast_cores()} cores, so only {room} can run at a time"
                + ("; a lower -t lets more run" if threads > 1 else "")
            )
        return min(asked or _MOST_JOBS, room)

    def _work(self, case: Case) -> float:
        """Without its tokens, as tokenizing can overlap other cases' runs."""
        try:
            model = self.workspace.prepare.model(case)
        except (PplregError, OSError):
            return 0
        return work_of(model, case.settings, case.settings.chunks or DEFAULT_CHUNKS)

    def plan(self, cases: Sequence[Case]) -> tuple[Sequence[Case], int]:
        workspace, jobs = self.workspace, self._jobs(cases)
        self._side_by_side = jobs > 1
        self._executor = Executor(
            workspace.open_pool(jobs), workspace.engines, workspace.note, self.cached_roles
        )
        self._users = Counter((case.model, case.quantize) for case in cases)
        order = _grouped(cases)
        # A long case must not be left to run alone at the end.
        if jobs > 1 and not workspace.options.fail_fast:
            workspace.prepare.generate_side_by_side(cases, min(jobs, _MOST_GENERATING))
            order = _grouped(sorted(cases, key=self._work, reverse=True))
        # Cases that wait for a long twin on the CPU must not leave the GPU idle.
        more = jobs > 1 and workspace.engines.tested.gpus and not workspace.options.jobs
        return sorted(order, key=lambda case: case.id not in self.first), 2 * jobs if more else jobs

    def _trial(self, case: Case) -> Trial:
        workspace = self.workspace
        prepared = workspace.prepare(case)
        cpu_twin = self.large_cpu_twins or prepared.model.facts.small
        plain = Trial(prepared, self._executor, workspace.models, len(self.suite.cases), cpu_twin=cpu_twin)
        # Only those who name a known failure want to hear more of it.
        diagnose = self.diagnose and bool(workspace.options.select or not known_scope(workspace, case))
        trial = replace(plain, calibrate=self.calibrate or workspace.options.calibrate, diagnose=diagnose)
        if self.find_baseline or not (against := workspace.engines.against):
            return replace(trial, find_baseline=self.find_baseline or self._stored)
        try:
            theirs = replace(plain, prepared=workspace.prepare(case, Role.AGAINST))
        except PplregError as error:  # a crash or a race of this engine still outranks it
            absent = Lookup(
                findings=[lookup.unusable_against(against.build.name, interrupted(error), case.optional)]
            )
            return replace(trial, find_baseline=lambda _: absent)
        return replace(trial, find_baseline=lookup.on_against_engine, against=theirs)

    def may_lack(self, case: Case) -> bool:
        """Not where the other engine runs the case or, under --strict, where it has a baseline."""
        workspace = self.workspace
        if not workspace.engines.against:
            return not (
                workspace.options.strict and self._stored.recorded(workspace.engines.tested.platform, case)
            )
        try:
            return isinstance(self._executor.run(workspace.prepare(case, Role.AGAINST).request()), RunFailure)
        except (PplregError, OSError):
            return True

    def __call__(self, case: Case) -> Findings:
        trial = self._trial(case)
        if self._side_by_side and "cpu" in case.parity and (twin := twin_of(trial, "cpu")):
            self._executor.start(twin[1])  # the slowest run, and it waits for no other
        findings = examine(trial, self.checks)
        with self._lock:
            self._users[case.model, case.quantize] -= 1
            if not self._users[case.model, case.quantize]:
                self._executor.release(trial.prepared.model.facts.weights)
        return findings

    def stop(self) -> None:
        self._executor.stop()
