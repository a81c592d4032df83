"""Holds each finding against the reference's outcome of the same check, by `judge.rule`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from pplreg.checks import float32, parity, sanitizing
from pplreg.checks.auditing import audit
from pplreg.checks.calibration import calibrate, sound_floor
from pplreg.checks.rerun import reruns
from pplreg.checks.trial import Lookup, Trial
from pplreg.checks.twins import same_twin
from pplreg.core.audit import QUICK
from pplreg.core.findings import BaselineCompared, Finding, Findings, PassesNow, Twin, WrongOp, each_finding
from pplreg.core.outcomes import EXCUSED, Outcome, of_check
from pplreg.inputs.known_faults import explaining
from pplreg.judge.decide import outcomes_of
from pplreg.judge.rule import Circumstances, standing

_RERUNS = 8  # a race that showed once here need not show at once there


def _their_twin(trial: Trial, against: Trial, twin: Twin) -> list[Finding]:
    """Under the limits that the tested engine's twin had."""
    if not (found := same_twin(against, twin)):
        return []
    baseline = trial.lookup.baseline
    own = baseline and replace(baseline, floor=sound_floor(calibrate(against)))
    return parity.check_twin(replace(against, find_baseline=lambda _: Lookup(own)), *found)


def _their_findings(trial: Trial, against: Trial, like: Finding) -> Iterator[Finding]:
    """From the steps that could have given such a finding, each run only when it is asked for."""
    if like.twin:
        yield from _their_twin(trial, against, like.twin)
    elif like.check == "ops":
        yield from audit(
            against, against.prepared.request(), like.sample if isinstance(like, WrongOp) else QUICK
        )
    elif like.check == "sanitizer":
        yield from sanitizing.check(replace(against, sanitize=trial.sanitize))
    elif like.check == "floor":
        yield calibrate(against)
    elif like.check != "baseline":
        yield from reruns(against, None, _RERUNS)


def _theirs(trial: Trial, finding: Finding, tested: Outcome) -> list[Outcome]:
    """An --against engine is asked only about what went wrong here."""
    lookup, against = trial.lookup, trial.against
    seen = list(lookup.outcomes)
    if against and against.is_finite and (tested.signature or (tested.lack and tested.twin)):
        for theirs in _their_findings(trial, against, finding):
            seen += filter(None, [theirs.outcome])
            if seen[-1].covers(tested):
                break
    found = of_check(seen, tested)
    if lookup.cross_platform and tested.signature:  # that another platform is sound says nothing of this one
        return [each for each in found if each.covers(tested)]
    return found


def _held(trial: Trial, finding: Finding, tested: Outcome) -> Finding:
    case, engine, lookup = trial.prepared.case, trial.prepared.engine, trial.lookup
    platforms = (engine.platform, engine.platform_of("cpu"))
    fault = explaining(case, tested, *platforms) if tested.signature else None
    may_lack, intermittent = lookup.may_lack() if tested.lack else (), bool(fault and fault.intermittent)
    given = Circumstances(may_lack, case.optional, bool(fault), intermittent)
    found = standing(tested, _theirs(trial, finding, tested), given)
    # A suite's word stands in for outcomes that were never stored. An --against engine speaks for itself.
    if not found and not trial.against and case.declares(tested, engine.info, *platforms):
        return replace(finding, standing="declared", excuse=case.known)
    return replace(finding, standing=found, excuse=fault.reason if fault and found in EXCUSED else None)


def _mends_the_logits(trial: Trial, findings: Sequence[Finding]) -> bool:
    """The reference's logits were wrong by its own checks. These pass the same, and are nearer to float32."""
    own = [each for each in outcomes_of(findings) if each.check != "baseline"]
    baseline, against = trial.lookup.baseline, trial.against
    if not baseline or any(each.signature for each in own):
        return False
    theirs = list(trial.lookup.outcomes)
    for each in findings:
        if against and (each.twin or each.check == "ops"):
            theirs += outcomes_of(_their_findings(trial, against, each))
    sound = {(each.check, each.twin) for each in own if each.state == "sound"}
    mended = any(each.state == "failed" and (each.check, each.twin) in sound for each in theirs)
    return mended and float32.before_and_after(trial, baseline.trace).moved == "toward"


def _declared_in_vain(trial: Trial, outcomes: Sequence[Outcome]) -> bool:
    case, engine = trial.prepared.case, trial.prepared.engine
    if trial.against or any(each.state != "sound" for each in outcomes):
        return False
    compared = (each for each in outcomes if each.check in ("baseline", "twin"))
    places = {engine.platform_of("cpu") if each.twin == "cpu" else engine.platform for each in compared}
    return any(case.is_declared_on(platform, engine.info) for platform in places)


def hold(trial: Trial, findings: Findings) -> Findings:
    everything = list(each_finding(findings))
    spoiled = [each for each in outcomes_of(everything) if each.state != "sound"]

    def held(finding: Finding) -> Finding:
        if not (tested := finding.outcome) or (tested.state == "sound" and of_check(spoiled, tested)):
            return finding
        changed = isinstance(finding, BaselineCompared) and tested.signature
        if changed and _mends_the_logits(trial, everything):
            return replace(finding, standing="mended")
        return _held(trial, finding, tested)

    result = {name: [held(each) for each in found] for name, found in findings.items()}
    if (reason := trial.prepared.case.known) and _declared_in_vain(trial, outcomes_of(everything)):
        result["declared"] = [PassesNow(reason)]
    return result
