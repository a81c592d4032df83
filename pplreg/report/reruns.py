"""Passes over identical input, in words."""

import math

from pplreg.core.result import Reruns
from pplreg.judge.reruns import rate_bound

_PATTERNS = {
    "race": "passes differ though their input and settings do not, as in a race",
    "per-process": "each process agrees with itself, but not with the others: look at what start-up decides",
    "first-pass": "only the first pass of a process differs from warmed ones: look for lazy initialization",
    "state-leak": "the outcome follows the input of the pass before: state leaks from the previous chunk",
}
_CONDITIONS = {
    "alone": "in the first context of a lone process",
    "new-context": "in a later context of a process",
    "beside-a-process": "beside a second process on the device",
    "after-a-model": "after another model",
}


def _conditions(reruns: Reruns) -> list[str]:
    counts = (reruns.conditions or {}).items()
    if reruns.differing:
        told = ", ".join(f"{odd} of {count} {_CONDITIONS[name]}" for name, (count, odd) in counts)
        return [f"passes that differed: {told}"] if told else []
    tried = ", ".join(f"{count} {_CONDITIONS[name]}" for name, (count, _) in counts)
    untried = ", or ".join(text for name, text in _CONDITIONS.items() if name not in dict(counts))
    why = "" if reruns.hangs or reruns.crashes else ", which takes more --runs"
    return [f"passes tried: {tried}" + f"; none {untried}{why}" * bool(untried)] if tried else []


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
        return lines + ([_PATTERNS[reruns.pattern]] if reruns.pattern else []) + _conditions(reruns)
    if reruns.passes > len(reruns.outcomes):
        bound = math.ceil(1000 * rate_bound(reruns.passes)) / 10
        lines.append(
            f"0 of {reruns.passes} passes differed, so the rate is under {bound:g}% at 95% confidence "
            f"({reruns.processes} fresh processes)"
        )
    return lines + _conditions(reruns)
