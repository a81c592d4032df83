"""Tries the engine's own switches, to see which one makes a fault go away."""

from collections.abc import Callable
from dataclasses import dataclass

from pplreg.commands.locate.probe import Budget, Probe
from pplreg.core.errors import PplregError
from pplreg.core.result import CaseResult
from pplreg.judge.compare import OTHER_KERNELS, Limits, compare


@dataclass(frozen=True)
class Symptom:
    """Whether the fault shows with a switch set; or why that cannot be told."""

    shows_with: Callable[[str], bool] | None
    obstacle: str = ""


def _in_a_process(probe: Probe, shows: Callable[[Probe], bool]) -> Symptom:
    def shows_with(switch: str) -> bool:
        switched = probe.with_variable(switch)
        try:
            return shows(switched)
        finally:
            switched.restart()

    return Symptom(shows_with)


def variance(probe: Probe, patience: int | None) -> Symptom:
    if not patience:
        return Symptom(None, "the passes varied only while they were watched")

    def varies(trial: Probe) -> bool:
        first = trial.unwatched().digests
        for attempt in range(patience):
            if attempt % 4 == 3:
                trial.restart()
            if trial.unwatched().digests != first:
                return True
        return False

    return _in_a_process(probe, varies)


def in_the_logits(case: CaseResult, probe: Probe, reference: Probe | None) -> Symptom:
    floor = case.baseline_floor
    if floor is None or case.baseline_trace is None:
        return Symptom(None, "there is no baseline to tell a sound pass by")
    against_baseline = bool(case.comparison and case.comparison.failed) or reference is None
    good = (
        reference.unwatched()
        if reference and not against_baseline
        else case.baseline_trace.select(probe.batch)
    )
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
    for name in probe.engine.contents.switches(probe.job.backend):
        if budget.spent:
            outcome = "not tried before the budget ended:"
        else:
            probe.workspace.progress.step(f"trying {name}=1")
            try:
                outcome = "the fault stays with" if symptom.shows_with(name) else "the fault goes away with"
            except PplregError:
                outcome = "the engine does not run with"
        outcomes.setdefault(outcome, []).append(f"{name}=1")
    return [
        f"{outcome} {', '.join(names)}"
        for outcome, names in sorted(outcomes.items(), key=lambda o: "away" not in o[0])
    ]
