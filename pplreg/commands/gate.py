"""Plans the cases of `check`, `refresh` and `locate` on the pool, and gives each its checks."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from pplreg.checks import lookup
from pplreg.checks.plan import CHECKS, Step, examine
from pplreg.checks.trial import Extent, Lookup, Trial
from pplreg.checks.twins import on_cpu
from pplreg.core.case import Case
from pplreg.core.errors import PplregError
from pplreg.core.findings import Findings
from pplreg.core.models import needs_tables
from pplreg.core.runs import Role
from pplreg.engine.machine import default_threads, fast_cores
from pplreg.engine.pool import MOST_ON_A_GPU
from pplreg.engine.supervisor import failure_of
from pplreg.inputs.suite import Suite
from pplreg.runner.preparation import DEFAULT_CHUNKS
from pplreg.runner.prepared import work_of
from pplreg.runner.runner import Runner

_MOST_JOBS = 16  # unless --jobs asks for more
_WAITING_CASES = 2  # beyond the jobs, so that the cores have work while a model is being made
_CORES_FOR_A_TWIN = 4  # about
_EARLY_ON_A_GPU = MOST_ON_A_GPU["plain"] + MOST_ON_A_GPU["turns"] + 1  # the last is for reruns


def _grouped(cases: Sequence[Case]) -> list[Case]:
    """Cases that can share a loaded model, next to each other."""
    order: dict[object, int] = {}
    keys = {case.id: (case.model, case.quantize, tuple(sorted(case.env.items()))) for case in cases}
    for key in keys.values():
        for length in (1, 2, 3):
            order.setdefault(key[:length], len(order))
    return sorted(cases, key=lambda case: [order[keys[case.id][:length]] for length in (1, 2, 3)])


def _is_slow_on_a_gpu(case: Case) -> bool:
    return bool(case.gpu_memory) or not case.generated or "switches" in case.parity


@dataclass
class Gate:
    runner: Runner
    suite: Suite
    find_baseline: Callable[[Trial], Lookup] | None = None  # in place of the one that the options name
    calibrate: bool = False  # whatever the options say
    diagnose: bool = True
    large_cpu_twins: bool = True  # they take minutes
    first: Collection[str] = ()  # the ids of cases to start with
    checks: Mapping[str, Step] = field(default_factory=lambda: CHECKS)
    spared: Mapping[str, Collection[str]] = field(
        default_factory=dict
    )  # the checks that a case may go without
    sanitized: Mapping[str, Extent] = field(default_factory=dict)
    cached_roles: Collection[Role] = (Role.AGAINST,)  # the engine under test must really run

    def __post_init__(self) -> None:
        options = self.runner.options
        self.stored = lookup.StoredBaselines(options.baselines, self.suite.built_in, options.strict)
        self._lock = threading.Lock()
        self._examined: dict[str, tuple[Case, Findings, float]] = {}  # with the seconds that each took
        # Loading a GPU's driver takes a second or two in each process, so they all begin now.
        with suppress(PplregError, OSError):  # `each_case` meets the same error, and reports it
            if (engine := self.runner.engines.tested).may_use_gpu:
                wanted = min(options.jobs or _MOST_JOBS, fast_cores(), len(options.cases(self.suite)))
                engine.start_early(on_cpu=False, count=min(wanted, _EARLY_ON_A_GPU))
                engine.start_early(on_cpu=True, count=wanted // _CORES_FOR_A_TWIN)

    def _jobs(self, cases: Sequence[Case]) -> int:
        asked, on_cpu = self.runner.options.jobs, self.runner.engines.tested.backend == "cpu"
        threads = min(
            (case.settings.threads or (default_threads() if on_cpu else 1) for case in cases), default=1
        )
        room = max(1, fast_cores() // threads)
        if asked and room < min(asked, len(cases)):
            self.runner.progress.note(
                f"each case takes {threads} of {fast_cores()} cores, so only {room} can run at a time"
                + ("; a lower -t lets more run" if threads > 1 else "")
            )
        return min(asked or _MOST_JOBS, room)

    def plan(self, cases: Sequence[Case]) -> tuple[Sequence[Case], int]:
        runner, jobs = self.runner, self._jobs(cases)
        self._side_by_side = jobs > 1
        pool = runner.begin(jobs, self.cached_roles).pool
        self._users = Counter(key for case in cases for key in (case.model, (case.model, case.quantize)))
        order, on_gpu = _grouped(cases), runner.engines.tested.gpus
        if not runner.options.fail_fast:
            # These take long, or wait for one process, and would leave cores idle when their turn came.
            real = [case for case in order if not case.generated]
            for slow in (real, [case for case in order if needs_tables(case.quantize or "")]):
                runner.prepare.make_ahead(slow, lambda: pool.stopped)
            # Beside a GPU, what is slow or starts many processes must not be left to run alone at the end.
            order.sort(key=lambda case: not _is_slow_on_a_gpu(case) if on_gpu else not case.generated)
        # Cases that wait for a twin on the CPU must not leave the GPU idle.
        threads = jobs if jobs == 1 or runner.options.jobs else 2 * jobs if on_gpu else jobs + _WAITING_CASES
        # A sanitizer is slow, and names the kernel of a race that another case would only show.
        return sorted(
            order, key=lambda case: (case.id not in self.sanitized, case.id not in self.first)
        ), threads

    def _trial(self, case: Case) -> Trial:
        runner, options = self.runner, self.runner.options
        prepared = runner.prepare.even_if_refused(case)
        is_unasked = case.gpu_memory and "cpu" not in case.parity
        cpu_twin = not is_unasked if self.large_cpu_twins else prepared.suits_a_cpu
        plain = Trial(prepared, runner.executor, runner.models, len(self.suite.cases), cpu_twin=cpu_twin)
        calibrate = self.calibrate or options.calibrate
        trial = replace(plain, calibrate=calibrate, diagnose=self.diagnose, strict=options.strict)
        trial = replace(trial, sanitize=self.sanitized.get(case.id))
        if self.find_baseline or not (against := runner.engines.against):
            return replace(trial, find_baseline=self.find_baseline or self.stored)
        try:
            theirs = replace(plain, prepared=runner.prepare.even_if_refused(case, Role.AGAINST))
        except PplregError as error:  # a crash or a race of this engine still outranks it
            theirs = replace(plain, prepared=replace(prepared, engine=against, refusal=failure_of(error)))
        added = runner.engines.added_switches
        return replace(trial, find_baseline=lookup.on_against_engine, against=theirs, added_switches=added)

    def work_of(self, name: str) -> float:
        case = self._examined[name][0]
        return work_of(self.runner.prepare.model(case), case.settings, case.settings.chunks or DEFAULT_CHUNKS)

    def reopened(self, name: str) -> tuple[Trial, Findings, float]:
        """A case that has been examined, to be looked into further with the machine to itself."""
        case, findings, seconds = self._examined[name]
        self.runner.begin(cached=self.cached_roles)
        return self._trial(case), findings, seconds

    def __call__(self, case: Case) -> Findings:
        started, trial = time.monotonic(), self._trial(case)
        spared = self.spared.get(case.id, ())
        if (
            self._side_by_side
            and "cpu" in case.parity
            and "parity" not in spared
            and (case.recheck_unchanged or trial.calibrate)
            and len(trial.prepared.tokens)
            and (twin := on_cpu(trial))
        ):
            trial.executor.start(twin[2])  # the slowest run, and it waits for no other
        findings = examine(trial, self.checks, spared)
        with self._lock:
            self._examined[case.id] = (case, findings, time.monotonic() - started)
            self._users.subtract((case.model, (case.model, case.quantize)))
            if not self._users[case.model]:
                self.runner.models.release(case.model)
            if not self._users[case.model, case.quantize]:
                trial.executor.release(trial.prepared.model.facts.weights)
        return findings
