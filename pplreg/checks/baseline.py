"""The case agrees with its baseline."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from pplreg.checks import float32, ops
from pplreg.checks.auditing import sound
from pplreg.checks.trial import Trial
from pplreg.checks.widening import compare_widening
from pplreg.core.baseline import Baseline
from pplreg.core.errors import PplregError
from pplreg.core.findings import Audited, BaselineCompared, Compared, Finding
from pplreg.core.result import WorstToken
from pplreg.judge.compare import OTHER_MACHINE, compare

_WORST_TOKENS, _TOKENS_BEFORE = 5, 12


def _worst_tokens(trial: Trial, baseline: Baseline, compared: Compared) -> list[WorstToken]:
    prepared, trace, distance = trial.prepared, trial.run.trace, compared.change.distance
    worst = [divmod(int(at), distance.shape[1]) for at in np.argsort(-distance, axis=None)[:_WORST_TOKENS]]
    spans = [
        prepared.tokens.ids[chunk, : trace.first_position + index + 2][-_TOKENS_BEFORE - 1 :].tolist()
        for chunk, index in worst
    ]
    texts = [""] * 2 * len(spans)
    with suppress(PplregError):  # the words only illustrate
        texts = prepared.engine.spell(prepared.model.path, [part for s in spans for part in (s[:-1], s[-1:])])
    return [
        WorstToken(
            chunk=chunk + 1,
            position=trace.first_position + index,
            before=before,
            token=token,
            nll=float(trace.nll[chunk, index]),
            baseline_nll=float(baseline.trace.nll[chunk, index]),
            distance=float(distance[chunk, index]),
        )
        for (chunk, index), before, token in zip(worst, texts[::2], texts[1::2], strict=True)
    ]


def _gain_in_accuracy(trial: Trial, baseline: Baseline, compared: Compared, audit: Audited) -> Finding | None:
    """Nearer to exact than the --against engine, in its ops and in its logits."""
    control = float32.before_and_after(trial, baseline.trace) if audit.more_exact else None
    return (
        BaselineCompared(compared, control=control, gain=audit)
        if control and control.moved == "toward"
        else None
    )


def _compare(trial: Trial, baseline: Baseline) -> list[Finding]:
    trace, cross_platform = trial.run.trace, trial.lookup.cross_platform
    same_bits, floor = trace.digests == baseline.trace.digests, baseline.floor
    if floor is None:
        assert same_bits
        return [BaselineCompared(None)]
    compared, findings = None, list[Finding]()
    if not cross_platform:
        compared = compare(baseline.trace, trace, floor, trial.limits())
    audit = sound(ops.beside_baseline(trial)) if compared and compared.failed else None
    if compared and audit and (gain := _gain_in_accuracy(trial, baseline, compared, audit)):
        return [gain]
    if cross_platform or (audit and audit.new_methods):  # this side may simply be the noisier
        under = partial(compare, baseline.trace, trace, limits=trial.limits(OTHER_MACHINE))
        compared, findings = compare_widening(trial, under, floor, {trial.prepared.request(): None})
    if compared is None:
        return findings
    finding = BaselineCompared(compared, cross_platform)
    if compared.failed or not (same_bits or trial.prepared.case.generated):  # random weights know no words
        finding = replace(finding, worst_tokens=_worst_tokens(trial, baseline, compared))
    if compared.failed and trial.diagnose:
        worst = int(compared.change.distance.mean(axis=1).argmax())
        finding = replace(finding, control=float32.before_and_after(trial, baseline.trace, worst))
    return [finding, *findings]


def check(trial: Trial) -> list[Finding]:
    baseline = trial.lookup.baseline
    return [*trial.lookup.findings, *(_compare(trial, baseline) if baseline else ())]
