"""How every report words its figures."""

import unicodedata
from collections import Counter
from collections.abc import Sequence

from pplreg.core.divergence import Divergence
from pplreg.core.result import CaseResult, Culprit, Result, Rung, Verdict
from pplreg.report import changed_code, speeds

RUNG_COLUMNS = (
    "rank",
    "model",
    "file",
    "host",
    "device",
    "perplexity",
    "change (95%)",
    "KL",
    "same top",
)


DIVERGENCE_COLUMNS = (
    *("model", "perplexity ratio", "KL mean", "KL median", "KL 99%", "KL 99.9%", "KL max"),
    *("Δp mean", "Δp RMS", "same top"),
)
DIVERGENCE_LEGEND = "KL is in nats. Δp is the change in the probability of the true token."
_COUNTED = {"known": "known to fail on this engine", "inherited": "inherited from the reference"}


def printable(text: str) -> str:
    """Control characters as escapes, so that no text can steer a terminal or a log."""
    return "".join(
        repr(char)[1:-1]
        if unicodedata.category(char) in ("Cc", "Cs", "Zl", "Zp") or char in "\ufffe\uffff"
        else char
        for char in text
    )


def number(value: float | None, layout: str = ".4f") -> str:
    if value is None:
        return "-"
    return f"{value:.3e}" if abs(value) >= 1e7 else f"{value:{layout}}"


def change(fraction: float | None) -> str:
    if fraction is None:
        return "-"
    return "0" if fraction == 0 else f"{number(100 * fraction, '+.3f' if abs(fraction) < 0.1 else '+,.1f')}%"


def size(count: int | None) -> str:
    return (
        "-"
        if count is None
        else f"{count / 1e9:.2f} GB"
        if count >= 1e9
        else f"{count / 1e6:.{int(count < 1e7)}f} MB"
    )


def fails_as_known(case: CaseResult) -> bool:
    return bool(case.known and case.verdict and case.verdict.exit_code)


def excuse(case: CaseResult) -> str:
    return "inherited" if case.inherited else "known"


def status(case: CaseResult) -> str:
    """The verdict, or what `refresh` makes of the baseline."""
    if case.known and not case.update:
        word = excuse(case)
        return f"{word} ({case.verdict})" if fails_as_known(case) else f"{case.verdict} ({word} failure)"
    if case.update == "changed" and case.verdict:
        return f"changed ({case.verdict})"
    return case.update or case.verdict or "-"


def heading(result: Result) -> str:
    parts = [
        f"engine {result.engine}" if result.engine else "",
        f"against {result.against}" if result.against else "",
    ]
    return " ".join(filter(None, [*parts, f"on {result.platform}" if result.platform else ""]))


def share_run(result: Result) -> str:
    return f"{len(result.cases)} of {result.suite_size or len(result.planned)} cases"


def tally(result: Result) -> str:
    """The outcome, and how many cases had each verdict."""
    outcome = {0: "PASS", 1: "FAIL", 125: "NOT MEASURED"}[result.exit_code]
    counts: Counter[str] = Counter(
        case.update or (excuse(case) if fails_as_known(case) else None) or case.verdict or "scored"
        for case in result.cases
    )
    ran = (verdict for verdict in reversed(Verdict) if verdict is not Verdict.SKIPPED)
    order = [*ran, "inherited", "known", "new", "changed", "unchanged", "scored", Verdict.SKIPPED]
    beside = Counter(excuse(c) for c in result.cases if c.known and (c.update or not fails_as_known(c)))
    told = ", ".join(f"{counts[name]} {_COUNTED.get(name, name)}" for name in order if counts[name])
    if beside:
        told += f" ({', '.join(f'{count} with {word} failures' for word, count in beside.items())})"
    if result.exploration:
        told = f"{told or 'no finding'} in {changed_code.counted(result.exploration.judged, 'drawn case')}"
    itself = result.engine and result.against and result.engine.libraries == result.against.libraries
    parts = (
        told,
        result.partial and f"partial ({', '.join(result.partial)}): {share_run(result)}",
        itself and "both sides are the same build",
        changed_code.summary(result.changes),
        result.speeds and speeds.summary(result.speeds),
    )
    if result.speeds and not result.cases and all(speed.least is None for speed in result.speeds):
        outcome = "MEASURED"  # it has nothing to pass
    return f"{outcome}: {'; '.join(part for part in parts if isinstance(part, str) and part)}"


def shape(sizes: Sequence[int]) -> str:
    return " x ".join(map(str, sizes))


def culprit_title(culprit: Culprit) -> str:
    details = (
        culprit.tensor and f"tensor {culprit.tensor}",
        culprit.layer is not None and f"layer {culprit.layer}",
        culprit.weight_type and f"{culprit.weight_type} weights",
        culprit.shape and f"shape {shape(culprit.shape)}",
    )
    told = ", ".join(each for each in details if isinstance(each, str) and each)
    return f"{culprit.op} on {culprit.backend}" + f" ({told})" * bool(told)


def culprit_details(culprit: Culprit) -> str:
    parts = [culprit.finding]
    if culprit.times_rounding:
        parts.append(
            f"up to {culprit.times_rounding:,.{0 if culprit.times_rounding > 10 else 1}f} times what "
            "rounding explains"
        )
    if culprit.rows and culprit.columns:
        parts.append("rows {}-{}, columns {}-{}".format(*culprit.rows, *culprit.columns))
    if len(culprit.layers) > 1:
        parts.append(
            f"wrong in {len(culprit.layers)} layers, from {culprit.layers[0]} to {culprit.layers[-1]}"
        )
    return "; ".join(parts)


def tensor_types(counts: dict[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in sorted(counts.items(), key=lambda item: -item[1]))


def rung_cells(rung: Rung) -> list[str]:
    """In the order of RUNG_COLUMNS."""
    interval = rung.change_interval
    margin = f" ±{number(50 * (interval[1] - interval[0]), '.3f')}" if interval else ""
    return [
        str(rung.rank or "broken"),
        rung.type,
        *(size(count) for count in (rung.file_bytes, rung.host_bytes, rung.device_bytes)),
        number(rung.ppl),
        "reference" if rung.reference else change(rung.change) + margin,
        "-" if rung.reference else number(rung.kl_divergence, ".3g"),
        "-" if rung.reference else number(rung.top_token_agreement, ".1%"),
    ]


def divergence_cells(found: Divergence) -> list[str]:
    kl, moved = found.kl, found.probability_change
    return [
        found.name,
        number(found.ppl_ratio, ".5f"),
        *(number(value, ".3g") for value in (kl.mean, kl.median, kl.p99, kl.p999, kl.max)),
        *(f"{moved.mean:+.3%}", f"{moved.rms:.3%}", f"{found.same_top:.2%}"),
    ]
