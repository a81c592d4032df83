"""Plants changes in llama.cpp, and prints what the gate makes of them. Exits 1 on a missed target."""

import argparse
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from benchmarks.faults import (
    blind_bugs,
    blind_gpu_bugs,
    cost,
    edits,
    engines,
    erratic,
    first_half,
    gate,
    hunts,
    known_bugs,
    later_bugs,
    on_cuda,
    peers,
    quick,
    real_bugs,
    second_half,
    server_bugs,
    subtle,
)
from benchmarks.faults.planting import Bug, Change
from pplreg.store.files import cache_dir

# The second half was written after the thresholds were fixed.
GROUPS = {
    "first half": (first_half.CHANGES, 1.0),
    "second half": (second_half.CHANGES, 0.9),
    "subtle faults": (subtle.EARLIER, 1.0),
    "subtle faults written later": (subtle.LATER, 0.75),
}
REAL = {
    "bugs known beforehand": (known_bugs.BUGS, 1.0),
    "bugs found later": (later_bugs.BUGS, 0.8),
    "bugs of sizes and traffic": (server_bugs.BUGS, 1.0),
    "the blind sample": ((*blind_bugs.BUGS, *blind_gpu_bugs.BUGS), 0.75),
}
PLANTED = (*(change for changes, _ in GROUPS.values() for change in changes), *erratic.CHANGES)
BUGS = tuple(bug for bugs, _ in REAL.values() for bug in bugs)
EVERYTHING: tuple[Change | Bug, ...] = (*PLANTED, *on_cuda.CHANGES, cost.LAST_BIT, *BUGS)
NAMES = [each.name for each in EVERYTHING]
TOOLS = ("pplreg", *peers.NAMES)
PLAIN_RULES = (0.01, 0.02)
LOCATE_TARGET = 0.9
PARTS = ["gate", "gate-elsewhere", "bugs", "cost", "explore", "edits", "quick", "quick-bugs"]
PARTS += ["variance", "locate", "locate-beside", "repro"]


@cache
def built(*options: str) -> Path:
    return engines.build(engines.planted_source(EVERYTHING), options)


def _outcome(change: Change, score: gate.Score) -> str:
    if score.failing:
        return "caught" if change.kind == "fault" else "FALSE ALARM"
    if score.unmeasured:
        return "NOT MEASURED"
    return "NO EFFECT" if not score.changed else "MISSED" if change.kind == "fault" else "passed"


def report_gate(
    title: str, changes: Sequence[Change], target: float, recorded: Path, fail_fast: bool
) -> bool:
    scores = {}
    print(
        f"\n{title}\n{'change':26}{'kind':10}{'outcome':13} failing changed  logits     ops   max PPL  named"
    )
    for change in changes:
        stops = fail_fast and change.kind == "fault"
        score = scores[change] = gate.score(change, built(*change.cmake), recorded, stops)
        figures = f"{len(score.failing):8}{score.changed:8}{score.margin:8.2f}{score.ops_margin:8.2f}"
        figures += f"{score.largest_change:10.2%}  {score.named or '-'}"
        print(f"{change.name:26}{change.kind:10}{_outcome(change, score):13}{figures}", flush=True)
        if score.unmeasured and not score.failing:
            print(f"  {score.unmeasured[0]}")
    faults, harmless = ([c for c in changes if c.kind == kind] for kind in ("fault", "harmless"))
    rules = {"pplreg": {change for change in changes if scores[change].failing}}
    rules |= {
        f"{rule:.0%} rule": {c for c in changes if scores[c].largest_change > rule}
        for rule in PLAIN_RULES
        if not fail_fast
    }
    for rule, failed in rules.items():
        missed = [change.name for change in faults if change not in failed]
        print(
            f"{rule:8} caught {len(faults) - len(missed)} of {len(faults)}, "
            f"false alarms {len(failed & set(harmless))} of {len(harmless)}, missed: "
            f"{', '.join(missed) or 'none'}"
        )
    named = [change for change in faults if scores[change].named in change.ops]
    print(f"the report names the right op first for {len(named)} of {len(faults)}")
    passed = all(_outcome(change, scores[change]) == "passed" for change in harmless)
    return passed and len(named) >= target * len(faults)


def report_bugs(
    own: Sequence[Bug], bench: real_bugs.Bench, names: Sequence[str], tools: Sequence[str]
) -> list[bool]:
    groups = ((title, [bug for bug in bugs if bug in own], target) for title, (bugs, target) in REAL.items())
    met = [real_bugs.report(title, bugs, target, bench, tools) for title, bugs, target in groups if bugs]
    changes = on_cuda.CHANGES if bench.backend == "cuda" else ()
    return met + [real_bugs.report_change(each, bench) for each in changes if each.name in names]


