"""Names and ranks the ops at fault."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from pplreg.core.audit import Deviation, Growth, Reading
from pplreg.core.changes import Changes, is_named_for
from pplreg.core.findings import ErrorGrew, Finding, TwinCompared, WrongOp
from pplreg.core.nodes import Node, Patch
from pplreg.core.result import FAIL, CaseResult, Culprit, OpError
from pplreg.core.runs import RunInfo

_MOST_IN_A_CHAIN = 6


def culprit(node: Node, finding: str, where: Patch | None = None) -> Culprit:
    return Culprit(
        op=node.op,
        tensor=node.tensor,
        layer=node.layer,
        weight_type=node.weight_type,
        shape=list(node.sizes),
        backend=node.backend,
        finding=finding,
        rows=where.rows if where else None,
        columns=where.columns if where else None,
    )


def by_layer(readings: Sequence[Reading]) -> list[OpError]:
    """The worst of each op in each layer."""
    ordered = sorted(readings, key=lambda each: each.deviation.excess)
    worst = {(each.nodes[-1].op, each.nodes[-1].layer): each.deviation for each in ordered}
    return [
        OpError(op=op, layer=layer, error=found.error, times_rounding=found.excess)
        for (op, layer), found in worst.items()
    ]


def _how(deviation: Deviation) -> str:
    if deviation.symptom == "gain":
        mostly = abs(deviation.gain) > 0.9 * deviation.error
        return f", {'mostly as' if mostly else 'with'} a scaling by {1 + deviation.gain:.4f}"
    return "" if deviation.symptom == "size" else f", and only in some {deviation.symptom}s"


def _of_reading(reading: Reading, foreign: bool) -> list[Culprit]:
    deviation, nodes = reading.deviation, reading.nodes[-_MOST_IN_A_CHAIN:]
    subject = "its output" if len(nodes) == 1 else f"the output of {' + '.join(node.op for node in nodes)}"
    finding = f"{subject} has a relative error of {deviation.error:.2g} against float64{_how(deviation)}"
    finding += ", but only when they run together, as one fused kernel" * reading.fused
    finding += ", unless its parameters, which are unlike the bundled engine's, mean something else" * foreign
    figures = {"error": deviation.error, "times_rounding": deviation.excess}
    place = (
        {"rows": deviation.rows, "columns": deviation.columns}
        if deviation.symptom not in ("size", "gain")
        else {}
    )
    return [culprit(node, finding).model_copy(update=figures | place) for node in nodes]


def _of_growth(growth: Growth) -> Culprit:
    finding = (
        f"its error against exact arithmetic is {growth.now:.2f} times that of the usual rounding, "
        f"where the baseline's was {growth.before:.2f} times"
    )
    return culprit(growth.worst.nodes[-1], finding).model_copy(update={"error": growth.worst.deviation.error})


def of_findings(findings: Iterable[Finding]) -> list[Culprit]:
    found: list[Culprit] = []
    for each in findings:
        match each:
            case WrongOp(readings, _, foreign):
                found += (named for reading in readings for named in _of_reading(reading, foreign))
            case ErrorGrew(growth):
                found.append(_of_growth(growth))
            case TwinCompared():
                found += of_findings(each.wrong_ops)
    return merged(found)


def _ops_of(run: RunInfo) -> set[str]:
    return {op.partition("(")[0] for ops in run.ops.values() for op in ops}


def unjudged_and_changed(case: CaseResult, changes: Changes | None) -> list[Culprit]:
    """Ops with no exact reference that are new, or that a changed kernel is named for."""
    if not (case.audit and case.provenance):
        return []
    before = _ops_of((case.baseline_provenance or case.provenance).run)
    kernels = [each.name for each in (changes.kernels if changes else ()) if case.id in each.cases]
    found = []
    for op in case.audit.unjudged:
        changed = any(is_named_for(name, op) for name in kernels)
        if changed or (before and op not in before):
            finding = f"{'its kernel was changed' if changed else 'it is new'}, and it has no exact reference"
            backend = case.provenance.run.backend
            found.append(
                Culprit(
                    op=op, tensor="", layer=None, weight_type=None, shape=[], backend=backend, finding=finding
                )
            )
    return found


def merged(found: Sequence[Culprit]) -> list[Culprit]:
    """One for each op and weight type. That which most cases show comes first, and then the most wrong."""
    groups: dict[object, list[Culprit]] = defaultdict(list)
    for each in found:
        groups[each.op, each.weight_type, each.backend].append(each)
    culprits = []
    for members in groups.values():
        worst = max(each.times_rounding or 0 for each in members)
        # The earliest of those that are plainly wrong is the one to read first.
        first = next(each for each in members if (each.times_rounding or 0) >= worst / 3)
        cases = list(dict.fromkeys(name for each in members for name in each.cases or ()))
        layers = {
            n for each in ([first] if cases else members) for n in (each.layer, *each.layers) if n is not None
        }
        update = {"times_rounding": worst or None, "layers": sorted(layers), "cases": cases or None}
        culprits.append(first.model_copy(update=update))
    return sorted(
        culprits, key=lambda each: (not each.tensor, -len(each.cases or ()), -(each.times_rounding or 0))
    )


def of_cases(cases: Sequence[CaseResult]) -> list[Culprit]:
    failed = [case for case in cases if case.exit_code == FAIL]
    return merged(
        [each.model_copy(update={"cases": [case.id]}) for case in failed for each in case.culprits or ()]
    )
