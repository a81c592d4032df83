"""Records baselines: all of a run's, or none."""

from dataclasses import replace
from pathlib import Path

from pplreg.commands.check import Checker
from pplreg.commands.each_case import each_case
from pplreg.commands.lab import Lab, Subject
from pplreg.commands.references import Reference, as_baseline, matched
from pplreg.core.errors import PplregError
from pplreg.core.records import FormatTooNew
from pplreg.core.result import CaseResult, Result, Verdict, chunks_of
from pplreg.inputs.suite import Suite
from pplreg.store.baselines import SIZE_BUDGET, Baseline, BaselineStore

_ACCEPTABLE = (Verdict.IDENTICAL, Verdict.EQUIVALENT, Verdict.REGRESSED, Verdict.INCOMPARABLE)


def _old(store: BaselineStore, platform: str, corpus: str, case: str) -> Baseline | None:
    """A corrupt baseline may be replaced; a newer pplreg's may not."""
    try:
        return store.load(platform, corpus, case)
    except FormatTooNew:
        raise
    except PplregError:
        return None


def _review(store: BaselineStore, case: CaseResult) -> Baseline | None:
    """Mark a sound case with what becomes of its baseline, and return the new one if it differs."""
    case.update = None
    if case.verdict is Verdict.REGRESSED and (
        not case.floor or any(p.comparison.failed for p in case.parity)
    ):
        case.verdict = Verdict.INCONSISTENT
    if case.verdict not in _ACCEPTABLE:
        return None
    if not (case.corpus and case.identity and case.provenance and case.floor and case.trace and case.reruns):
        raise PplregError(f"the result holds no finished run of {case.id}. Save it again.")
    new = as_baseline(case)
    if new.trace.first_nonfinite():
        raise PplregError(f"the trace of {case.id} is not finite. Save the result again.")
    old = _old(store, new.provenance.platform, new.corpus, new.case)
    case.next_command, case.baseline_ppl = None, old.trace.ppl if old else None
    comparable = old is not None and old.identity == new.identity
    case.chunks = chunks_of(new.trace, old.trace if old and comparable else None)
    if (
        old
        and comparable
        and old.trace.digests == new.trace.digests
        and old.provenance.run.ops == new.provenance.run.ops
    ):
        case.update = "unchanged"
        return None
    case.update = "changed" if old else "new"
    # The folder that an engine was built in means nothing to others who read the baseline.
    engine = new.provenance.engine.model_copy(update={"name": Path(new.provenance.engine.name).name or "."})
    return replace(new, provenance=new.provenance.model_copy(update={"engine": engine}))


def _accept(result: Result, store: BaselineStore) -> Result:
    new = [baseline for case in result.cases if (baseline := _review(store, case))]
    if result.exit_code:
        refused = sum(case.exit_code != 0 for case in result.cases)
        cause = f"{refused} of {len(result.cases)} cases cannot be accepted" if refused else "no case ran"
        result.notes.append(f"refused: {cause}, so no baseline was written")
        return result
    store.save(new)
    result.notes.append(f"wrote {len(new)} baselines to {store.root}" if new else "no baseline changed")
    for folder in {store.folder(baseline.provenance.platform, baseline.corpus) for baseline in new}:
        if (size := sum(path.stat().st_size for path in folder.iterdir())) > SIZE_BUDGET:
            result.notes.append(
                f"{folder} holds {size / 1e6:.1f} MB; "
                "fewer chunks or a later score_from would keep it under 1"
            )
    return result


def refresh(lab: Lab, suite: Suite) -> Result:
    lab.options = replace(lab.options, calibrate=True)
    store = BaselineStore(lab.options.baselines)

    def find(subject: Subject) -> Reference:
        old = _old(store, lab.engine.platform, subject.corpus, subject.case.id)
        return matched(old, subject) if old else Reference(problem="it had no baseline")

    return _accept(each_case(lab, "refresh", suite, Checker(lab, suite, find)), store)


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
    if any(case.verdict in _ACCEPTABLE and not case.floor for case in saved.cases):
        raise PplregError(
            "the result holds no calibration. Save it with `check --calibrate --json` or `refresh --json`."
        )
    cases = [case.model_copy() for case in saved.cases]
    return _accept(
        saved.model_copy(update={"command": "refresh", "notes": [], "cases": cases}), BaselineStore(baselines)
    )
