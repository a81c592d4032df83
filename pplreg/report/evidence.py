"""Findings, in words."""

from collections.abc import Mapping, Sequence
from typing import Literal

from pplreg.core import findings as f
from pplreg.core.findings import Finding, Kind
from pplreg.core.result import Comparison
from pplreg.core.runs import RunFailure
from pplreg.judge.decide import Policy
from pplreg.report import ops, reruns
from pplreg.report.comparisons import SAME_BITS, comparison_record, worst_chunks
from pplreg.report.sides import pairs

_NOISY_MODEL = "If this model is just that noisy, set tolerance.floor for the case."
_NEEDS = {"cpu": "the CPU backend", "gpu": "a GPU", "multi-gpu": "several GPUs"}


def need(findings: Sequence[Finding]) -> str:
    """What a skipped case lacks. One that could run is skipped only for want of a baseline."""
    for each in findings:
        if isinstance(each, f.Skipped):
            return _NEEDS.get(each.requires, each.requires)
        if isinstance(each, f.Interrupted) and each.kind is Kind.SKIPPED and each.failure.lack == "op":
            return "another device"
    return "another engine" if any(each.kind is Kind.SKIPPED for each in findings) else "a baseline"


def failure(failed: RunFailure) -> str:
    if failed.kind in ("error", "unsupported"):
        return ". ".join(filter(None, (failed.cause, failed.advice)))
    if not failed.chunks:
        return f"the engine {failed.cause} before the first chunk"
    first, last = failed.chunks.start + 1, failed.chunks.stop
    return f"the engine {failed.cause} in " + (f"chunk {last}" if first == last else f"chunks {first}-{last}")


def _direction(control: f.Control, policy: Policy) -> str:
    if control.distances is None:
        return f"there is no float32 reference to judge accuracy by: {control.error}"
    before, after = control.distances
    chunk = "" if control.chunk is None else f"chunk {control.chunk + 1}: "
    figures = f"({chunk}{before:.2g} nats from it before, {after:.2g} now)"
    advice = ": a gain in accuracy, to accept with `pplreg refresh`"
    worth_keeping = control.moved == "toward" and policy.stored_baselines
    return f"it moved {control.moved} the float32 CPU reference {figures}{advice * worth_keeping}"


def at_fault(control: f.Control | None) -> Literal["case", "twin", "both"] | None:
    if control is None or control.distances is None:
        return None
    if control.both_off:
        return "both"
    sides: dict[str, Literal["case", "twin"]] = {"toward": "case", "away from": "twin"}
    return sides.get(control.moved)


def twin_control(twin: f.Twin, control: f.Control) -> str:
    if control.distances is None:
        return f"there is no float32 reference to tell which side is off: {control.error}"
    figures = (
        f"{twin.case_side} {control.distances[0]:.2g} nats, {twin.twin_side} {control.distances[1]:.2g} nats"
    )
    if control.both_off:
        return f"both are off the float32 CPU reference ({figures}), so more than one path is wrong"
    if not at_fault(control):
        return f"they are about equally far from the float32 CPU reference ({figures})"
    worse = twin.twin_side if at_fault(control) == "twin" else twin.case_side
    return f"only {worse} is off the float32 CPU reference ({figures})"


def twin_comparison(finding: f.TwinCompared, own_digests: tuple[str, ...]) -> Comparison:
    untouched = "the case and its twin both have the bits that they have on the reference"
    return comparison_record(
        finding.compared, SAME_BITS if finding.trace.digests == own_digests else untouched
    )


def _baseline(finding: f.BaselineCompared, policy: Policy) -> list[str]:
    compared, lines = finding.compared, comparison_record(finding.compared).evidence
    exact = ["--exact demands the same bits, and these differ"] * policy.exact
    if finding.standing == "mended":
        return [
            *exact,
            "its logits moved toward the float32 CPU reference, as a failure of the reference is mended",
        ]
    if finding.gain and finding.control:
        gain = f"it is more accurate than the reference: {ops.more_exact(finding.gain)}"
        return [*exact, f"{gain}, and {_direction(finding.control, policy)}"]
    if policy.exact and finding.kind is Kind.ROUNDING_ACROSS_PLATFORMS:
        return ["--exact has no bits to compare, as the baseline is another platform's", *lines]
    if compared is None or not (compared.failed or (policy.exact and finding.kind is Kind.ROUNDING)):
        return lines
    if not compared.failed:
        lines = ["--exact demands the same bits, and these differ, though only as rounding does", *lines]
    return [
        *lines,
        worst_chunks(compared.change),
        *([_direction(finding.control, policy)] if finding.control else []),
    ]


