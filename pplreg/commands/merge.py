"""Merges the results of shards, or of several platforms, into one."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import chain

from pplreg.commands.verdicts import plain_record
from pplreg.core.errors import PplregError
from pplreg.core.findings import Interrupted
from pplreg.core.records import EngineInfo
from pplreg.core.result import Narrowing, Result
from pplreg.core.runs import RunFailure
from pplreg.judge import changes, culprits
from pplreg.report.shared_paths import what_failures_share

_NOT_MERGED = {"score", "locate", "ladder", "compare", "explore"}


def _corpora_differ(parts: list[Result]) -> bool:
    """A suite may name several corpora, but each must have been one text throughout."""
    texts: dict[str, set[object]] = defaultdict(set)
    for case in chain(*(part.cases for part in parts)):
        if case.corpus_source:
            texts[case.corpus_source.declared].add((case.corpus, case.corpus_source.digest))
    return any(len(found) > 1 for found in texts.values())


def _refuse_strangers(parts: list[Result]) -> None:
    started = [part for part in parts if part.engine]

    def build(engine: EngineInfo | None) -> object:
        return engine and (engine.libraries, engine.commit, engine.version)

    differing = {
        "their command": len({part.command for part in parts}) > 1,
        "the cases planned": len({tuple(part.planned) for part in parts}) > 1,
        "the number of shards": len({part.shard[1] for part in parts if part.shard}) > 1,
        "the engine's libraries": len({build(part.engine) for part in started}) > 1,
        "the --against engine": len({build(part.against) for part in started}) > 1,
        "the corpus": _corpora_differ(parts),
    }
    if causes := [cause for cause, differs in differing.items() if differs]:
        raise PplregError(
            f"these results are not parts of one run: they differ in {' and '.join(causes)}. "
            "Run every shard with the same build and options, or report them apart."
        )


def _narrowings(parts: Sequence[Result]) -> list[Narrowing] | None:
    return list(dict.fromkeys(each for part in parts for each in part.partial or ())) or None


def _merge_shards(parts: list[Result]) -> Result:
    first = next((part for part in parts if part.engine), parts[0])
    if len(parts) > 1:
        _refuse_strangers(parts)
    counts = Counter(case.id for part in parts for case in part.cases)
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise PplregError(f"the case {repeated[0]} is in several of these results. Name each shard once.")
    cases = {case.id: case for part in parts for case in part.cases}
    notes = list(dict.fromkeys(note for part in parts for note in part.notes))
    if shards := [part.shard for part in parts if part.shard]:
        total = shards[0][1]
        for index in sorted(set(range(1, total + 1)) - {index for index, _ in shards}):
            notes.append(f"shard {index}/{total} is missing")
    # Only --fail-fast and Ctrl-C leave cases out of a whole run.
    if shards or not (first.interrupted or any(case.exit_code == 1 for case in cases.values())):
        absent = Interrupted(RunFailure("error", "it is in none of the results given"))
        cases |= {name: plain_record(name, absent) for name in first.planned if name not in cases}
    order = {name: at for at, name in enumerate(first.planned)}
    merged = sorted(cases.values(), key=lambda case: order.get(case.id, len(order)))
    if len(parts) > 1:  # what one shard's failures share may not hold for the whole
        notes = [note for note in notes if note not in {what_failures_share(part.cases) for part in parts}]
        notes += filter(None, [what_failures_share(merged)])
    named = culprits.of_cases(merged) if len(parts) > 1 else first.culprits
    update: dict[str, object] = {"shard": None, "cases": merged, "notes": notes, "culprits": named}
    update["partial"] = _narrowings(parts)
    update["errors"] = [error for part in parts for error in part.errors]
    return first.model_copy(update=update | {"changes": changes.merged([part.changes for part in parts])})


def _with_speeds(checked: Result, timed: Sequence[Result]) -> Result:
    """One comment must speak of one pair of builds."""
    for other in timed:
        pairs = ((checked.engine, other.engine), (checked.against, other.against))
        if checked.platform == other.platform and any(
            a and b and a.libraries != b.libraries for a, b in pairs
        ):
            raise PplregError("these results are of different builds. Run both again, or report them apart.")
    speeds = [
        each.model_copy(update={"workload": f"{other.platform}/{each.workload}"})
        if other.platform != checked.platform
        else each
        for other in timed
        for each in other.speeds or ()
    ]
    notes = list(dict.fromkeys(note for part in (checked, *timed) for note in part.notes))
    repeat = [command for part in (checked, *timed) for command in part.repeat or ()]
    update = {"speeds": [*(checked.speeds or ()), *speeds], "notes": notes, "repeat": repeat or None}
    return checked.model_copy(update=update)


def merge(results: Sequence[Result]) -> Result:
    """A case that no shard holds becomes an `error`, so a missing part fails."""
    if timed := [result for result in results if result.command == "speed"]:
        others = [result for result in results if result.command != "speed"]
        return _with_speeds(merge(others), timed) if others else _with_speeds(timed[0], timed[1:])
    if len(results) == 1 and results[0].exploration:
        return results[0]
    if len(results) > 1 and (lone := {result.command for result in results} & _NOT_MERGED):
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
        errors=[error for run in runs for error in run.errors],
        partial=(partial := _narrowings(runs)),
        suite_size=sum(run.suite_size or len(run.planned) for run in runs) if partial else None,
        culprits=culprits.of_cases(cases),
        changes=changes.merged([run.changes for run in runs]),
        notes=[
            f"{run.platform}: {note}" for run in runs for note in (f"the engine was {run.engine}", *run.notes)
        ],
    )
