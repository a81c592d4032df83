"""Finds a case's baseline: its platform's, another platform's, or a run of the --against engine."""

import itertools
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from pplreg.checks.prepared import PreparedCase
from pplreg.checks.trial import Lookup, Trial
from pplreg.core.baseline import Baseline
from pplreg.core.case import Case
from pplreg.core.errors import PplregError
from pplreg.core.findings import Fallback, Finding, Interrupted, NoBaseline, Scored
from pplreg.core.records import EngineInfo, NoiseFloor
from pplreg.core.runs import RunFailure
from pplreg.engine.machine import architecture
from pplreg.store.baselines import BaselineStore
from pplreg.store.files import shipped


def _none(absence: NoBaseline) -> Lookup:
    return Lookup(findings=[absence])


def _matched(baseline: Baseline, prepared: PreparedCase, cross_platform: bool = False) -> Lookup:
    identity, settings = prepared.identity, prepared.case.settings
    differing = {
        key: (then, now)
        for key, (then, now) in baseline.identity.differences(identity).items()
        if key not in prepared.case.formerly or prepared.case.formerly[key] != then
    }
    if not differing:
        if baseline.trace.nll.shape != (len(prepared.tokens), settings.ctx_size - settings.first_scored - 1):
            error = (
                f"the baseline of {baseline.case} is corrupt: its arrays do not fit its settings. Refresh it."
            )
            return _none(NoBaseline("unreadable", error=error))
        return Lookup(baseline, cross_platform)
    same_source = identity.quantized_from and identity.quantized_from == baseline.identity.quantized_from
    if cross_platform and set(differing) == {"weights"} and same_source:
        return _none(NoBaseline("other-bytes", floor=baseline.floor))
    if len(differing) > 1 and {"ctx_size", "chunks"} & set(differing):
        differing.pop("tokens", None)  # follows from those
    return _none(NoBaseline("other-inputs", differences=differing))


class StoredBaselines:
    def __init__(self, root: Path, built_in_suite: bool, strict: bool) -> None:
        self._own, self._strict = BaselineStore(root), strict
        fall_back = built_in_suite and not strict and shipped("baselines").resolve() != root.resolve()
        self._stores = [self._own, *([BaselineStore(shipped("baselines"))] if fall_back else [])]
        self._platform_for = cache(self._nearest_platform)
        self._has_baselines = cache(lambda own: any(own in store.platforms() for store in self._stores))

    def _nearest_platform(self, own: str, corpus: str) -> str:
        platforms = [platform for store in self._stores for platform in store.platforms(corpus)]
        cpus = [platform for platform in platforms if platform.startswith("cpu-")]
        if own in platforms or not cpus:
            return own
        return max(cpus, key=lambda platform: platform.startswith(f"cpu-{architecture()}"))

    def _cpu_floor(self, prepared: PreparedCase) -> NoiseFloor | None:
        platform = self._platform_for(prepared.engine.platform_of("cpu"), prepared.corpus)
        for store in self._stores:
            with suppress(PplregError):  # it only saves a calibration
                baseline = store.load(platform, prepared.corpus, prepared.case.id)
                if baseline and _matched(baseline, prepared).baseline:
                    return baseline.floor
        return None

    def engine(self, own: str, cases: Sequence[Case]) -> EngineInfo | None:
        """That of the first of these cases to have a baseline."""
        for case in cases:
            for corpus, store in itertools.product(
                filter(None, (case.corpus, case.offline_corpus)), self._stores
            ):
                if baseline := store.load(
                    own if self._strict else self._platform_for(own, corpus), corpus, case.id
                ):
                    return baseline.provenance.engine
        return None

    def recorded(self, platform: str, case: Case) -> bool:
        return self._own.replaceable(platform, case.corpus, case.id) is not None

    def __call__(self, trial: Trial) -> Lookup:
        prepared, own = trial.prepared, trial.prepared.engine.platform
        may_be_newer = prepared.case.optional and self._has_baselines(own)
        platform = own if self._strict or may_be_newer else self._platform_for(own, prepared.corpus)
        fallbacks = [Fallback("other-platform", own, platform)] if platform != own else []
        for store in self._stores:
            try:
                baseline = store.load(platform, prepared.corpus, prepared.case.id)
            except PplregError as error:
                return _none(NoBaseline("unreadable", error=str(error)))
            if baseline:
                if store is not self._own and platform == own:
                    fallbacks = [Fallback("shipped", str(self._own.root), str(store.root))]
                found = _matched(baseline, prepared, platform != own)
                cpu_floor = self._cpu_floor(prepared) if prepared.engine.backend != "cpu" else None
                return replace(found, findings=[*fallbacks, *found.findings], cpu_floor=cpu_floor)
        if prepared.case.optional and (may_be_newer or platform != own):
            return Lookup(findings=[*fallbacks, NoBaseline("newer", f"the baselines of {platform}")])
        place = self._own.path(own, prepared.corpus, prepared.case.id)
        gpu_only = platform != own and prepared.case.requires not in (None, "cpu")
        reason = NoBaseline("gpu-only" if gpu_only else "missing", str(place))
        return Lookup(findings=[*fallbacks, reason])


def to_replace(store: BaselineStore, trial: Trial) -> Lookup:
    """For `refresh`: only the file that it would write."""
    prepared = trial.prepared
    try:
        old = store.replaceable(prepared.engine.platform, prepared.corpus, prepared.case.id)
    except PplregError as error:
        return _none(NoBaseline("unreadable", error=str(error)))
    return _matched(old, prepared) if old else _none(NoBaseline("missing"))


def unusable_against(name: str, cause: Finding, optional: bool = False) -> NoBaseline:
    if optional and isinstance(cause, Interrupted) and cause.failure.kind == "unsupported":
        return NoBaseline("newer", name)
    return NoBaseline("against-fails", name, cause=cause)


def on_against_engine(trial: Trial) -> Lookup:
    assert trial.against is not None
    theirs, run = trial.against.prepared, trial.against.outcome
    if isinstance(run, RunFailure):
        return _none(unusable_against(theirs.engine.build.name, Interrupted(run), theirs.case.optional))
    if run.trace.first_nonfinite():
        return _none(unusable_against(theirs.engine.build.name, Scored(run.trace)))
    provenance = theirs.provenance(run.info)
    baseline = Baseline(
        theirs.case.id, theirs.corpus, theirs.identity, provenance, None, run.trace, run.tokens_per_second
    )
    ours = trial.prepared.engine.backend
    if ours == theirs.engine.backend:
        return _matched(baseline, trial.prepared)
    found = _matched(baseline, trial.prepared, cross_platform=True)
    return replace(found, findings=[Fallback("other-backend", ours, theirs.engine.backend), *found.findings])
