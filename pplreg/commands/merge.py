"""Merges the results of shards, or of several platforms, into one."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from pplreg.core.errors import PplregError
from pplreg.core.result import CaseResult, Result, Verdict
from pplreg.judge.coverage import what_failures_share


def _merge_shards(parts: list[Result]) -> Result:
    first = parts[0]
    for part in parts:
        for name in ("command", "planned"):
            if getattr(part, name) != getattr(first, name):
                raise PplregError(
                    f"these results are not parts of one run: they differ in {name}. Report them apart."
                )
    builds = {(part.engine.commit, part.engine.version) for part in parts if part.engine}
    if len(builds) > 1:
        raise PplregError(
            f"these results judged different engines ({sorted(map(str, builds))}). Report them apart."
        )
    counts = Counter(case.id for part in parts for case in part.cases)
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise PplregError(f"the case {repeated[0]} is in several of these results. Name each shard once.")
    cases = {case.id: case for part in parts for case in part.cases}
    notes = list(dict.fromkeys(note for part in parts for note in part.notes))
    if shards := [part.shard for part in parts if part.shard]:
        total = shards[0][1]
        for index in sorted(set(range(1, total + 1)) - {index for index, _ in shards}):
            notes.append(f"shard {index}/{total} is missing")
        for name in first.planned:
            cases.setdefault(
                name,
                CaseResult(id=name, verdict=Verdict.ERROR, evidence=["it is in none of the shards given"]),
            )
    order = {name: at for at, name in enumerate(first.planned)}
    merged = sorted(cases.values(), key=lambda case: order.get(case.id, len(order)))
    if len(parts) > 1:  # what one shard's failures share may not hold for the whole
        notes = [note for note in notes if note not in {what_failures_share(part.cases) for part in parts}]
        notes += filter(None, [what_failures_share(merged)])
    return first.model_copy(update={"shard": None, "cases": merged, "notes": notes})


def merge(results: Sequence[Result]) -> Result:
    """A case that no shard holds becomes an `error`, so a missing part fails."""
    if len(results) > 1 and (lone := {r.command for r in results} & {"score", "locate", "ladder"}):
        raise PplregError(f"results of `{lone.pop()}` cannot be merged. Report each on its own.")
    by_platform: dict[str | None, list[Result]] = defaultdict(list)
    for result in results:
        by_platform[result.platform].append(result)
    if None in by_platform and len(by_platform) == 2:  # a shard whose engine did not start
        next(parts for platform, parts in by_platform.items() if platform).extend(by_platform.pop(None))
    runs = [_merge_shards(parts) for parts in by_platform.values()]
    if len(runs) == 1:
        return runs[0]
    cases = [
        case.model_copy(update={"id": f"{run.platform}/{case.id}"}) for run in runs for case in run.cases
    ]
    return Result(
        command=runs[0].command,
        suite=", ".join(dict.fromkeys(run.suite for run in runs)),
        platform=", ".join(str(run.platform) for run in runs),
        cases=cases,
        notes=[
            f"{run.platform}: {note}" for run in runs for note in (f"the engine was {run.engine}", *run.notes)
        ],
    )
