"""Runs the default suite against the shipped baselines on each real bug, beside llama.cpp's own tests."""

import tempfile
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path

import pplreg
from benchmarks.faults import peers
from benchmarks.faults.gate import GENERATED, SUITE
from benchmarks.faults.planting import Bug, Change, switched_on
from pplreg.commands import repro
from pplreg.commands.check import check
from pplreg.commands.explore.bench import Bench as Judge
from pplreg.commands.explore.failures import failures
from pplreg.commands.gate import Gate
from pplreg.core.errors import PplregError
from pplreg.core.exhibit import Exhibit
from pplreg.core.exploration import Discovery
from pplreg.core.result import Result
from pplreg.inputs.suite import load_suite
from pplreg.report import figures
from pplreg.report.issue import cause_of
from pplreg.runner.options import Options
from pplreg.runner.runner import Runner
from pplreg.store.files import shipped

_EXPLORING_SECONDS, _EXPLORE_TARGET = {"cpu": 120, "cuda": 30}, 0.8
# The ops of the fused kernels that test-backend-ops has names for.
_FUSED = {
    "TOPK_MOE": ("SOFT_MAX", "SIGMOID", "ARGSORT", "GET_ROWS", "SUM_ROWS", "CLAMP", "DIV", "SCALE"),
    "MUL_MAT_FUSION": ("MUL_MAT", "MUL_MAT_ID", "SWIGLU", "GEGLU"),
}


def _bits(result: Result) -> Mapping[str, object]:
    return {case.id: case.trace and case.trace.digests for case in result.cases}


def _blame(bug: Bug, result: Result) -> str:
    ops = {op for name in bug.ops for op in _FUSED.get(name, (name,))}
    return "absent" if not result.culprits else "right" if result.culprits[0].op in ops else "WRONG"


def _tell_blames(bugs: Sequence[Bug], bench: "Bench") -> bool:
    counts = Counter(bench.blames[bug.name] for bug in bugs if bug.name in bench.blames)
    print(
        f"the first op named: {', '.join(f'{counts[each]} {each}' for each in ('right', 'absent', 'WRONG'))}"
    )
    return not counts["WRONG"]


@dataclass(frozen=True)
class Bench:
    engine: Path
    backend: str
    select: tuple[str, ...]
    blames: dict[str, str] = field(default_factory=dict, compare=False)  # of the bugs that were caught

    def check(self) -> Result:
        """It stops at the first failure, and the quick cases go first."""
        options = Options.of(
            engine=self.engine,
            backend=self.backend,
            select=self.select,
            baselines=shipped("baselines"),
            fail_fast=True,
        )
        with Runner(options) as runner:
            gate = Gate(runner, SUITE, diagnose=False, first=GENERATED)
            return check(runner, SUITE, gate)

    @cached_property
    def unchanged(self) -> Result:
        if not (result := self.check()):
            raise SystemExit(f"the unchanged build fails: {[c.id for c in result.cases if c.exit_code]}")
        return result

    def _witness(self, bug: Bug) -> Mapping[str, object]:
        keys = {"corpus": "sample", "chunks": 1, **bug.witness}
        return _bits(pplreg.score(engine=self.engine, backend=self.backend, **keys))

    def gate(self, bug: Bug) -> tuple[str, str]:
        """The outcome, and what shows that the bug fires."""
        before = _bits(self.unchanged)
        with switched_on(bug.name):
            result = self.check()
            witnessed = self._witness(bug) if bug.witness and result.exit_code != 1 else None
        if failed := next((case for case in result.cases if case.exit_code == 1), None):
            self.blames[bug.name] = blame = _blame(bug, result)
            named = f", and names {result.culprits[0].op} ({blame})" if result.culprits else ""
            return "caught", f"{failed.id} is {failed.verdict}{named}"
        if changed := [name for name, bits in _bits(result).items() if bits != before[name]]:
            return "MISSED", f"{len(changed)} cases have other bits, such as {changed[0]}"
        if witnessed and witnessed != self._witness(bug):
            return "MISSED", "only its witness has other bits"
        return "NO EFFECT", ""


@cache
def _fails_anyway(name: str, bench: Bench, ops: tuple[str, ...]) -> bool:
    return peers.fails(name, bench.engine, bench.backend, ops)


def _peer(name: str, bench: Bench, bug: Bug) -> str:
    with switched_on(bug.name):
        if not peers.fails(name, bench.engine, bench.backend, bug.ops):
            return "missed"
    return "fails anyway" if _fails_anyway(name, bench, bug.ops if name == peers.BY_OP else ()) else "caught"


