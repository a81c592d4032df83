"""The case runs to its end, and its logits are finite."""

from pplreg.checks.prepared import PreparedCase
from pplreg.checks.trial import Trial
from pplreg.core.baseline import Baseline
from pplreg.core.findings import Finding, Interrupted, Scored
from pplreg.core.runs import Run, RunFailure
from pplreg.inputs.models import short_name
from pplreg.judge.coverage import traits_of


def scored(prepared: PreparedCase, run: Run, baseline: Baseline | None = None) -> Scored:
    case, provenance = prepared.case, prepared.provenance(run.info)
    return Scored(
        run.trace,
        prepared.corpus,
        prepared.corpus_source,
        prepared.identity,
        provenance,
        run.tokens_per_second,
        traits_of(short_name(case.model), case.settings, provenance) if run.info.ops else (),
        baseline.trace if baseline else None,
        baseline,
    )


def check(trial: Trial) -> list[Finding]:
    if isinstance(trial.outcome, RunFailure):
        return [Interrupted(trial.outcome)]
    return [scored(trial.prepared, trial.run, trial.lookup.baseline)]
