"""Searches generated cases for one that fails, and shrinks it."""

import itertools
import math
import secrets
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from pplreg.commands import coverage
from pplreg.commands.coverage.base import base_of
from pplreg.commands.coverage.probing import Prober
from pplreg.commands.explore.backlog import Backlog, FailingDraw
from pplreg.commands.explore.bench import Bench
from pplreg.commands.explore.draws import case_of, choice_like, draws
from pplreg.commands.explore.failures import failures, is_refusal, origin
from pplreg.commands.explore.finder import Finder
from pplreg.commands.explore.retrial import Retrial
from pplreg.core.errors import PplregError, UsageError
from pplreg.core.exploration import Exploration
from pplreg.core.findings import Findings, Interrupted, Kind, Scored, each_finding
from pplreg.core.outcomes import Outcome
from pplreg.core.result import Result
from pplreg.engine.machine import fast_cores
from pplreg.inputs.suite import load_suite
from pplreg.inputs.zoo.space import Choice
from pplreg.judge import culprits
from pplreg.judge.decide import Policy
from pplreg.report import evidence
from pplreg.runner.runner import Runner

DEFAULT_DURATION, DEFAULT_FOLDER = 600.0, Path("pplreg-findings")
_MOST_JOBS, _SECONDS_BETWEEN_LINES = 16, 30
_HOPELESS = 25  # draws that could not be measured, or that were refused before any was judged
_UNMEASURED = (Kind.ERROR, Kind.DOUBTED_OP, Kind.BASELINE_UNUSABLE)
_SHARE_THAT_SHRINKS = 0.25  # of the jobs, at most, while the others draw


def _favoured(runner: Runner) -> list[Choice]:
    """Choices that reach the changed kernels, as far as the full suite's generated cases tell."""
    if not (runner.engines.against and (base := base_of(runner, (), False))):
        return []
    cases, _ = coverage.by_cost([case for case in load_suite("full").cases if runner.can_run(case)])
    with coverage.changed_kernels(runner, base) as (search, _):
        reaching = []
        if any(each.signs for each in search.sought):
            with closing(Prober(runner, search.traced, search.sought)) as prober:
                prober.probe(cases, twins=False)
                reaching = [case for case in cases if prober.reached[case.id]]
    if reaching:
        runner.note(f"most draws are variations on the {len(reaching)} cases that run the changed kernels")
    elif search.sought:
        runner.note("no case is known to run the changed kernels, so the draws favour none")
    return [choice_like(case) for case in reaching]


