"""Tries the engine's own switches, to see which one makes a fault go away."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

from pplreg.commands.locate.probe import Budget, Probe, Switch
from pplreg.core.errors import PplregError
from pplreg.core.result import CaseResult
from pplreg.judge.compare import OTHER_KERNELS, Limits, compare


@dataclass(frozen=True)
class Symptom:
    """Whether the fault shows with a switch set; or why that cannot be told."""

    shows_with: Callable[[Switch], bool] | None
    obstacle: str = ""


def _in_a_process(probe: Probe, shows: Callable[[Probe], bool]) -> Symptom:
    def shows_with(switch: Switch) -> bool:
        switched = probe.with_switch(switch)
        try:
            return shows(switched)
        finally:
            switched.restart()

    return Symptom(shows_with)


def variance(probe: Probe, patience: int | None) -> Symptom:
    if not patience:
        return Symptom(None, "the passes varied only while they were watched")

    def varies(trial: Probe) -> bool:
        first = next(passes := trial.varied_passes())
        return any(digests != first for digests in itertools.islice(passes, patience))

    return _in_a_process(probe, varies)


def in_the_logits(case: CaseResult, probe: Probe, reference: Probe | None) -> Symptom:
    floor, twin = case.baseline_floor, next((each for each in case.parity if each.comparison.failed), None)
    against_baseline = bool(case.comparison and case.comparison.failed) or not (reference or twin)
    if floor and case.baseline_trace and against_baseline:
        good = case.baseline_trace.select(probe.batch)
    elif twin and twin.trace and twin.floor:
        good, floor = twin.trace.select(probe.batch), twin.floor
    elif floor and reference:
        good = reference.unwatched()
    else:
        return Symptom(None, "there is no baseline to tell a sound pass by")
    limits = Limits(slack=1 if against_baseline else OTHER_KERNELS)

    def differs(trial: Probe) -> bool:
        return compare(good, trial.unwatched(), floor, limits).failed

    if not differs(probe):
        return Symptom(None, "the fault is too slight to show in the logits of one batch")
    return _in_a_process(probe, differs)


def try_each(probe: Probe, symptom: Symptom, budget: Budget) -> list[str]:
    if budget.spent:
        return ["the engine's switches were not tried before the budget ended; raise --budget"]
    if symptom.shows_with is None:
        return [f"the engine's switches were not tried: {symptom.obstacle}"]
    probe.restart()  # a large model must not be loaded twice
    outcomes: dict[str, list[str]] = {}
    for switch in probe.engine.contents.switches(probe.job.backend):
        name = "=".join(switch)
        if budget.spent:
            outcome = "not tried before the budget ended:"
        else:
            probe.workspace.progress.step(f"trying {name}")
            try:
                outcome = "the fault stays with" if symptom.shows_with(switch) else "the fault goes away with"
            except PplregError:
                outcome = "the engine does not run with"
        outcomes.setdefault(outcome, []).append(name)
    return [
        f"{outcome} {', '.join(names)}"
        for outcome, names in sorted(outcomes.items(), key=lambda o: "away" not in o[0])
    ]
