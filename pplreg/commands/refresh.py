"""Records baselines, with the outcome of each check: all of a run's, or none."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from pplreg.checks import lookup
from pplreg.commands.each_case import each_case
from pplreg.commands.gate import Gate
from pplreg.core.baseline import Baseline, Reference
from pplreg.core.errors import PplregError
from pplreg.core.outcomes import Outcome, hides_the_case
from pplreg.core.records import EngineInfo, Setup
from pplreg.core.result import CaseResult, Result, Verdict, chunks_of
from pplreg.inputs.suite import Suite, load_suite
from pplreg.runner.options import Options
from pplreg.runner.runner import Runner
from pplreg.store.baselines import BaselineStore, size_budget

_MOST_NAMED = 8


def _shareable(engine: EngineInfo) -> EngineInfo:
    """The folder that an engine was built in means nothing to others who read the baseline."""
    return engine.model_copy(update={"name": Path(engine.name).name or ".", "branch": None})


def _own_outcomes(case: CaseResult) -> list[Outcome]:
    """What it was compared with is about to be replaced."""
    return [each for each in case.outcomes if each.check != "baseline"]


def _failures(case: CaseResult) -> list[Outcome]:
    return [each for each in _own_outcomes(case) if each.signature or each.standing == "lost"]


def _races_unknown(case: CaseResult) -> bool:
    return any(x.signature and x.signature.kind == "variance" for x in case.outcomes) and not case.known


def _as_reference(case: CaseResult, run: Result) -> Reference:
    outcomes, baseline = [each.model_copy(update={"standing": None}) for each in _own_outcomes(case)], None
    unfinished = PplregError(f"the result holds no finished run of {case.id}. Save it again.")
    if not (case.corpus and case.identity and run.platform and run.engine):
        raise unfinished
    setup = Setup(platform=run.platform, engine=_shareable(run.engine))
    if not hides_the_case(outcomes):
        if not (case.provenance and case.floor and case.trace and case.reruns):
            raise unfinished
        if case.trace.first_nonfinite():
            raise PplregError(f"the trace of {case.id} is not finite. Save the result again.")
        setup = provenance = case.provenance.model_copy(update={"engine": _shareable(case.provenance.engine)})
        baseline = Baseline(
            provenance, case.floor, case.trace, roundings=case.audit.roundings if case.audit else None
        )
    return Reference(case.id, case.corpus, case.identity, setup, list(dict.fromkeys(outcomes)), baseline)


def _what_checks_read(reference: Reference) -> tuple[object, ...]:
    baseline = reference.baseline
    figures = baseline and (baseline.trace.digests, baseline.floor, baseline.roundings is None)
    run = baseline and (baseline.provenance.run.ops, baseline.provenance.run.env)
    return reference.identity, set(reference.outcomes), figures, run


def _could_be_accepted(case: CaseResult) -> bool:
    """It has failed, but every check was measured."""
    return bool(_failures(case) and case.identity) and not any(
        each.state == "not-measured" or (each.lack and not each.standing) for each in _own_outcomes(case)
    )


def _may_record(case: CaseResult, old: Reference | None, accept_failures: bool) -> bool:
    """Without the flag, only a failure that the registry or the old baseline has already."""
    if not _failures(case):  # an engine that is too old for a case leaves its baseline alone
        return bool(case.acceptable and case.identity and (case.trace or not old))
    accepted = all(
        each.standing == "known" or any(before.covers(each) for before in (old.outcomes if old else ()))
        for each in _failures(case)
    )
    return _could_be_accepted(case) and (accept_failures or (accepted and bool(case.acceptable)))


def _review(
    store: BaselineStore, case: CaseResult, run: Result, options: Options
) -> tuple[CaseResult, Reference | None]:
    """The case, marked with what becomes of its baseline, and the new one if it differs."""
    place = (run.platform or "", case.corpus or "", case.id)
    old = store.replaceable(*place) if case.corpus else None
    if not _may_record(case, old, options.accept_failures):
        return case.model_copy(update={"update": None}), None
    new = _as_reference(case, run)
    unchanged = old is not None and _what_checks_read(old) == _what_checks_read(new)
    before = old.baseline.trace if old and old.baseline else None
    reviewed: dict[str, object] = {
        "update": "unchanged" if unchanged else "changed" if old else "new",
        "next_command": None,
        "baseline_ppl": before and before.ppl,
    }
    if case.trace:
        reviewed["chunks"] = chunks_of(case.trace, before if old and old.identity == new.identity else None)
    if not old and (damage := store.damage(*place)):
        reviewed["warnings"] = [*case.warnings, f"it replaces a baseline that cannot be read: {damage}"]
    return case.model_copy(update=reviewed), None if unchanged else new


def _listed(names: list[str]) -> str:
    return ", ".join(names[:_MOST_NAMED]) + (" and more" if len(names) > _MOST_NAMED else "")


def _write(store: BaselineStore, new: list[Reference], cases: list[CaseResult]) -> Iterator[str]:
    store.save(new)
    yield f"wrote {len(new)} baselines to {store.root}" if new else "no baseline changed"
    for folder in {store.folder(each.setup.platform, each.corpus) for each in new}:
        size, budget = sum(path.stat().st_size for path in folder.iterdir()), size_budget(folder.name)
        if size > budget:
            advice = f"fewer chunks or a later score_from would keep it under {budget / 1e6:g}"
            yield f"{folder} holds {size / 1e6:.1f} MB; {advice}"
    if failing := [case.id for case in cases if case.update and _failures(case)]:
        yield f"these are recorded with their failures, which later runs inherit: {_listed(failing)}"
    if racing := [case.id for case in cases if case.update and _races_unknown(case)]:
        yield (
            f"a race strikes anew in each run, so later checks may still fail in {_listed(racing)} and cases "
            "like them. `pplreg locate` looks for a variable that ends it, and --skip leaves cases out."
        )
    if left := [case.id for case in cases if case.known and not case.update]:
        yield f"a known failure is not recorded: {_listed(left)}"


def _refusal(result: Result) -> str:
    refused = [case for case in result.cases if case.exit_code]
    cause = (
        f"{len(refused)} of {len(result.cases)} cases cannot be accepted"
        if refused
        else "nothing was measured"
    )
    way_out = ". If the engine is one that you trust, --accept-failures records its failures"
    return f"refused: {cause}, so no baseline was written{way_out * any(map(_could_be_accepted, refused))}"


def _accept(run: Result, options: Options) -> Result:
    """Whatever becomes of the baselines, the result is returned, so that the run need not be repeated."""
    store, result = BaselineStore(options.baselines), run.model_copy(update={"command": "refresh"})
    try:
        reviews = [_review(store, case, run, options) for case in run.cases]
        result.cases = [case for case, _ in reviews]
        new = [reference for _, reference in reviews if reference]
        notes = [_refusal(result)] if result.exit_code else list(_write(store, new, result.cases))
    except (PplregError, OSError) as error:
        advice = "With --json, `pplreg refresh --from` records the result without running it again."
        return result.model_copy(update={"errors": [f"no baseline was written: {error} {advice}"]})
    return result.model_copy(update={"notes": [*result.notes, *notes]})


def _leftovers(result: Result, store: BaselineStore) -> Iterator[str]:
    """They are named and never deleted, since several suites may share a folder."""
    places = {(result.platform, case.corpus) for case in result.cases if result.platform and case.corpus}
    for platform, corpus in sorted(places):
        if store.others(platform, corpus, result.planned):
            built_in = [case.id for case in load_suite("full").cases]
            if names := store.others(platform, corpus, [*result.planned, *built_in]):
                yield (
                    f"{store.folder(platform, corpus)} holds baselines of cases that this suite lacks: "
                    f"{_listed(names)}. Delete them, unless another suite uses them."
                )


def refresh(runner: Runner, suite: Suite) -> Result:
    store = BaselineStore(runner.options.baselines)
    gate = Gate(runner, suite, partial(lookup.to_replace, store), calibrate=True)
    result = _accept(each_case(runner, "refresh", suite, gate), runner.options)
    if result.suite_size or not suite.from_file or result.errors:
        return result
    return result.model_copy(update={"notes": [*result.notes, *_leftovers(result, store)]})


def accept(saved: Result, options: Options) -> Result:
    """Record baselines from a result that was saved elsewhere. It needs no engine."""
    if saved.command not in ("check", "refresh"):
        raise PplregError(
            f"a result of `{saved.command}` holds no baselines. Save one with `check --calibrate --json`."
        )
    if missing := set(saved.planned) - {case.id for case in saved.cases}:
        raise PplregError(
            f"the run is unfinished: it lacks {len(missing)} cases. Run it whole, or name all its shards."
        )
    ran = [case for case in saved.cases if case.verdict is not Verdict.SKIPPED and case.trace]
    if ran and all(case.acceptable is None for case in ran):
        raise PplregError(
            "the result holds no calibration. Save it with `check --calibrate --json` or `refresh --json`."
        )
    return _accept(saved.model_copy(update={"notes": [], "errors": [], "changes": None}), options)