class _Drawing:
    def __init__(
        self, runner: Runner, bench: Bench, finder: Finder, tally: Exploration, duration: float
    ) -> None:
        self._runner, self._bench, self._finder, self._tally = runner, bench, finder, tally
        self._lock = threading.Lock()
        self._started = self._told = time.monotonic()
        self._deadline = self._started + duration
        self._ops, self._architectures = set[str](), set[str]()
        self._failures, self._likely_known = Backlog(), Backlog()
        self.gaps: list[str] = []  # why draws could not be measured

    @property
    def seconds(self) -> float:
        return round(time.monotonic() - self._started, 1)

    def _count(self, choice: Choice, findings: Findings) -> None:
        tally, first = self._tally, findings["scoring"][0]
        everything = list(each_finding(findings))
        if is_refusal(findings):
            assert isinstance(first, Interrupted)
            tally.refused += 1
            if not tally.judged and tally.refused >= _HOPELESS:
                raise PplregError(f"none of {tally.refused} cases ran. The last: {first.failure.cause}")
            return
        gaps = [
            each
            for each in everything
            if each.kind in _UNMEASURED and not each.standing and each.check != "floor"
        ]
        if gaps and not failures(findings):
            self.gaps.append(f"{choice}: {evidence.evidence(gaps[0], Policy())[0]}")
            return
        tally.judged += 1
        tally.older += any(each.standing == "inherited" for each in everything)
        tally.undecided += any(each.is_noise and not each.standing for each in everything) and not failures(
            findings
        )
        if isinstance(first, Scored) and first.provenance:
            self._ops.update(first.provenance.run.ops.get(first.provenance.run.backend, ()))
            self._architectures.add(choice["model"])
            tally.ops, tally.architectures = sorted(self._ops), sorted(self._architectures)

    def _show_progress(self) -> None:
        tally, progress = self._tally, self._runner.progress
        due = time.monotonic() - self._told > _SECONDS_BETWEEN_LINES
        self._told = time.monotonic() if due else self._told
        (progress.step if due else progress.tick)(
            f"{tally.judged} cases of {len(tally.architectures)} architectures, with {len(tally.ops)} "
            f"pairs of an op and a type; findings: {len(self._finder.discoveries)}"
        )

    def _failed_fast(self) -> bool:
        return self._runner.options.fail_fast and self._finder.has_news

    def _is_over(self) -> bool:
        return time.monotonic() > self._deadline or self._failed_fast() or len(self.gaps) >= _HOPELESS

    def _queue(self, choice: Choice, outcome: Outcome) -> None:
        retrial = Retrial(self._runner, self._bench, outcome)
        choice = retrial.apart_from_known(choice)
        known = retrial.looks_known(choice)
        failure = FailingDraw(choice, retrial, self.seconds, known.name if known else origin(outcome))
        (self._likely_known if known else self._failures).waiting.append(failure)

    def _follow_up(self, failure: FailingDraw) -> None:
        real = self._finder.follow_up(failure.choice, failure.retrial, failure.seconds)
        with self._lock:
            self._tally.undecided += not real

    def work(self, choices: Iterator[tuple[int, Choice]], jobs: int) -> None:
        shrinking = 1 if self._runner.options.fail_fast else math.ceil(jobs * _SHARE_THAT_SHRINKS)
        while not self._is_over():
            with self._lock:
                number, choice = next(choices)
            case = case_of(choice)
            assert case is not None
            findings = self._bench.screen(case, number)
            with self._lock:
                self._count(choice, findings)
                self._show_progress()
            if found := failures(findings):
                self._queue(choice, found[0])
            self._failures.work_off(
                self._follow_up, shrinking, lambda: self._finder.has_news and self._is_over()
            )

    def finish(self, jobs: int) -> None:
        """Known faults have waited, as shrinking them would take the search's time."""
        self._likely_known.work_off(self._follow_up, jobs, self._failed_fast)

    @property
    def left_over(self) -> int:
        return len(self._failures.waiting) + len(self._likely_known.waiting)


def explore(runner: Runner, duration: float | None, seed: int | None, folder: Path | None) -> Result:
    options, engines = runner.options, runner.engines
    if duration is not None and not 0 < duration < math.inf:
        raise UsageError(f"--duration is {duration:g}, but must be a number of seconds over 0")
    if options.shard and seed is None:
        raise UsageError("shards divide the draws of one seed. Give each the same --seed.")
    if (folder := folder or DEFAULT_FOLDER).exists() and not folder.is_dir():
        raise UsageError(f"--output {folder} is not a folder. Name another.")
    tally = Exploration(seed=secrets.randbelow(1_000_000) if seed is None else seed)
    runner.confirm_backend()
    result = Result(command="explore", suite=f"seed {tally.seed}", shard=options.shard, **runner.described())
    index, count = options.shard or (1, 1)
    choices = itertools.islice(
        enumerate(draws(tally.seed, bool(engines.tested.gpus), _favoured(runner))), index - 1, None, count
    )
    runner.progress.step(f"exploring with --seed {tally.seed}")
    jobs = options.jobs or min(fast_cores(), _MOST_JOBS)
    with_openmp = all(each.has_openmp for each in (engines.tested, engines.against) if each)
    runner.begin(jobs, shares_cores=with_openmp)
    bench = Bench(runner)
    finder = Finder(runner, bench, result, folder)
    search = _Drawing(runner, bench, finder, tally, duration or DEFAULT_DURATION)
    with ThreadPoolExecutor(jobs) as threads:
        try:
            list(threads.map(lambda _: search.work(choices, jobs), range(jobs)))
            list(threads.map(lambda _: search.finish(jobs), range(jobs)))
        finally:
            runner.stop()
    tally.seconds, tally.left_over, tally.discoveries = search.seconds, search.left_over, finder.discoveries
    result.errors += [
        f"{len(search.gaps)} draws could not be measured. The first was {gap}" for gap in search.gaps[:1]
    ]
    update = {"exploration": tally, "notes": runner.notes, "culprits": culprits.of_cases(result.cases)}
    return result.model_copy(update=update)
