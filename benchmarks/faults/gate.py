"""Runs the gate itself on the default suite against each change. Runs are kept, so judging again is quick."""

import shutil
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from benchmarks.faults.planting import Change, switched_on
from pplreg.checks.plan import CHECKS
from pplreg.commands.check import check
from pplreg.commands.gate import Gate
from pplreg.commands.refresh import refresh
from pplreg.core.runs import Role
from pplreg.inputs.suite import load_suite
from pplreg.runner.options import Options
from pplreg.runner.runner import Runner
from pplreg.store.files import cache_dir, key_of, made_once, shipped, stamp

SUITE = load_suite("default")
GENERATED = [case.id for case in SUITE.cases if case.model.startswith("generated://")]  # the quick cases
_OTHER_PLATFORM = "cpu-elsewhere"
# These changes give the same bits on every run, so reruns could only double the time.
_CHECKS = {name: check for name, check in CHECKS.items() if name != "rerun"}


@dataclass(frozen=True)
class Score:
    failing: list[str]
    unmeasured: list[str]
    changed: int  # cases with other bits
    margin: float  # the largest share of a limit that any measure of the logits reached
    ops_margin: float  # the same of the ops
    named: str | None  # the first culprit
    largest_change: float  # of a case's perplexity


def baselines(engine: Path) -> Path:
    """Recorded on the planted build with nothing switched on."""

    def record(target: Path) -> None:
        shutil.copytree(shipped("baselines"), target)
        with Runner(Options.of(engine=engine, baselines=target, backend="cpu", threads=1)) as runner:
            result = refresh(runner, SUITE)
        if not result:
            raise SystemExit(
                f"the unchanged build fails: {[c.evidence for c in result.cases if c.exit_code][:1]}"
            )

    key = key_of([case.model_dump() for case in SUITE.cases], stamp(sorted(engine.glob("bin/lib*"))))
    return made_once(cache_dir("faults") / f"baselines-{key}", record)


def elsewhere(engine: Path) -> Path:
    """The same, as a machine with no baselines of its own finds them."""
    recorded = baselines(engine)

    def move(target: Path) -> None:
        with Runner(Options.of(engine=engine, backend="cpu")) as runner:
            own = runner.engines.tested.platform
        shutil.copytree(recorded / own, target / _OTHER_PLATFORM)

    return made_once(recorded.with_name(f"{recorded.name}-elsewhere"), move)


@cache
def score(change: Change, engine: Path, recorded: Path, fail_fast: bool) -> Score:
    options = Options.of(engine=engine, baselines=recorded, backend="cpu", threads=1, fail_fast=fail_fast)
    first = GENERATED if fail_fast else ()
    with switched_on(change.name), Runner(options) as runner:
        suite = replace(SUITE, built_in=False)  # or the shipped baselines would stand in
        gate = Gate(runner, suite, diagnose=False, first=first, checks=_CHECKS, cached_roles=list(Role))
        result = check(runner, suite, gate)
    # A change that avoids a known fault moves that case's logits as far as the fault did.
    mended = {case.id for case in result.cases if any(each.standing == "mended" for each in case.outcomes)}
    ran = [case for case in result.cases if case.trace and not case.known and case.id not in mended]
    comparisons = [
        each for case in ran for each in (case.comparison, *(p.comparison for p in case.parity)) if each
    ]
    return Score(
        failing=[case.id for case in result.cases if case.exit_code == 1],
        unmeasured=[f"{case.id}: {case.evidence[0]}" for case in result.cases if case.exit_code == 125],
        changed=sum(not case.comparison or bool(case.comparison.measures) for case in ran),
        margin=max((abs(m.value) / m.limit for each in comparisons for m in each.measures), default=0),
        ops_margin=max((case.audit.times_rounding for case in ran if case.audit), default=0),
        named=next((culprit.op for culprit in result.culprits), None),
        largest_change=max(
            (float("inf") if case.change is None else abs(case.change) for case in ran if case.baseline_ppl),
            default=0,
        ),
    )
