"""Tries the engine's own switches, to see which one makes a fault go away."""

from collections.abc import Callable

from pplreg.commands.locate.probe import Budget, Probe
from pplreg.commands.workspace import Workspace
from pplreg.core.errors import PplregError
from pplreg.core.result import CaseResult, Verdict
from pplreg.judge.compare import OTHER_KERNELS, Limits, compare


def _symptom(
    case: CaseResult, probe: Probe, reference: Probe | None, patience: int | None
) -> Callable[[Probe], bool] | None:
    """A test for the fault in unwatched passes, or None if it cannot be shown that way."""
    if reference is None and patience:

        def varies(trial: Probe) -> bool:
            first = trial.unwatched().digests
            for attempt in range(patience):
                if attempt % 4 == 3:
                    trial.restart()
                if trial.unwatched().digests != first:
                    return True
            return False

        return varies
    if case.verdict is Verdict.NONDETERMINISTIC:
        return None
    floor = case.baseline_floor
    if floor is None or case.baseline_trace is None:
        return None
    against_baseline = bool(case.comparison and case.comparison.failed) or reference is None
    good = (
        reference.unwatched()
        if reference and not against_baseline
        else case.baseline_trace.select(probe.batch)
    )
    limits = Limits(slack=1 if against_baseline else OTHER_KERNELS)

    def differs(trial: Probe) -> bool:
        return compare(good, trial.unwatched(), floor, limits).failed

    return differs if differs(probe) else None


def try_switches(
    workspace: Workspace,
    probe: Probe,
    case: CaseResult,
    reference: Probe | None,
    budget: Budget,
    patience: int | None = None,
) -> list[str]:
    if budget.spent:
        return ["the engine's switches were not tried before the budget ended; raise --budget"]
    shows = _symptom(case, probe, reference, patience)
    if shows is None:
        return [
            "the engine's switches were not tried: "
            "the fault does not show reliably enough in unwatched passes"
        ]
    probe.restart()  # a large model must not be loaded twice
    outcomes: dict[str, list[str]] = {}
    for name in probe.engine.contents.switches(probe.job.backend):
        if budget.spent:
            outcome = "not tried before the budget ended:"
        else:
            workspace.progress.step(f"trying {name}=1")
            switched = probe.with_variable(name)
            try:
                outcome = "the fault stays with" if shows(switched) else "the fault goes away with"
            except PplregError:
                outcome = "the engine does not run with"
            switched.restart()
        outcomes.setdefault(outcome, []).append(f"{name}=1")
    return [
        f"{outcome} {', '.join(names)}"
        for outcome, names in sorted(outcomes.items(), key=lambda o: "away" not in o[0])
    ]
