"""What an audit found, in words."""

from collections.abc import Sequence

from pplreg.core.findings import Audited, Finding, NotAudited
from pplreg.core.result import Culprit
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


def _group(name: str) -> str:
    return name.partition(" ")[0] if "(" in name else name


def culprits_of(findings: Sequence[Finding]) -> list[Culprit]:
    audits = [finding for finding in findings if isinstance(finding, Audited)]
    wrong = culprits.of_readings([reading for each in audits for reading in each.wrong])
    grown = [culprits.of_growth(growth) for each in audits for growth in each.grown]
    return culprits.merged([*wrong, *grown])


def evidence(finding: Audited) -> list[str]:
    side = f"with {finding.twin.twin_side}, " if finding.twin else ""
    named = culprits_of([finding])
    more = [f"and {len(named) - _MOST_NAMED} more ops"] if len(named) > _MOST_NAMED else []
    return [f"{side}{figures.culprit_title(each)}: {each.finding}" for each in named[:_MOST_NAMED]] + more


def soundness(finding: Audited) -> str:
    return f"its ops are sound: {finding.audit.nodes} sampled nodes agree with exact arithmetic"


def more_exact(finding: Audited) -> str:
    group, (then, now) = max(finding.more_exact.items(), key=lambda item: item[1][0] - item[1][1])
    return f"the error of {_group(group)} fell from {then:.1g} to {now:.1g} of its size"


def notes(finding: Audited | NotAudited) -> list[str]:
    if isinstance(finding, NotAudited):
        return [f"some ops were not compared with exact arithmetic: {finding.cause}"] * finding.by_design
    return [
        *(
            f"{op} has no exact reference that fits this engine, so only the logits judge it"
            for op in finding.unjudged
        ),
        *(
            f"{_group(group)} rounds in another sound way: it takes {_method(now)}, and took {_method(then)}"
            for group, (then, now) in finding.new_methods.items()
        ),
    ]