def _twin(finding: f.TwinCompared) -> list[str]:
    twin = finding.twin
    if twin is None or finding.kind is Kind.TWIN_AGREES:
        return []
    verb = "disagrees" if finding.kind is Kind.DISAGREEMENT else "cannot be compared"
    lines = [
        f"{twin.case_side} {verb} with {twin.twin_side}: "
        f"{'; '.join(comparison_record(finding.compared).evidence)}"
    ]
    lines += [f"control: {twin_control(twin, finding.control)}"] if finding.control else []
    return lines + ops.evidence(finding.wrong_ops, twin.twin_side)


def _no_baseline(finding: f.NoBaseline, policy: Policy) -> str:
    match finding.reason:
        case "missing":
            return f"there is no baseline: {finding.place}" if finding.place else "it had no baseline"
        case "other-inputs":
            return "; ".join(
                f"{key} is {now} here, but {then} in the baseline"
                for key, (then, now) in (finding.differences or {}).items()
            )
        case "unreadable":
            return finding.error
        case "against-fails":
            assert finding.cause is not None
            return f"{finding.place} cannot serve as the reference: {evidence(finding.cause, policy)[0]}"
    cause = {
        "gpu-only": "the CPU baselines have no GPU cases",
        "other-bytes": "the model quantized to other bytes on this machine",
        "optional": "the case has no baseline",
        "expected-to-fail": "the case is expected to fail here, and has no baseline",
        "did-not-run": "the reference has no sound run of the case",
    }[finding.reason]
    if policy.exact:
        return f"{cause}, so --exact has no bits to compare"
    return f"{cause}, so it got only the checks that need no baseline"


def _calibration(finding: f.Calibrated) -> list[str]:
    side = f" with {finding.twin.twin_side}" if finding.twin else ""
    if finding.nonfinite:
        return [f"a harmless change to the input gave a NaN or an infinity{side}, which is likely a fault"]
    if finding.floor is None:
        return [
            "no noise floor can be measured: perturbing the token embeddings changed no bit. "
            "Check that the model's output depends on its input."
        ]
    if finding.kind is Kind.NOTHING_WRONG:
        return []
    meaning = "is likely a fault" if finding.ceiling_is_known else "is more than any known backend shows"
    return [
        f"the noise floor{side} is {finding.floor.scatter:.2g} nats, "
        f"but over {finding.ceiling:.2g} {meaning}. {_NOISY_MODEL}"
    ]


def evidence(finding: Finding, policy: Policy) -> list[str]:
    """What bears on the verdict."""
    twin = finding.twin.twin_side if finding.twin else None
    way_out = "run `pplreg refresh`" if policy.stored_baselines else "drop --strict"
    match finding:
        case f.Skipped():
            return [f"needs {need([finding])}"]
        case f.Interrupted(failed, standing="skipped"):
            return [] if twin else [f"needs {need([finding])}, as {failed.cause}"]
        case f.Interrupted(failed, standing="lost"):
            what = f"the case's twin, with {twin}" if twin else "this case"
            return [f"an ability was lost: the reference runs {what}, but {failed.cause}"]
        case f.Interrupted(failed, check="ops") if not twin:
            return [failure(failed), "this happened while its ops were being compared with exact arithmetic"]
        case f.Interrupted(failed):
            return [failure(failed), *([f"this happened in the case's twin, with {twin}"] if twin else [])]
        case f.Scored(trace) if place := trace.first_nonfinite():
            return [f"the logits hold a NaN or an infinity from position {place[1]} of chunk {place[0] + 1}"]
        case f.Nonfinite("node"):
            return ["a node inside the graph holds a NaN or an infinity"]
        case f.Nonfinite("divergence"):
            return ["its divergence is infinite, as it rules out a token that the reference expects"]
        case f.OverLimit(name, figure, limit):
            return [f"{figure:.4g} is beyond --{name.replace('_', '-')} {limit:g}"]
        case f.Nonfinite():
            return [
                f"{f'the same case with {twin}' if twin else 'a rerun of the same input'} gave a "
                "NaN or an infinity"
            ]
        case f.Hunted(passes):
            return reruns.describe(passes)
        case f.Reran(passes) if finding.kind is Kind.VARIANCE:
            return [
                f"a rerun of the same input in another process gave other bits, from position "
                f"{passes.first_position} of chunk {passes.first_chunk}, "
                f"with a scatter of {passes.scatter:.2g} nats"
            ]
        case f.NoBaseline():
            return [_no_baseline(finding, policy)]
        case f.Fallback("other-backend", ours, theirs) if policy.strict:
            return [
                f"--strict forbids holding {ours} against {theirs}. Build both engines with the same backend."
            ]
        case f.BaselineCompared():
            return _baseline(finding, policy)
        case f.WrongOp(foreign=True):
            return [
                "an op looks wrong and cannot be judged. If its meaning has changed, raise tolerance.ops."
            ]
        case f.TwinCompared():
            return _twin(finding)
        case f.Hazardous(hazard):
            line = f", at {hazard.place}" if hazard.place else ""
            return [f"{hazard.tool} finds a fault in the kernel {hazard.kernel}{line}: {hazard.what}"]
        case f.BitsDiffer(passes):
            return [
                f"the same case with {twin} gave other bits, from position {passes.first_position} of chunk "
                f"{passes.first_chunk}, with a scatter of {passes.scatter:.2g} nats, so a kernel reads "
                "memory that nothing has written, or races"
            ]
        case f.Calibrated():
            return _calibration(finding)
        case f.Variables(matter=True) if policy.strict and not policy.recording:
            return [f"--strict forbids other variables than the baseline's. Restore them, or {way_out}."]
        case f.Offloaded() if finding.newly_on_cpu and policy.strict and not policy.recording:
            return [f"--strict forbids an op's move to the CPU. If it is meant, {way_out}."]
        case f.PassesVaried():
            return ["further passes over the same input gave other bits"]
    return []


