"""Finds a case's reference: its platform's baseline, another platform's, or a run of the --against engine."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from pplreg.checks import scoring
from pplreg.checks.calibration import calibrate, sound_floor
from pplreg.checks.rerun import reruns
from pplreg.checks.trial import Lookup, Trial
from pplreg.core.backends import architecture
from pplreg.core.baseline import Baseline, Reference
from pplreg.core.case import Case
from pplreg.core.errors import Lack, PplregError
from pplreg.core.findings import Fallback, Finding, Kind, NoBaseline
from pplreg.core.outcomes import Outcome
from pplreg.core.records import EngineInfo, NoiseFloor
from pplreg.engine.age import is_older
from pplreg.inputs.known_faults import awaiting
from pplreg.judge.decide import outcomes_of
from pplreg.runner.prepared import PreparedCase
from pplreg.store.baselines import BaselineStore
from pplreg.store.files import shipped

_HAS_LOGITS = Outcome(check="baseline", state="sound")


def _none(absence: NoBaseline, outcomes: Sequence[Outcome] = ()) -> Lookup:
    return Lookup(findings=[absence], outcomes=outcomes)


def _may_lack(trial: Trial, reference: Reference, cross_platform: bool) -> tuple[Lack, ...]:
    if trial.strict:
        return ()
    if is_older(trial.prepared.engine, reference.setup.engine):
        return ("architecture", "type", "setting", "op")
    return ("setting", "op") if cross_platform else ()


def _comparable(reference: Reference, prepared: PreparedCase) -> list[Outcome]:
    """A CPU twin's outcome holds only for the kind of CPU that ran it."""
    same_host = reference.setup.engine.cpu_features == prepared.engine.info.cpu_features
    outcomes = [each for each in reference.outcomes if same_host or each.twin != "cpu"]
    return [*outcomes, _HAS_LOGITS] if reference.baseline else outcomes


def _differences(reference: Reference, prepared: PreparedCase) -> dict[str, tuple[object, object]]:
    differing = reference.identity.differences(prepared.identity)
    if prepared.refusal or any(each.check == "run" and each.lack for each in reference.outcomes):
        return {}  # an engine that cannot load the model has not read the text either
    return {key: pair for key, pair in differing.items() if prepared.case.formerly.get(key, ()) != pair[0]}


def _matched(reference: Reference, trial: Trial, cross_platform: bool = False) -> Lookup:
    prepared, baseline = trial.prepared, reference.baseline
    if differing := _differences(reference, prepared):
        source = prepared.identity.quantized_from
        if (
            cross_platform
            and set(differing) == {"weights"}
            and source
            and source == reference.identity.quantized_from
        ):
            return _none(NoBaseline("other-bytes", floor=baseline.floor if baseline else None))
        if len(differing) > 1 and {"ctx_size", "chunks"} & set(differing):
            differing.pop("tokens", None)  # follows from those
        return _none(NoBaseline("other-inputs", differences=differing))
    outcomes, settings = _comparable(reference, prepared), prepared.case.settings
    if not baseline:
        races = any(fault.intermittent for fault in awaiting(prepared.case, prepared.engine.platform))
        return _none(NoBaseline("expected-to-fail" if races else "did-not-run"), outcomes)
    shape = (len(prepared.tokens), settings.ctx_size - settings.first_scored - 1)
    if baseline.trace.nll.shape != shape and not prepared.refusal:
        error = (
            f"the baseline of {reference.case} is corrupt: its arrays do not fit its settings. Refresh it."
        )
        return _none(NoBaseline("unreadable", error=error))
    return Lookup(
        baseline,
        cross_platform,
        outcomes=outcomes,
        may_lack=partial(_may_lack, trial, reference, cross_platform),
    )


