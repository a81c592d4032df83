"""Passes over identical input, in words."""

import math

from pplreg.core.result import Reruns
from pplreg.judge.reruns import rate_bound

_PATTERNS = {
    "race": "passes differ with nothing else changed, as in a race",
    "per-process": "each process agrees with itself, but not with the others: look at what start-up decides",
    "first-pass": "only the first pass of a process differs from warmed ones: look for lazy initialization",
    "state-leak": "the outcome follows the input of the pass before: state leaks from the previous chunk",
}


def describe(reruns: Reruns) -> list[str]:
    started = reruns.passes + reruns.hangs + reruns.crashes
    lines = [
        f"{count} of {started} passes {verb} ({count / started:.0%})"
        for count, verb in ((reruns.hangs, "hung"), (reruns.crashes, "crashed"))
        if count
    ]
    if reruns.differing:
        sizes = ", ".join(str(outcome.count) for outcome in reruns.outcomes[:8])
        more = ", ..." if len(reruns.outcomes) > 8 else ""
        lines += [
            f"{reruns.differing} of {reruns.passes} passes over the same input gave other bits: "
            f"{len(reruns.outcomes)} outcomes, seen {sizes}{more} times",
            f"they first differ at position {reruns.first_position} of chunk {reruns.first_chunk}, "
            f"with a scatter of up to {reruns.scatter:.2g} nats",
        ]
        return lines + ([_PATTERNS[reruns.pattern]] if reruns.pattern else [])
    if reruns.passes > len(reruns.outcomes):
        bound = math.ceil(1000 * rate_bound(reruns.passes)) / 10
        lines.append(
            f"0 of {reruns.passes} passes differed, so the rate is under {bound:g}% at 95% confidence "
            f"({reruns.processes} fresh processes)"
        )
    return lines
