"""Tries the engine's own switches, to see which one makes a fault go away."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

from pplreg.core.errors import PplregError
from pplreg.search.probe import Budget, Probe

Shows = Callable[[Probe], bool]  # whether the fault shows there


def try_each(probe: Probe, shows: Shows, budget: Budget) -> list[str]:
    if budget.spent:
        return ["the engine's switches were not tried before the budget ended; raise --budget"]
    probe.close()  # a large model must not be loaded twice
    names: dict[str, list[str]] = {}
    for switch in probe.engine.contents.switches(probe.job.backend):
        told = "not tried before the budget ended:"
        if not budget.spent:
            with closing(probe.with_job(replace(probe.job, env=(*probe.job.env, switch)))) as switched:
                try:
                    told = "the fault stays with" if shows(switched) else "the fault goes away with"
                except PplregError:
                    told = "the engine does not run with"
        names.setdefault(told, []).append("=".join(switch))
    first = "the fault goes away with"
    return [f"{told} {', '.join(names[told])}" for told in sorted(names, key=lambda told: told != first)]