def report(title: str, bugs: Sequence[Bug], target: float, bench: Bench, tools: Sequence[str]) -> bool:
    print(f"\n{title}, on {bench.backend}\n{'bug':30}{'fix':8}{''.join(f'{tool:18}' for tool in tools)}")
    caught = dict.fromkeys(tools, 0)
    for bug in bugs:
        verdict, evidence = bench.gate(bug) if "pplreg" in tools else ("", "")
        outcomes = {tool: verdict if tool == "pplreg" else _peer(tool, bench, bug) for tool in tools}
        columns = "".join(f"{outcome:18}" for outcome in outcomes.values())
        print(f"{bug.name:30}{bug.pull_request or '':<8}{columns}{evidence}", flush=True)
        caught = {tool: count + (outcomes[tool] == "caught") for tool, count in caught.items()}
    print(", ".join(f"{tool} caught {count} of {len(bugs)}" for tool, count in caught.items()))
    return "pplreg" not in tools or (_tell_blames(bugs, bench) and caught["pplreg"] >= target * len(bugs))


def _shows_anyway(finding: Discovery, bench: Bench) -> bool:
    """The case may fail for another reason too, as when its CPU twin meets a known fault."""
    (case,) = load_suite(finding.suite).cases
    with Runner(Options.of(engine=bench.engine, backend=bench.backend)) as runner:
        return finding.cause in map(cause_of, failures(Judge(runner).examine(case, confirming=True)))


def report_explore(bugs: Sequence[Bug], bench: Bench, seed: int) -> bool:
    """A finding counts only if its case lacks that symptom with the bug switched off."""
    seconds, found = _EXPLORING_SECONDS[bench.backend], 0
    print(f"\nexplore --duration {seconds} --seed {seed} --fail-fast, on {bench.backend}")
    build = {"engine": bench.engine, "backend": bench.backend}
    for bug in bugs:
        with tempfile.TemporaryDirectory() as folder:
            with switched_on(bug.name):
                result = pplreg.explore(duration=seconds, seed=seed, output=folder, fail_fast=True, **build)
            tally = result.exploration
            assert tally is not None
            news = [
                each for each, case in zip(tally.discoveries, result.cases, strict=True) if not case.known
            ]
            own = [each for each in news if not _shows_anyway(each, bench)]
        found += bool(own)
        told = "; ".join(f"{each.cause}, with {each.trigger}" for each in own or news)
        outcome = f"found at {own[0].seconds:.0f} s" if own else "MISSED"
        print(
            f"{bug.name:30}{outcome:16}{tally.seconds:4.0f} s in all,{tally.judged:4} cases  {told}",
            flush=True,
        )
    print(f"explore found {found} of {len(bugs)}")
    return found >= _EXPLORE_TARGET * len(bugs)


def report_repro(bugs: Sequence[Bug], bench: Bench, sound: str | Path, folder: Path) -> bool:
    """`sound` is a build without the switches. A folder works if something in it showed the bug."""
    print(f"\nrepro, on {bench.backend}; the folders are in {folder}")
    caught = working = 0
    for bug in bugs:
        with switched_on(bug.name):
            if (result := bench.check()).exit_code != 1:
                continue
            started, bench.blames[bug.name] = time.monotonic(), _blame(bug, result)
            try:
                with Runner(repro.options_for(result, against=sound)) as runner:
                    exhibits = repro.repro(runner, result, folder / bug.name)
                told = "; ".join(
                    f"{_tool(each)}: {', '.join(gave for _, gave in each.rows)}" for each in exhibits
                )
            except PplregError as error:
                exhibits, told = [], f"MISSED: {error}"
        caught, working = caught + 1, working + bool(exhibits)
        print(
            f"{bug.name:30}{bench.blames[bug.name]:8}{time.monotonic() - started:4.0f} s  {told}", flush=True
        )
    print(f"repro wrote a working folder for {working} of the {caught} bugs that the gate caught")
    return _tell_blames(bugs, bench) and working == caught


def _tool(exhibit: Exhibit) -> str:
    return next(word for word in exhibit.commands[-1].split() if "=" not in word and word != "env")


def report_change(change: Change, bench: Bench) -> bool:
    """For a change that is planted where the shipped baselines must serve."""
    with switched_on(change.name):
        result = bench.check()
    named = [culprit.op for culprit in result.culprits]
    print(f"{change.name:30}{change.kind:10}{figures.tally(result)} {' '.join(named)}", flush=True)
    if change.kind == "fault":
        return bool(set(named) & set(change.ops))
    return bool(result) and any(case.verdict == "equivalent" for case in result.cases)
