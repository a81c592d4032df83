"""Finds the fusions and the GPU kernels that the reference runs, and the branch no longer does.

The numbers stay right when a fast path is lost, so no other check sees it.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import closing

from pplreg.commands.coverage import reference_map
from pplreg.commands.coverage.probing import CaseTrace, Prober
from pplreg.core.case import Case
from pplreg.core.cover import greedy_cover
from pplreg.engine.coverage.kernels import KernelTracer
from pplreg.engine.coverage.sought import family
from pplreg.runner.runner import Runner


def _signs(traces: Mapping[str, CaseTrace]) -> dict[str, set[str]]:
    return {name: set(trace.runs[0].signs) for name, trace in traces.items()}


def _form(signature: str) -> tuple[str, int]:
    """A kernel that gains or loses a parameter renames all its instances, and has lost none."""
    return family(signature), signature.count(",")


def _lost(then: Collection[str], now: Collection[str]) -> dict[str, list[str]]:
    families, forms, lost = {family(each) for each in now}, set(map(_form, now)), defaultdict(list)
    for each in sorted({*then} - {*now}):
        if family(each) not in families or _form(each) in forms:
            lost[family(each)].append(each)
    return lost


def no_longer_run(runner: Runner, cases: Sequence[Case]) -> list[str]:
    tested, against = runner.engines.tested, runner.engines.against
    if not against or against.backend != tested.backend or not (theirs := KernelTracer.of(against)):
        return []
    cases = [case for case in cases if case.generated] or cases
    if not tested.gpus:  # the cases that are there to reach its few fusions
        cases = [case for case in cases if "fusion" in case.parity] or cases
    key = ("kernels", against.contents.fingerprint)
    reached = _signs(reference_map.kept(runner, key, lambda: theirs.traced, cases, twins=False))
    then, ours = theirs.names(set[str]().union(*reached.values())), KernelTracer.of(tested)
    if not (then and ours):
        return [family(each) for each in sorted(then)]
    with closing(Prober(runner, ours.traced)) as prober:
        now, first = set[str](), set(greedy_cover(reached))
        for names in (first, set(reached) - first):
            prober.probe([case for case in cases if case.id in names], twins=False)
            now = ours.names(set[str]().union(*_signs(prober.traces).values()))
            if not _lost(then, now):
                return []
    # A case that did not finish has a verdict of its own, and says nothing of what it would have run.
    then = theirs.names(set[str]().union(*(reached[name] for name in prober.traces)))
    totals = {name: sum(family(each) == name for each in then) for name in map(family, then)}
    return [
        name + f" ({len(gone)} of its {totals[name]} instances)" * (len(gone) < totals[name])
        for name, gone in _lost(then, now).items()
    ]
