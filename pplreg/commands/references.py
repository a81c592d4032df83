"""Finds what a case is judged against: its baseline, another platform's, or a second engine's run."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from pplreg.commands.calibration import calibrate
from pplreg.commands.lab import Lab, Subject, record_trace
from pplreg.commands.rerunning import make_room
from pplreg.core.errors import PplregError
from pplreg.core.result import FORMAT, CaseResult
from pplreg.engine.machine import architecture
from pplreg.inputs.suite import Suite
from pplreg.store.baselines import Baseline, BaselineStore
from pplreg.store.files import cache_dir, key_of, shipped, write_together


@dataclass(frozen=True)
class Reference:
    baseline: Baseline | None = None
    foreign: bool = False  # from another platform
    problem: str | None = None  # why there is none
    excused: bool = False  # there is none only because this is another machine
    broken: bool = False  # there is none because it could not be read or measured
    tokens_per_second: float | None = None


Finder = Callable[[Subject], Reference]


def as_baseline(result: CaseResult) -> Baseline:
    assert result.corpus and result.identity and result.provenance and result.floor and result.trace
    return Baseline(result.id, result.corpus, result.identity, result.provenance, result.floor, result.trace)


def matched(
    baseline: Baseline, subject: Subject, foreign: bool = False, speed: float | None = None
) -> Reference:
    differing = baseline.identity.differences(subject.identity)
    if not differing:
        if baseline.trace.nll.shape != (
            len(subject.tokens),
            subject.tokens.shape[1] - subject.job.settings.first_scored - 1,
        ):
            raise PplregError(
                f"the baseline of {baseline.case} is corrupt: its arrays do not fit its settings. Refresh it."
            )
        return Reference(baseline, foreign, tokens_per_second=speed)
    source = subject.identity.quantized_from
    if foreign and set(differing) == {"weights"} and source and source == baseline.identity.quantized_from:
        return Reference(problem="the model quantized to other bytes on this machine", excused=True)
    if len(differing) > 1 and {"ctx_size", "chunks"} & set(differing):
        differing.pop("tokens", None)  # follows from those
    details = "; ".join(
        f"{key} is {now} here, but {then} in the baseline" for key, (then, now) in differing.items()
    )
    return Reference(problem=details)


def stored(lab: Lab, suite: Suite) -> Finder:
    own = BaselineStore(lab.options.baselines)
    fallback = (
        suite.built_in and not lab.options.strict and shipped("baselines").resolve() != own.root.resolve()
    )
    stores = [own, BaselineStore(shipped("baselines"))] if fallback else [own]

    @cache
    def platform_for(corpus: str) -> str:
        platforms = [platform for store in stores for platform in store.platforms(corpus)]
        cpus = [platform for platform in platforms if platform.startswith("cpu-")]
        if lab.engine.platform in platforms or lab.options.strict or not cpus:
            return lab.engine.platform
        nearest = max(cpus, key=lambda platform: platform.startswith(f"cpu-{architecture()}"))
        lab.note(
            f"{lab.engine.platform} has no baselines of its own, "
            f"so this run is compared with those of {nearest}, "
            "under a wider, cross-platform tolerance. For the full sensitivity, "
            "run `pplreg refresh` on unchanged code."
        )
        return nearest

    def find(subject: Subject) -> Reference:
        platform = platform_for(subject.corpus)
        foreign = platform != lab.engine.platform
        for store in stores:
            if baseline := store.load(platform, subject.corpus, subject.case.id):
                if store is not own and not foreign:
                    lab.note(f"using the baselines shipped with pplreg, where {own.root} has none")
                return matched(baseline, subject, foreign)
        if foreign and subject.case.requires:
            return Reference(problem="the CPU baselines have no GPU cases", excused=True)
        return Reference(
            problem=f"there is no baseline: {own.path(lab.engine.platform, subject.corpus, subject.case.id)}"
        )

    return find


def _measure_reference(lab: Lab, subject: Subject) -> CaseResult:
    engine = lab.against
    assert engine is not None
    make_room(subject, lab.engine)
    result = CaseResult(id=subject.case.id)
    run = engine.score(subject.job, subject.tokens, census=True)
    lab.record_run(result, engine, subject, run)
    record_trace(result, run.trace)
    if result.verdict:
        raise PplregError(result.evidence[0])
    # A race on this side would pass for a noise floor, and hide the other side's faults.
    again = engine.score(subject.job, subject.tokens, subject.batches[:1]).trace
    if again.digests != run.trace.digests[: len(again.digests)] and not subject.case.tolerance.variance:
        raise PplregError("it is nondeterministic")
    result.floor = calibrate(engine, subject, subject.job, run.trace, result.warnings)
    make_room(subject, engine)
    return result


def second_engine(lab: Lab) -> Finder:
    def find(subject: Subject) -> Reference:
        engine = lab.against
        assert engine is not None
        try:
            theirs = lab.prepare(subject.case, engine)
            case = [theirs.identity.model_dump(), theirs.job.settings, subject.case.tolerance]
            key = key_of(
                FORMAT, engine.contents.fingerprint, engine.platform, engine.contents.environment(), case
            )
            path = cache_dir("references") / f"{key}.json"
            try:
                result = CaseResult.model_validate_json(path.read_bytes())
            except (OSError, ValueError):
                result = _measure_reference(lab, theirs)
                write_together({path: result.model_dump_json().encode()})
            else:
                lab.note(
                    "figures of the reference engine, its speed included, come from the cache where they can"
                )
        except PplregError as error:
            raise PplregError(f"{engine.build.name} cannot serve as the reference: {error}") from error
        for warning in result.warnings:
            lab.note(f"{subject.case.id}, on the reference: {warning}")
        return matched(
            as_baseline(result), subject, engine.backend != lab.engine.backend, result.tokens_per_second
        )

    return find
