"""Chooses the fewest cases that run each changed piece of code on each of its shapes."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import product
from typing import NamedTuple

from pplreg.commands.coverage.probing import CaseTrace, Prober
from pplreg.core.backends import backend_named
from pplreg.core.case import Case
from pplreg.core.cover import greedy_cover
from pplreg.engine.coverage.sought import op_named_in
from pplreg.engine.coverage.tracing import TracePlan
from pplreg.inputs.known_faults import may_fail
from pplreg.runner.runner import Runner

_WORK_OF_ANY_CASE = 1e9  # parameters times tokens: what loading and judging cost, however small it is
_SAMPLE = 6  # cases that are always traced, and get every check
Goal = tuple[str, str]  # a sign, and a shape to run it on
Traces = Mapping[str, CaseTrace]


class Pick(NamedTuple):
    name: str
    with_twins: bool


class Chosen(NamedTuple):
    cases: list[Case]
    spared: Mapping[str, Collection[str]] = {}  # the checks that a case may go without


def obstacle(runner: Runner, plan: TracePlan) -> str | None:
    """Why a case that is left out might run the change."""
    if unseen := next((each for each in plan.sought if each.obstacle == "unseen"), None):
        return f"{unseen.name} cannot be traced"
    if not any(each.signs for each in plan.sought):
        return "no kernel of this build has changed"
    on_device = any(each.signs and not each.symbols for each in plan.sought)
    if on_device and backend_named(runner.engines.tested.backend).tracer == "pipeline-log":
        return "Metal tells only of the first case to run a kernel"
    return None


def note_whole_suite(runner: Runner, why: str) -> None:
    if runner.options.quick:
        runner.note(f"--quick runs the whole suite, as {why}")


def _goals(traces: Traces, signs: set[str], op: str | None, by_shape: bool) -> Iterator[tuple[Pick, Goal]]:
    """Only a kernel that never runs without its op is known to have that op's shapes.

    Of any other, each case counts as a shape of its own. A twin counts for what its case does not run.
    """
    runs = [
        (Pick(name, at > 0), own, run)
        for name, trace in traces.items()
        for at, run in enumerate(trace.runs)
        if (own := (run.signs & signs) - (trace.runs[0].signs if at else set()))
    ]
    shapes = [[x for x in run.shapes if op and x.startswith((f"{op} ", f"{op}_"))] for _, _, run in runs]
    has_shapes = all(shapes)
    for (pick, own, _), of_op in zip(runs, shapes, strict=True):
        for goal in product(own, [""] if not by_shape else of_op if has_shapes else [pick.name]):
            yield from ((each, goal) for each in {pick, Pick(pick.name, True)})


class Choice:
    def __init__(self, runner: Runner, plan: TracePlan, prober: Prober, cases: Sequence[Case]) -> None:
        self._runner, self._plan, self._prober, self.cases = runner, plan, prober, list(cases)
        platform = runner.engines.tested.platform
        # An inherited failure would hide the change, so these are taken only for code that no other runs.
        self._shunned = {case.id for case in cases if may_fail(case, platform)}
        self._by_the_base: Traces = {}

    @property
    def deaths(self) -> list[str]:
        return [name for name in self._prober.died_in if name not in self._shunned]

    def _cover(self, traces: Traces, on_base: bool, by_shape: bool) -> list[Pick]:
        """A greedy one, so the first picks hold the most."""
        traces = {name: each for name, each in traces.items() if not (by_shape and name in self._shunned)}
        left: dict[Pick, set[Goal]] = {}
        for kernel in self._plan.sought:
            is_ggml = (kernel.file or "ggml/").startswith("ggml/")
            op = op_named_in(kernel.name, self._plan.tree) if is_ggml else None
            for pick, goal in _goals(traces, kernel.symbols if on_base else kernel.signs, op, by_shape):
                left.setdefault(pick, set()).add(goal)

        def merit(pick: Pick, adds: int) -> tuple[bool, float, bool, str]:
            trace = traces[pick.name]
            cost = (trace.work + _WORK_OF_ANY_CASE) * (len(trace.runs) if pick.with_twins else 1)
            return pick.name not in self._shunned, adds / cost, not pick.with_twins, pick.name

        return list(greedy_cover(left, merit))

    def trace(self, cases: Sequence[Case], on_base: Traces) -> None:
        """A case that enters no changed function on the base does not on the branch either."""
        prober, symbols = self._prober, {symbol for kernel in self._plan.sought for symbol in kernel.symbols}

        def probe(names: Collection[str]) -> None:
            wanted = [case for case in cases if case.id in names and case.id not in prober.reached]
            prober.probe(wanted, True, lambda: not self.deaths)

        shapes = self._cover(on_base, on_base=True, by_shape=True)
        sample = {
            name for name, _ in (*self._cover(on_base, on_base=True, by_shape=False), *shapes[:_SAMPLE])
        }
        probe(sample | {case.id for case in cases if case.id not in on_base})
        if sample and not any(prober.missing([name]) for name in sample):
            self._by_the_base = on_base  # the change is on the path that every call takes
            return
        probe({name for name, _ in shapes})
        if prober.missing():
            probe({name for name, trace in on_base.items() if any(run.signs & symbols for run in trace.runs)})

    def made(self) -> Chosen:
        prober = self._prober
        if self.deaths or not (lines := self._cover(prober.traces, on_base=False, by_shape=False)):
            why = (
                "the engine died while it was traced" if self.deaths else "no case was seen to run the change"
            )
            note_whole_suite(self._runner, why)
            return Chosen(self.cases)
        rest = {name: trace for name, trace in prober.traces.items() if name not in self._by_the_base}
        shapes = [
            *self._cover(self._by_the_base, on_base=True, by_shape=True),
            *self._cover(rest, on_base=False, by_shape=True),
        ]
        stopped = set(prober.reached) - set(prober.traces)  # perhaps by the change
        in_full = {*stopped, *(name for name, _ in (*lines, *shapes[:_SAMPLE]))}
        cases = [case for case in self.cases if case.id in {*in_full, *(name for name, _ in shapes)}]
        spared = {case.id: self._spared(case, shapes) for case in cases if case.id not in in_full}
        if spared:
            self._runner.note(
                f"--quick audits {len(cases) - len(spared)} of its cases; "
                f"the other {len(spared)} are judged by their logits, unless those fail"
            )
        return Chosen(cases, spared)

    def _spared(self, case: Case, picks: Collection[Pick]) -> list[str]:
        cannot_race = case.settings.threads == 1 and self._runner.engines.tested.backend == "cpu"
        return ["ops", *["parity"] * (Pick(case.id, True) not in picks), *["rerun"] * cannot_race]
