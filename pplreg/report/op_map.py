"""Which ops ran with which weight types, and what became of them."""

from dataclasses import dataclass
from typing import Literal

from pplreg.core.result import Result

Mark = Literal["wrong", "sound", "unclear"]
MEANINGS = {
    "sound": "it ran in a case that passed",
    "wrong": "wrong",
    "unclear": "it ran only in cases that failed, and was not blamed",
    "absent": "not run",
}


@dataclass(frozen=True)
class OpMap:
    types: list[str]
    typed: dict[str, dict[str, Mark]]  # the ops that take several types
    plain: dict[str, Mark]


def op_map(result: Result) -> OpMap | None:
    marks: dict[tuple[str, str], Mark] = {}
    for case in sorted(result.cases, key=lambda case: not (case.exit_code or case.known)):
        if run := case.provenance and case.verdict and case.provenance.run:
            for op, _, kind in (name.rstrip(")").partition("(") for name in run.ops.get(run.backend, ())):
                marks[op, kind] = "unclear" if case.exit_code or case.known else "sound"
    for culprit in result.culprits:
        own = [pair for pair in marks if pair[0] == culprit.op]
        exact = [pair for pair in own if pair[1] == (culprit.weight_type or "")]
        marks |= dict.fromkeys(exact or own, "wrong")
    ops: dict[str, dict[str, Mark]] = {}
    for (op, kind), mark in sorted(marks.items()):
        ops.setdefault(op, {})[kind] = mark
    typed = {op: kinds for op, kinds in ops.items() if set(kinds) - {"", "f32"}}
    order: list[Mark] = ["wrong", "sound", "unclear"]
    plain = {op: min(kinds.values(), key=order.index) for op, kinds in ops.items() if op not in typed}
    return OpMap(sorted({kind for kinds in typed.values() for kind in kinds}), typed, plain) if ops else None