def _variables(differing: Mapping[str, tuple[str | None, str | None]]) -> str:
    def setting(name: str, value: str | None) -> str:
        return f"{name} unset" if value is None else f"{name}={value}"

    pairs = (
        f"{setting(name, now)} here, but {setting(name, then)} there"
        for name, (then, now) in differing.items()
    )
    return f"the baseline ran with other variables: {'; '.join(pairs)}"


def _offload(finding: f.Offloaded) -> list[str]:
    lines = []
    if finding.left_on_cpu:
        work = " and ".join(finding.left_on_cpu)
        lines.append(f"its {work} stayed on the CPU, so it tests no GPU kernel for that work")
    elif finding.heavy_ops_on_cpu:
        lines.append(
            f"{', '.join(finding.heavy_ops_on_cpu)} stayed on the CPU, though every layer is offloaded"
        )
    if finding.newly_on_cpu:
        lines.append(
            f"{', '.join(finding.newly_on_cpu)} newly ran on the CPU, so that GPU kernel went untested"
        )
    return lines


def warnings(finding: Finding) -> list[str]:
    """What is shown whatever the verdict."""
    match finding:
        case f.Reran(passes, allowed) if passes.differing and finding.kind is not Kind.VARIANCE:
            return [f"reruns scatter by {passes.scatter:.2g} nats; the case allows {allowed:g}"]
        case f.Interrupted(failed, standing="skipped") if finding.twin:
            return [f"its twin with {finding.twin.twin_side} is left out: {failed.cause}"]
        case f.Variables(differing, _, shared):
            both = pairs(shared)
            return [
                *([_variables(differing)] if differing else []),
                *([f"both engines ran with {both}, which may turn a changed kernel off"] if both else []),
            ]
        case f.PassesNow(reason):
            declared = f"it is declared a known failure ({reason})"
            return [f"it passes now, though {declared}. If it is mended, drop `known`."]
        case f.Offloaded():
            return _offload(finding)
        case f.Calibrated(floor, vouched=True) if floor:
            return [f"the model is noisy, with a floor of {floor.scatter:.2g} nats, but its ops are sound"]
    return []


def _fallback(finding: Finding) -> str | None:
    match finding:
        case f.NoBaseline("optional"):
            advice = "For the full sensitivity, run `pplreg refresh` on unchanged code."
            return (
                f"some optional cases have no baseline, so they got only the checks that need none. {advice}"
            )
        case f.NoBaseline("did-not-run", ""):
            return "some cases run now, and did not for their baselines. `pplreg refresh` records them."
        case f.Avoided(reason, variables):
            return f"some cases ran with {pairs(variables)}, to avoid a known fault of the engine: {reason}"
        case f.Fallback("shipped", folder):
            return f"using the baselines shipped with pplreg for the cases that the folder {folder} lacks"
        case f.Fallback("other-platform", own, nearest):
            return (
                f"{own} has no baselines of its own for some cases, so they are compared with those of "
                f"{nearest}, under a "
                "wider, cross-platform tolerance. For the full sensitivity, "
                "run `pplreg refresh` on unchanged code."
            )
        case f.Fallback("other-backend", ours, theirs):
            return (
                f"the engine runs on {ours} and the reference on {theirs}, another backend, "
                "so the limits are three times as wide: the cross-platform tolerance"
            )
    return None


def notes(finding: Finding) -> list[str]:
    """What is said once for the whole run."""
    if isinstance(finding, f.Audited | f.NotAudited):
        return ops.notes(finding)
    return list(filter(None, [_fallback(finding)]))
