"""Records baselines: all of a run's, or none."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from pplreg.checks import lookup
from pplreg.commands.each_case import each_case
from pplreg.commands.gate import Gate
from pplreg.commands.workspace import Workspace
from pplreg.core.baseline import Baseline
from pplreg.core.errors import PplregError
from pplreg.core.result import CaseResult, Result, chunks_of
from pplreg.inputs.suite import Suite, load_suite
from pplreg.judge.decide import is_acceptable
from pplreg.store.baselines import BaselineStore, size_budget

_MOST_NAMED = 8


def _as_baseline(case: CaseResult) -> Baseline:
    if not (case.corpus and case.identity and case.provenance and case.floor and case.trace and case.reruns):
        raise PplregError(f"the result holds no finished run of {case.id}. Save it again.")
    if case.trace.first_nonfinite():
        raise PplregError(f"the trace of {case.id} is not finite. Save the result again.")
    # The folder that an engine was built in means nothing to others who read the baseline.
    engine = case.provenance.engine.model_copy(
        update={"name": Path(case.provenance.engine.name).name or ".", "branch": None}
    )
    provenance = case.provenance.model_copy(update={"engine": engine})
    roundings = case.audit.roundings if case.audit else None
    return Baseline(
        case.id, case.corpus, case.identity, provenance, case.floor, case.trace, roundings=roundings
    )


def _what_checks_read(baseline: Baseline) -> tuple[object, ...]:
    run = baseline.provenance.run
    return baseline.identity, baseline.trace.digests, baseline.floor, run.ops, run.env


def _review(store: BaselineStore, case: CaseResult) -> tuple[CaseResult, Baseline | None]:
    """The case, marked with what becomes of its baseline, and the new one if it differs."""
    if not is_acceptable(case):
        return case.model_copy(update={"update": None}), None
    new = _as_baseline(case)
    old = store.replaceable(new.provenance.platform, new.corpus, new.case)
    adds_roundings = old is not None and old.roundings is None and new.roundings is not None
    unchanged = old is not None and _what_checks_read(old) == _what_checks_read(new) and not adds_roundings
    reviewed: dict[str, object] = {
        "update": "unchanged" if unchanged else "changed" if old else "new",
        "next_command": None,
        "baseline_ppl": old.trace.ppl if old else None,
        "chunks": chunks_of(new.trace, old.trace if old and old.identity == new.identity else None),
    }
    if not old and (damage := store.damage(new.provenance.platform, new.corpus, new.case)):
        reviewed["warnings"] = [*case.warnings, f"it replaces a baseline that cannot be read: {damage}"]
    return case.model_copy(update=reviewed), None if unchanged else new


def _write(store: BaselineStore, new: list[Baseline]) -> list[str]:
    store.save(new)
    notes = [f"wrote {len(new)} baselines to {store.root}" if new else "no baseline changed"]
    for folder in {store.folder(baseline.provenance.platform, baseline.corpus) for baseline in new}:
        if (size := sum(path.stat().st_size for path in folder.iterdir())) > (
            budget := size_budget(folder.name)
        ):
            notes.append(
                f"{folder} holds {size / 1e6:.1f} MB; fewer chunks or a later score_from would keep "
                f"it under {budget / 1e6:g}"
            )
    return notes


def _accept(run: Result, store: BaselineStore) -> Result:
    reviews = [_review(store, case) for case in run.cases]
    result = run.model_copy(update={"command": "refresh", "cases": [case for case, _ in reviews]})
    if result.exit_code:
        refused = sum(case.exit_code != 0 for case in result.cases)
        cause = (
            f"{refused} of {len(result.cases)} cases cannot be accepted"
            if refused
            else "nothing was measured"
        )
        notes = [f"refused: {cause}, so no baseline was written"]
    else:
        notes = _write(store, [baseline for _, baseline in reviews if baseline])
        if known := [case.id for case in result.cases if case.known and not case.update]:
            notes.append(f"a known failure is not recorded: {', '.join(known)}")
    return result.model_copy(update={"notes": [*result.notes, *notes]})


def _leftovers(result: Result, store: BaselineStore) -> Iterator[str]:
    """They are named and never deleted, since several suites may share a folder."""
    places = sorted(
        {(result.platform, case.corpus) for case in result.cases if result.platform and case.corpus}
    )
    for platform, corpus in places:
        if store.others(platform, corpus, result.planned):
            built_in = [case.id for case in load_suite("full").cases]
            if names := store.others(platform, corpus, [*result.planned, *built_in]):
                listed = ", ".join(names[:_MOST_NAMED]) + (" and more" if len(names) > _MOST_NAMED else "")
                yield (
                    f"{store.folder(platform, corpus)} holds baselines of cases that this suite lacks: "
                    f"{listed}. Delete them, unless another suite uses them."
                )


def refresh(workspace: Workspace, suite: Suite) -> Result:
    store = BaselineStore(workspace.options.baselines)
    gate = Gate(workspace, suite, partial(lookup.to_replace, store), calibrate=True)
    result = _accept(each_case(workspace, "refresh", suite, gate), store)
    if workspace.options.select or not suite.from_file:
        return result
    return result.model_copy(update={"notes": [*result.notes, *_leftovers(result, store)]})


def accept(saved: Result, baselines: Path) -> Result:
    """Record baselines from a result that was saved elsewhere. It needs no engine."""
    if saved.command not in ("check", "refresh"):
        raise PplregError(
            f"a result of `{saved.command}` holds no baselines. Save one with `check --calibrate --json`."
        )
    if missing := set(saved.planned) - {case.id for case in saved.cases}:
        raise PplregError(
            f"the run is unfinished: it lacks {len(missing)} cases. Run it whole, or name all its shards."
        )
    if any(is_acceptable(case) and not case.floor for case in saved.cases):
        raise PplregError(
            "the result holds no calibration. Save it with `check --calibrate --json` or `refresh --json`."
        )
    return _accept(saved.model_copy(update={"notes": [], "changes": None}), BaselineStore(baselines))
