"""What an audit found, in words."""

from collections.abc import Sequence

from pplreg.core.findings import Audited, Finding, NotAudited
from pplreg.judge import culprits
from pplreg.report import figures

_MOST_NAMED = 2
_METHODS = {
    "unrounded": "unrounded activations",
    "16-bit": "half-precision activations",
    "bfloat16": "bfloat16 activations",
    "16-bit sums": "sums in half precision",
}


def _method(name: str) -> str:
    size, _, sums = name.removeprefix("8-bit/").partition("+")
    return (
        _METHODS.get(name) or f"8-bit activations in blocks of {size}{', with unrounded sums' * bool(sums)}"
    )


def without_batch(name: str) -> str:
    """As MUL_MAT(q4_0) for the group `MUL_MAT(q4_0) many`."""
    return name.partition(" ")[0] if "(" in name else name


def evidence(findings: Sequence[Finding], side: str | None = None) -> list[str]:
    named, lead = culprits.of_findings(findings), f"with {side}, " if side else ""
    more = [f"and {len(named) - _MOST_NAMED} more ops"] if len(named) > _MOST_NAMED else []
    return [f"{lead}{figures.culprit_title(each)}: {each.finding}" for each in named[:_MOST_NAMED]] + more


def soundness(finding: Audited) -> str:
    return f"its ops are sound: {finding.audit.nodes} sampled nodes agree with exact arithmetic"


def more_exact(finding: Audited) -> str:
    group, (then, now) = max(finding.more_exact.items(), key=lambda item: item[1][0] - item[1][1])
    return f"the relative error of {without_batch(group)} fell from {then:.1g} to {now:.1g}"


def notes(finding: Audited | NotAudited) -> list[str]:
    if isinstance(finding, NotAudited):
        return ["no op was compared with exact arithmetic, as a split by tensor divides their operands"]
    return [
        *(
            f"{op} has no exact reference that fits this engine, so only the logits judge it"
            for op in finding.unjudged
        ),
        *(
            f"{without_batch(group)} rounds in another sound way: "
            f"it takes {_method(now)}, and took {_method(then)}"
            for group, (then, now) in finding.new_methods.items()
        ),
    ]
