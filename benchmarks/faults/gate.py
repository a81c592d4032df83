"""Runs the default suite against each change, and judges the kept traces again."""

import os
import shutil
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from benchmarks.faults.planting import Change
from pplreg.commands import references
from pplreg.commands.check import Checker
from pplreg.commands.each_case import each_case
from pplreg.commands.lab import Lab
from pplreg.commands.options import Options
from pplreg.commands.refresh import refresh
from pplreg.core.result import CaseResult, Comparison, Result, Verdict, load_result
from pplreg.engine.machine import usable_cpus
from pplreg.inputs.suite import load_suite
from pplreg.judge.compare import OTHER_KERNELS, Policy, compare
from pplreg.store.baselines import BaselineStore
from pplreg.store.files import cache_dir, key_of, made_once, shipped

SUITE = load_suite("default")


@dataclass(frozen=True)
class Score:
    failing: list[str]
    changed: int  # cases with other bits
    margin: float  # the largest share of a limit that any measure reached
    largest_change: float  # of a case's perplexity


def folder() -> Path:
    """Traces are kept for as long as the suite stays the same."""
    return cache_dir("faults") / f"traces-{key_of([case.model_dump() for case in SUITE.cases])}"


def baselines(engine: Path) -> Path:
    """Recorded on the planted build with nothing switched on."""

    def record(target: Path) -> None:
        shutil.copytree(shipped("baselines"), target)  # cases with the same bits then need no calibration
        with Lab(Options(engine=str(engine), baselines=target, backend="cpu")) as lab:
            result = refresh(lab, SUITE)
        if result.exit_code:
            raise SystemExit(
                f"the unchanged build fails: {[c.evidence for c in result.cases if c.exit_code][:1]}"
            )

    folder().mkdir(exist_ok=True)
    return made_once(folder() / "baselines", record)


def _trace_path(change: Change) -> Path:
    return folder() / f"{change.name}-{key_of(change.edits, change.cmake)}.json"


def _run(change: Change, engine: Path, recorded: Path) -> None:
    def run(target: Path) -> None:
        os.environ.update(PLANTED=change.name, OMP_WAIT_POLICY="passive")
        with Lab(Options(engine=str(engine), baselines=recorded, backend="cpu", threads=1)) as lab:
            # These changes give the same bits on every run, so reruns could only double the time.
            checker = Checker(lab, SUITE, references.stored(lab, SUITE), diagnose=False, reruns=False)
            result = each_case(lab, "check", SUITE, checker)
        if unmeasured := [case.evidence for case in result.cases if case.exit_code == 125]:
            raise SystemExit(f"{change.name} could not be measured: {unmeasured[0]}")
        target.write_text(result.to_json())
        print(f"ran {change.name}", flush=True)

    made_once(_trace_path(change), run)


def missing(changes: Sequence[Change]) -> list[Change]:
    return [change for change in changes if not _trace_path(change).exists()]


def run_all(changes: Sequence[Change], engines: dict[tuple[str, ...], Path]) -> None:
    recorded = baselines(engines[()])
    with ProcessPoolExecutor(usable_cpus()) as pool:
        for future in [pool.submit(_run, change, engines[change.cmake], recorded) for change in changes]:
            future.result()


def _judged_again(case: CaseResult) -> list[Comparison]:
    # Always the strict limits of one platform, also for a build that counts as another.
    size = len(SUITE.cases)
    assert case.baseline_provenance and case.corpus
    baseline = BaselineStore(folder() / "baselines").load(
        case.baseline_provenance.platform, case.corpus, case.id
    )
    pairs = [(case.baseline_trace, case.trace, baseline.floor if baseline else None, Policy(size))]
    pairs += [(case.trace, twin.trace, twin.floor, Policy(size, OTHER_KERNELS)) for twin in case.parity]
    return [compare(old, new, floor, policy) for old, new, floor, policy in pairs if old and new and floor]


def kept(change: Change) -> Result:
    return load_result(_trace_path(change))


def score(change: Change) -> Score:
    cases = [case for case in kept(change).cases if case.verdict is not Verdict.SKIPPED]
    comparisons = {case.id: _judged_again(case) for case in cases}
    shares = [abs(m.value) / m.limit for judged in comparisons.values() for c in judged for m in c.measures]
    return Score(
        failing=[name for name, judged in comparisons.items() if not judged or any(c.failed for c in judged)],
        changed=sum(case.verdict is not Verdict.IDENTICAL for case in cases),
        margin=max(shares, default=0),
        largest_change=max(abs(case.change) if case.change is not None else float("inf") for case in cases),
    )
