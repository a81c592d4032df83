"""Judges passes over identical input. Only passes with the same threads are compared."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from pplreg.core.result import Condition, Reruns, Variant, finite
from pplreg.core.trace import Trace
from pplreg.judge.compare import scatter_between

Pattern = Literal["race", "per-process", "first-pass", "state-leak"]
Prelude = Literal["first", "after-same", "after-other"]  # what the context had run just before
_ODD_TRACES_KEPT = 5


@dataclass(frozen=True)
class Pass:
    trace: Trace
    process: int
    threads: int
    prelude: Prelude = "first"
    condition: Condition = "alone"

    @property
    def digest(self) -> str:
        return "".join(self.trace.digests)


def _explained_by(passes: Sequence[Pass], cause: Callable[[Pass], object]) -> bool:
    """The cause fixes the outcome, and that was put to the test by a repeat under two of its values."""
    groups: dict[object, list[str]] = defaultdict(list)
    for each in passes:
        groups[each.threads, cause(each)].append(each.digest)
    repeated = {digests[0] for digests in groups.values() if len(digests) > 1}
    return len(repeated) > 1 and all(len(set(digests)) == 1 for digests in groups.values())


def by_condition(passes: Sequence[Pass]) -> dict[Condition, tuple[int, int]]:
    """The passes under each, and how many of them lack the bits that a lone process usually gives."""
    ordered = sorted(passes, key=lambda each: each.condition != "alone")
    alone = Counter((each.threads, each.digest) for each in passes if each.condition == "alone")
    usual: dict[int, str] = {}
    for threads, digest in (
        *(key for key, _ in alone.most_common()),
        *((p.threads, p.digest) for p in ordered),
    ):
        usual.setdefault(threads, digest)
    counts = Counter(each.condition for each in ordered)
    odd = Counter(each.condition for each in ordered if each.digest != usual[each.threads])
    return {condition: (count, odd[condition]) for condition, count in counts.items()}


def _pattern(everything: Sequence[Pass]) -> Pattern | None:
    passes = [each for each in everything if each.condition == "alone"]
    if len(passes) < len(everything) and len({(p.threads, p.digest) for p in passes}) == len(
        {p.threads for p in passes}
    ):
        return "race"  # it takes one of the other conditions
    causes: dict[Pattern, Callable[[Pass], object]] = {
        "first-pass": lambda each: each.prelude == "first",
        "state-leak": lambda each: each.prelude,
        "per-process": lambda each: each.process,
    }
    if {each.digest for each in everything} != {each.digest for each in passes}:
        del causes["first-pass"]  # a later context would be either cold or warm, and give no third outcome
    for pattern, cause in causes.items():
        if _explained_by(passes, cause):
            return pattern
    seen: dict[object, str] = {}
    raced = any(seen.setdefault((p.process, p.prelude), p.digest) != p.digest for p in passes)
    alike = Counter(p.threads for p in passes if p.prelude != "first")
    return "race" if raced or max(alike.values(), default=0) >= 8 else None


def _first_difference(usual: Trace, odd: Trace) -> tuple[int, int]:
    chunk = next(
        at for at, pair in enumerate(zip(usual.digests, odd.digests, strict=True)) if pair[0] != pair[1]
    )
    assert usual.fingerprints is not None and odd.fingerprints is not None
    tokens = np.flatnonzero(usual.fingerprints[chunk] != odd.fingerprints[chunk])
    return chunk, usual.first_position + int(tokens[0] if tokens.size else usual.nll.shape[1])


def summarize(passes: Sequence[Pass], chunks: Sequence[int], hangs: int = 0, crashes: int = 0) -> Reruns:
    """`chunks` are the numbers, from 0, of the chunks that each pass scored."""
    counts = Counter((each.threads, each.digest) for each in passes)
    traces = {(each.threads, each.digest): each.trace for each in passes}
    usual: dict[int, Trace] = {}
    reruns = Reruns(
        passes=len(passes), processes=len({each.process for each in passes}), hangs=hangs, crashes=crashes
    )
    places = []
    for (threads, digest), count in counts.most_common():
        trace = traces[threads, digest]
        outcome = Variant(
            digest=digest[:16] + digest[16:][-16:], count=count, threads=threads, ppl=finite(trace.ppl)
        )
        reruns.outcomes.append(outcome)
        if usual.setdefault(threads, trace) is trace:
            continue
        places.append(_first_difference(usual[threads], trace))
        outcome.trace = trace.probed_at(usual[threads]) if len(places) <= _ODD_TRACES_KEPT else None
        reruns.differing += count
        reruns.scatter = max(reruns.scatter or 0, finite(scatter_between(usual[threads], trace)) or 0)
    if places:
        chunk, reruns.first_position = min(places)
        reruns.first_chunk, reruns.pattern = chunks[chunk] + 1, _pattern(passes)
    return reruns


def rate_bound(trials: int) -> float:
    """The highest rate that would show in none of these trials one time in 20."""
    return float(1 - 0.05 ** (1 / trials))