class StoredBaselines:
    def __init__(self, root: Path, built_in_suite: bool, strict: bool) -> None:
        self._own, self._strict = BaselineStore(root), strict
        fall_back = built_in_suite and not strict and shipped("baselines").resolve() != root.resolve()
        self._stores = [self._own, *([BaselineStore(shipped("baselines"))] if fall_back else [])]
        self._platforms = cache(lambda corpus: [p for store in self._stores for p in store.platforms(corpus)])

    def _nearest_cpu(self, corpus: str, besides: str | None = None) -> str | None:
        cpus = [each for each in self._platforms(corpus) if each.startswith("cpu-") and each != besides]
        return max(cpus, key=lambda each: each.startswith(f"cpu-{architecture()}"), default=None)

    def _found(self, own: str, corpus: str, case: Case) -> Iterator[tuple[BaselineStore, str, Reference]]:
        """The best first. A platform that has baselines should have all of them, but for optional cases."""
        widen = not self._strict and (case.optional or own not in self._platforms(corpus))
        platforms = filter(None, (own, self._nearest_cpu(corpus, own) if widen else None))
        for platform, store in itertools.product(platforms, self._stores):
            reference = store.load(platform, corpus, case.id)
            # Logits that failed a check on their own platform cannot judge another's.
            if reference and (platform == own or (reference.baseline and not _has_failure(reference))):
                yield store, platform, reference

    def _cpu_floor(self, prepared: PreparedCase) -> NoiseFloor | None:
        host = prepared.engine.platform_of("cpu")
        platform = host if host in self._platforms(prepared.corpus) else self._nearest_cpu(prepared.corpus)
        for store in self._stores if platform else ():
            with suppress(PplregError):  # it only saves a calibration
                found = store.load(str(platform), prepared.corpus, prepared.case.id)
                if found and found.baseline and not _differences(found, prepared):
                    return found.baseline.floor
        return None

    def knows(self, platform: str) -> bool:
        return platform in self._platforms(None)

    def engine(self, own: str, cases: Sequence[Case]) -> EngineInfo | None:
        """That of the first of these cases to have a baseline."""
        places = ((case, corpus) for case in cases for corpus in (case.corpus, case.offline_corpus) if corpus)
        found = (each for case, corpus in places for _, _, each in self._found(own, corpus, case))
        return next((each.setup.engine for each in found), None)

    def ops(self, own: str, case: Case) -> Mapping[str, Sequence[str]]:
        """Those that the case ran when its baseline was recorded, by backend."""
        corpora = filter(None, (case.corpus, case.offline_corpus))
        found = (each.baseline for corpus in corpora for _, _, each in self._found(own, corpus, case))
        return next((each.provenance.run.ops for each in found if each), {})

    def _absence(self, prepared: PreparedCase) -> NoBaseline:
        case, own = prepared.case, prepared.engine.platform
        if case.optional and awaiting(case, own):  # it may have failed when the baselines were recorded
            return NoBaseline("expected-to-fail")
        elsewhere = own not in self._platforms(prepared.corpus) and self._nearest_cpu(prepared.corpus)
        if not self._strict and elsewhere and case.requires not in (None, "cpu"):
            return NoBaseline("gpu-only")
        if not self._strict and case.optional and (elsewhere or own in self._platforms(None)):
            return NoBaseline("optional", own)
        return NoBaseline("missing", str(self._own.path(own, prepared.corpus, case.id)))

    def __call__(self, trial: Trial) -> Lookup:
        prepared, own = trial.prepared, trial.prepared.engine.platform
        try:
            best = next(self._found(own, prepared.corpus, prepared.case), None)
        except PplregError as error:
            return _none(NoBaseline("unreadable", error=str(error)))
        if not best:
            return _none(self._absence(prepared))
        store, platform, reference = best
        fallbacks = [Fallback("shipped", str(self._own.root), str(store.root))] * (store is not self._own)
        if platform != own:
            fallbacks = [Fallback("other-platform", own, platform)]
        found = _matched(reference, trial, platform != own)
        cpu_floor = self._cpu_floor(prepared) if prepared.engine.backend != "cpu" else None
        return replace(found, findings=[*fallbacks, *found.findings], cpu_floor=cpu_floor)


def _has_failure(reference: Reference) -> bool:
    return any(each.state == "failed" for each in reference.outcomes)


def to_replace(store: BaselineStore, trial: Trial) -> Lookup:
    """For `refresh`: only the file that it would write."""
    prepared = trial.prepared
    try:
        old = store.replaceable(prepared.engine.platform, prepared.corpus, prepared.case.id)
    except PplregError as error:
        return _none(NoBaseline("unreadable", error=str(error)))
    return _matched(old, trial) if old else _none(NoBaseline("missing"))


def _first_checks(trial: Trial, against: Trial) -> Iterator[Finding]:
    """A race on that side would pass for a noise floor, and hide the faults of this one."""
    yield scoring.own_run(against)
    if trial.is_finite and against.run.trace.digests != trial.run.trace.digests:
        yield from reruns(against, trial.run.trace)
        yield calibrate(against)


def on_against_engine(trial: Trial) -> Lookup:
    assert trial.against is not None
    theirs, findings = trial.against.prepared, list[Finding]()
    for finding in _first_checks(trial, trial.against):
        findings.append(finding)
        if finding.kind is Kind.NOTHING_WRONG:
            continue
        outcomes = outcomes_of(findings)
        measured = all(each.state != "not-measured" for each in outcomes)
        reason = NoBaseline(
            "did-not-run" if measured else "against-fails", theirs.engine.build.name, cause=finding
        )
        return _none(reason, outcomes)
    run, provenance = trial.against.run, theirs.provenance(trial.against.run.info)
    baseline = Baseline(provenance, sound_floor(findings[-1]), run.trace, run.tokens_per_second)
    reference = Reference(
        theirs.case.id, theirs.corpus, theirs.identity, provenance, outcomes_of(findings), baseline
    )
    ours, other = trial.prepared.engine.backend, theirs.engine.backend
    found = _matched(reference, trial, cross_platform=ours != other)
    return replace(
        found, findings=[*[Fallback("other-backend", ours, other)] * (ours != other), *found.findings]
    )