def report_variance(changes: Sequence[Change], engine: Path) -> bool:
    print(f"\nvariance --runs 100 -k {hunts.SMALL_CASE}")
    outcomes = []
    for name in (change.name for change in changes if change.name in hunts.ERRATIC):
        found, right = hunts.variance(name, engine)
        print(f"{name:26}{'found' if right else 'MISSED':8}{found}", flush=True)
        outcomes.append(right)
    return all(outcomes)


def report_locate(changes: Sequence[Change], engine: Path, beside: Sequence[str]) -> bool:
    faults = [change for change in changes if change.kind != "harmless"]
    print(f"\nlocate, {'beside ' + ', '.join(beside) if beside else 'each fault alone'}")
    hits = 0
    for change in faults:
        first, right, seconds = hunts.locate(change, engine, beside)
        print(f"{change.name:26}{'right' if right else 'MISSED':8}{first:18}{seconds:4.0f} s", flush=True)
        hits += right
    print(f"the right op is first, within {hunts.LOCATE_SECONDS} s, for {hits} of {len(faults)}")
    return hits >= LOCATE_TARGET * len(faults)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="nox -s faults --", description=__doc__)
    parser.add_argument("--part", choices=PARTS, action="append", help="run only this part; may be repeated")
    parser.add_argument("--only", choices=NAMES, nargs="+", metavar="CHANGE")
    parser.add_argument(
        "--fail-fast",
        action="store_true",
        help="stop at a fault's first failing case; no plain rule is scored",
    )
    bugs = parser.add_argument_group("for the real bugs")
    bugs.add_argument(
        "--backend", choices=list(edits.TRIALS), default="cpu", help="whose bugs or edits to run"
    )
    bugs.add_argument("--engine", type=Path, help="a ready build of the planted source")
    bugs.add_argument("--sound", default="bundled", help="a build of the unchanged source, for `repro`")
    bugs.add_argument("--tool", choices=TOOLS, action="append", help="run only this one; may be repeated")
    bugs.add_argument("--seed", type=int, default=0, help="of `explore`")
    bugs.add_argument("-k", dest="select", action="append", default=[], help="run only these cases")
    return parser.parse_args()


def main() -> int:
    arguments, met = _arguments(), []
    parts = arguments.part or {"cpu": PARTS, "cuda": ["bugs"], "vulkan": ["edits"]}[arguments.backend]
    names = arguments.only or NAMES
    chosen = [change for change in PLANTED if change.name in names]
    for title, (changes, target) in GROUPS.items():
        selected = [change for change in changes if change in chosen]
        if "gate" in parts and selected:
            met.append(report_gate(title, selected, target, gate.baselines(built()), arguments.fail_fast))
        if "gate-elsewhere" in parts and (faults := [each for each in selected if each.kind == "fault"]):
            recorded, title = gate.elsewhere(built()), f"{title}, with another platform's baselines"
            met.append(report_gate(title, faults, target, recorded, fail_fast=True))
    if "edits" in parts:
        met.append(edits.report(arguments.backend, arguments.select))
    if "quick" in parts:
        met.append(quick.report_time())
    if "quick-bugs" in parts:
        met.append(quick.report_bugs([bug for bug in BUGS if bug.name in names and bug.backend == "cpu"]))
    if {"bugs", "cost", "explore", "repro"} & set(parts):
        engine = arguments.engine or (built("-DGGML_CUDA=ON") if arguments.backend == "cuda" else built())
        bench = real_bugs.Bench(engine, arguments.backend, tuple(arguments.select))
        own = [bug for bug in BUGS if bug.name in names and bug.backend == bench.backend]
        met += report_bugs(own, bench, names, arguments.tool or TOOLS) if "bugs" in parts else []
        met += [cost.report(engine, bench.backend)] if "cost" in parts else []
        met += [real_bugs.report_explore(own, bench, arguments.seed)] if "explore" in parts else []
        if "repro" in parts:
            met.append(real_bugs.report_repro(own, bench, arguments.sound, cache_dir("faults") / "repro"))
    if "variance" in parts:
        met.append(report_variance(chosen, built()))
    for part, beside in (("locate", ()), ("locate-beside", hunts.BESIDE)):
        if part in parts:
            met.append(report_locate(chosen, built(), beside))
    return 0 if all(met) else 1


if __name__ == "__main__":
    raise SystemExit(main())
