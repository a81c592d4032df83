"""Ranks ops by their own error, in units of what rounding alone does to an op of their kind."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

from pplreg.core.audit import Deviation, Growth, Reading
from pplreg.core.nodes import Node, NodeError
from pplreg.core.result import CaseResult, Culprit, OpError

# Relative error that correct kernels show, given the same inputs.
_SINGLE_PRECISION = 2e-5
_HALF_PRECISION = 2e-3
_EIGHT_BITS = 5e-2  # backends quantize activations in blocks of their own choosing, outliers and all
_LARGEST_GAIN = 5e-3
_MAY_ROUND_TO_HALF = ("MUL_MAT", "FLASH_ATTN", "GELU", "GEGLU", "SET_ROWS", "CPY", "DUP", "SSM_SCAN")
_ROPE_ANGLES = 3e-4  # a single-precision angle of thousands of radians
_WORST_ROW, _GAIN = 10, 0.25  # as multiples of the allowance for the whole tensor
_CHANCE = 6  # standard errors: the scatter of a few values passes for a scaling
_MOST_IN_A_CHAIN = 6

Judged = tuple[Node, NodeError, float]  # with the error that rounding explains


def allowance(node: Node, same_platform: bool) -> float:
    narrow = set(node.input_types) - {"f32", "f16", "i32", "i64"}
    if node.op.startswith(_MAY_ROUND_TO_HALF):
        coarse = (narrow or node.op == "SET_ROWS") and not same_platform
        # Attention may also add up its values in half precision.
        return _EIGHT_BITS if coarse else _HALF_PRECISION * (1 if same_platform else 3)
    return _ROPE_ANGLES if node.op == "ROPE" else _SINGLE_PRECISION


def span_allowance(nodes: Sequence[Node], same_platform: bool) -> float:
    """For several ops in a row. Once a quantized matmul gets other inputs, it rounds them anew."""
    return 2 * max(allowance(node, same_platform and at == 0) for at, node in enumerate(nodes))


def times_rounding(error: NodeError, allowed: float) -> float:
    """Over 1, rounding does not explain it. Rounding scatters, so a plain scaling shows much sooner."""
    scatter = max(error.overall, error.worst_row / _WORST_ROW) / allowed
    # Coarse rounding flushes small values to zero, which shrinks a row by the square of its error.
    gain_allowed = max(min(_GAIN * allowed, _LARGEST_GAIN), allowed**2)
    by_chance = _CHANCE * math.sqrt(max(error.overall**2 - error.gain**2, 0) / max(error.count, 1))
    return max(scatter, abs(error.gain) / max(gain_allowed, by_chance))


def culprit(node: Node, finding: str, error: NodeError | None = None) -> Culprit:
    return Culprit(
        op=node.op,
        tensor=node.tensor,
        layer=node.layer,
        weight_type=node.weight_type,
        shape=list(node.shape[: max((at + 1 for at, n in enumerate(node.shape) if n > 1), default=1)]),
        backend=node.backend,
        finding=finding,
        error=error.overall if error else None,
        rows=error.rows if error else None,
        columns=error.columns if error else None,
    )


def rank(errors: Sequence[Judged], compared: str) -> tuple[list[Culprit], list[str]]:
    """The ops that are wrong, likeliest first, and those that differ only by rounding."""
    groups: dict[tuple[str, str | None], list[tuple[float, Node, NodeError]]] = defaultdict(list)
    for node, error, allowed in errors:
        groups[node.op, node.weight_type].append((times_rounding(error, allowed), node, error))
    culprits, rounding = [], []
    for (op, weight_type), members in groups.items():
        worst = max(score for score, _, _ in members)
        if worst <= 1:
            label = f"{op}({weight_type})" if weight_type else op
            rounding.append(f"{label} {max(error.overall for _, _, error in members):.0e}")
            continue
        # The earliest of those that are plainly wrong is the one to read first.
        _, node, error = next(member for member in members if member[0] >= max(1, worst / 3))
        finding = f"{compared}, its output is off by {error.overall:.2g} of its size"
        if abs(error.gain) > 0.9 * error.overall:
            finding += f", mostly as a scaling by {1 + error.gain:.4f}"
        found = culprit(node, finding, error)
        found.times_rounding = worst
        found.layers = sorted({n.layer for score, n, _ in members if score > 1 and n.layer is not None})
        culprits.append(found)
    return sorted(culprits, key=lambda found: -(found.times_rounding or 0)), rounding


def _worst_by_layer(errors: Iterable[OpError]) -> list[OpError]:
    worst: dict[tuple[str, int | None], OpError] = {}
    for error in errors:
        place = error.op, error.layer
        worst[place] = max(worst.get(place, error), error, key=lambda each: each.times_rounding)
    return list(worst.values())


def by_layer(errors: Sequence[Judged]) -> list[OpError]:
    return _worst_by_layer(
        OpError(
            op=node.op, layer=node.layer, error=error.overall, times_rounding=times_rounding(error, allowed)
        )
        for node, error, allowed in errors
    )


def readings_by_layer(readings: Sequence[Reading]) -> list[OpError]:
    return _worst_by_layer(
        OpError(
            op=r.nodes[-1].op,
            layer=r.nodes[-1].layer,
            error=r.deviation.error,
            times_rounding=r.deviation.excess,
        )
        for r in readings
    )


def _how(deviation: Deviation) -> str:
    if deviation.symptom == "gain":
        mostly = abs(deviation.gain) > 0.9 * deviation.error
        return f", {'mostly as' if mostly else 'with'} a scaling by {1 + deviation.gain:.4f}"
    return "" if deviation.symptom == "size" else f", in a few {deviation.symptom}s"


def _of_reading(reading: Reading) -> list[Culprit]:
    deviation, nodes = reading.deviation, reading.nodes[-_MOST_IN_A_CHAIN:]
    subject = "its output" if len(nodes) == 1 else f"the output of {' + '.join(node.op for node in nodes)}"
    finding = (
        f"against exact arithmetic, {subject} is off by {deviation.error:.2g} of its size{_how(deviation)}"
    )
    finding += ", but only when they run together, as one fused kernel" * reading.fused
    figures = {"error": deviation.error, "times_rounding": deviation.excess}
    place = (
        {"rows": deviation.rows, "columns": deviation.columns}
        if deviation.symptom not in ("size", "gain")
        else {}
    )
    return [culprit(node, finding).model_copy(update=figures | place) for node in nodes]


def of_readings(wrong: Sequence[Reading]) -> list[Culprit]:
    return merged([found for reading in wrong for found in _of_reading(reading)])


def of_growth(growth: Growth) -> Culprit:
    finding = (
        f"its error against exact arithmetic is {growth.now:.2f} times that of the usual rounding, "
        f"where the baseline's was {growth.before:.2f} times"
    )
    return culprit(growth.worst.nodes[-1], finding).model_copy(update={"error": growth.worst.deviation.error})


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
    return sorted(culprits, key=lambda each: (-len(each.cases or ()), -(each.times_rounding or 0)))


def of_cases(cases: Sequence[CaseResult]) -> list[Culprit]:
    failed = [case for case in cases if case.exit_code == 1]
    return merged(
        [each.model_copy(update={"cases": [case.id]}) for case in failed for each in case.culprits or ()]
    )
