"""Chooses the cheapest cases that take each instance of a changed kernel past the sanitizers."""

from collections.abc import Collection, Mapping, Sequence

from pplreg.checks.trial import Extent
from pplreg.commands.coverage.probing import CaseTrace
from pplreg.core.cover import greedy_cover
from pplreg.core.result import CaseResult
from pplreg.engine.coverage.sought import Sought


def on_the_device(sought: Sequence[Sought], sources: str) -> list[set[str]]:
    """The signs of each instance of the backend's kernels, and of the code that launches them."""
    own = (each for each in sought if not each.file or f"/ggml-{sources}/" in each.file)
    return [instance for each in own for instance in each.instances]


def chosen(
    instances: Sequence[set[str]], traces: Mapping[str, CaseTrace], shunned: Collection[str]
) -> dict[str, Extent]:
    """A `shunned` case may end early in a known failure, so it is the last resort."""
    offers: dict[tuple[str, Extent], set[int]] = {}
    costs: dict[tuple[str, Extent], int] = {}
    for name, trace in traces.items():
        ways: dict[Extent, int] = {"alone": 1, "with-twins": len(trace.runs)}
        for extent, runs in ways.items():
            signs = set[str]().union(*(run.signs for run in trace.runs[:runs]))
            offers[name, extent] = {at for at, each in enumerate(instances) if each & signs}
            costs[name, extent] = trace.work * runs
    return dict(greedy_cover(offers, lambda key, adds: (key[0] not in shunned, adds / costs[key])))


def looked_at(records: Sequence[CaseResult]) -> list[str]:
    """A chosen case may have ended, or the run may have stopped, before the sanitizers gave a verdict."""
    return [
        case.id
        for case in records
        if any(each.check == "sanitizer" and each.state in ("sound", "failed") for each in case.outcomes)
    ]
