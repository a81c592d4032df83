"""Puts a case's findings and its decision together, as the record that a result keeps."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from pplreg.core import findings as f
from pplreg.core.findings import Finding, Findings, Kind, each_finding
from pplreg.core.outcomes import EXCUSED, Check
from pplreg.core.result import CaseResult, OpsAudit, Parity, Verdict, chunks_of, finite
from pplreg.judge import culprits
from pplreg.judge.decide import PRECEDENCE, Decision, Policy, outcomes_of
from pplreg.judge.ops import figures, roundings
from pplreg.report import evidence, ops
from pplreg.report.comparisons import comparison_record

INHERITED = "inherited from the reference, which fails in the same way"
_PASSING = (Kind.SAME_BITS, Kind.ROUNDING, Kind.ROUNDING_ACROSS_PLATFORMS, Kind.MORE_EXACT)
_CHECKS: dict[Check | None, str] = {
    "run": "its run",
    "rerun": "a rerun",
    "ops": "its ops",
    "floor": "its noise floor",
    "sanitizer": "a sanitizer",
}
_RANK = {rule.kind: rank for rank, rule in reversed(list(enumerate(PRECEDENCE)))}
F = TypeVar("F", bound=Finding)


def _first(kind: type[F], findings: Iterable[Finding]) -> F | None:
    return next((finding for finding in findings if isinstance(finding, kind)), None)


def _run_fields(scored: f.Scored) -> dict[str, Any]:
    trace, before, baseline = scored.trace, scored.baseline_trace, scored.baseline
    return {
        "ppl": finite(trace.ppl),
        "ppl_error": finite(trace.ppl_error),
        "chunks": chunks_of(trace, before),
        "trace": trace.probed_at(before if baseline else None),
        "provenance": scored.provenance,
        "traits": list(scored.traits),
        "tokens_per_second": scored.tokens_per_second,
        "baseline_ppl": before.ppl if before else None,
        "baseline_trace": before.probed_at(None) if before else None,
        "baseline_provenance": baseline.provenance if baseline else None,
        "baseline_tokens_per_second": baseline.tokens_per_second if baseline else None,
    }


def _parity(finding: f.TwinCompared, scored: f.Scored) -> Parity:
    assert finding.twin is not None
    return Parity(
        twin=finding.twin.kind,
        comparison=evidence.twin_comparison(finding, scored.trace.digests),
        trace=finding.trace.probed_at(scored.trace),
        floor=finding.compared.floor if finding.compared else None,
        control=evidence.twin_control(finding.twin, finding.control) if finding.control else None,
        at_fault=evidence.at_fault(finding.control),
        switch=finding.twin.switch,
    )


def _figures(findings: Findings, everything: Sequence[Finding], calibrated: bool) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    if given := _first(f.Inputs, everything):
        fields |= {name: getattr(given, name) for name in ("corpus", "corpus_source", "identity")}
    if scored := _first(f.Scored, everything):
        fields |= _run_fields(scored)
        fields["parity"] = [_parity(each, scored) for each in everything if isinstance(each, f.TwinCompared)]
    if baseline := _first(f.BaselineCompared, everything):
        fields["comparison"] = comparison_record(baseline.compared)
        fields["baseline_floor"] = baseline.compared.floor if baseline.compared else None
        fields["worst_tokens"] = list(baseline.worst_tokens)
    if reran := _first(f.Reran, everything):
        fields["reruns"] = reran.reruns
    if offloaded := _first(f.Offloaded, everything):
        fields["fallbacks"] = list(offloaded.newly_on_cpu)
    if audited := _first(f.Audited, findings.get("ops", ())):
        fields["audit"] = OpsAudit(
            nodes=audited.audit.nodes,
            times_rounding=max((reading.deviation.excess for reading in audited.judged), default=0),
            unjudged=list(audited.unjudged),
            ops=figures(audited.audit, audited.errors_before) if not calibrated else None,
            roundings=roundings(audited.audit) if calibrated else None,
        )
    measured = _first(f.Calibrated, findings.get("calibration", ()))
    if measured and measured.kind is Kind.NOTHING_WRONG:
        fields["floor"] = measured.floor
    if death := _first(f.Interrupted, (each for each in everything if each.kind in (Kind.CRASH, Kind.HANG))):
        fields["log"] = list(death.failure.log)
        fields["failed_chunk"] = death.failure.chunks.start + 1 if death.failure.chunks else None
    return fields


def _evidence(findings: Sequence[Finding], decision: Decision, policy: Policy) -> list[str]:
    """The deciding finding first. A comparison that passed is told only where it could not mislead."""
    deciding = decision.rules[0].kind if decision.rules else None
    lines: list[str] = []
    for finding in sorted(
        findings,
        key=lambda each: (not isinstance(each, f.Hunted), each.kind is not deciding, _RANK.get(each.kind, 0)),
    ):
        told = evidence.evidence(finding, policy)
        if isinstance(finding, f.WrongOp | f.ErrorGrew):  # all kinds of op are told together
            told = [*ops.evidence([each for each in findings if not each.twin]), *told]
        if (
            isinstance(finding, f.BaselineCompared)
            and finding.kind in _PASSING
            and finding.kind is not deciding
        ):
            beside = decision.verdict in (Verdict.INCONSISTENT, Verdict.ERROR, Verdict.INCOMPARABLE)
            told = [f"against its baseline, {line}" for line in told if beside]
        elif finding.kind in f.TWINS_MUST_DO and decision.verdict and not decision.verdict.exit_code:
            twins = (each.twin.kind for each in findings if each.twin and each.kind is Kind.TWIN_AGREES)
            told[0] += ": a rerun agrees" + "".join(f", and its {kind} twin agrees" for kind in twins)
        lines += told
    audited = _first(f.Audited, findings)
    if audited and not _first(f.WrongOp, findings) and deciding is Kind.NO_BASELINE and not policy.recording:
        lines.append(ops.soundness(audited))
    if decision.unanswered and not any(each.kind in _RANK for each in findings if each.kind not in _PASSING):
        lines.insert(0, f"these checks gave no answer: {', '.join(decision.unanswered)}")
    return list(dict.fromkeys(lines))


def _warnings(findings: Sequence[Finding], policy: Policy) -> list[str]:
    lines = [line for finding in findings for line in evidence.warnings(finding)]
    scored, baseline = _first(f.Scored, findings), _first(f.BaselineCompared, findings)
    if policy.exact and baseline and baseline.kind is Kind.ROUNDING and scored and scored.baseline:
        assert scored.provenance is not None
        then, now = scored.baseline.provenance.run.threads, scored.provenance.run.threads
        if then != now and scored.provenance.run.backend == "cpu":
            lines.append(f"the baseline ran with other threads: {then}, against {now} now")
    return lines


def _excuse(finding: Finding) -> str:
    if finding.standing == "inherited":
        return INHERITED + (f" ({finding.excuse})" if finding.excuse else "")
    return f"known failure: {finding.excuse}"


def _mended(finding: Finding) -> str:
    what = f"its twin with {finding.twin.twin_side}" if finding.twin else _CHECKS[finding.check]
    return f"mended: the reference fails in {what}, and this engine did not"


def case_record(
    name: str, findings: Findings, decision: Decision, policy: Policy, calibrated: bool = False, **more: Any
) -> CaseResult:
    everything = list(each_finding(findings))
    excused = [each for each in everything if each.standing in EXCUSED]
    # Beside a verdict that they did not give, failures that are excused are warnings.
    gave_verdict = decision.excused and any(each.kind is decision.rules[0].kind for each in excused)
    standing = [each for each in everything if gave_verdict or each.standing not in EXCUSED]
    warnings = [*_warnings(everything, policy), *map(_excuse, excused)]
    for each in () if gave_verdict else excused:
        warnings += [f"that failure: {line}" for line in _evidence([each], decision, policy)[:1]]
    mended = [each for each in everything if each.standing == "mended" and each.check != "baseline"]
    warnings += [] if excused else map(_mended, mended)  # a race may only have struck in another way
    reason = next((INHERITED if each.standing == "inherited" else each.excuse for each in excused), None)
    return CaseResult(
        id=name,
        verdict=decision.verdict,
        outcomes=outcomes_of(everything),
        evidence=_evidence(standing, decision, policy),
        warnings=list(dict.fromkeys(warnings)),
        known=reason if decision.excused else None,
        needs=evidence.need(everything) if decision.verdict is Verdict.SKIPPED else None,
        acceptable=decision.acceptable if calibrated else None,
        culprits=culprits.of_findings(standing) or None,
        **_figures(findings, everything, calibrated),
        **more,
    )
