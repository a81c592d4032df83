"""The case runs to its end, and its logits are finite."""

from pplreg.checks.trial import Trial
from pplreg.core.baseline import Baseline
from pplreg.core.findings import Finding, Inputs, Interrupted, Scored
from pplreg.core.runs import Run, RunFailure
from pplreg.inputs.models import short_name
from pplreg.judge.coverage import traits_of
from pplreg.runner.prepared import PreparedCase


def inputs(prepared: PreparedCase) -> Inputs:
    return Inputs(prepared.corpus, prepared.corpus_source, prepared.identity)


def scored(prepared: PreparedCase, run: Run, baseline: Baseline | None = None) -> Scored:
    case, provenance = prepared.case, prepared.provenance(run.info)
    traits = traits_of(short_name(case.model), case.settings, provenance) if run.info.ops else ()
    before = baseline.trace if baseline else None
    return Scored(run.trace, provenance, run.tokens_per_second, traits, before, baseline)


def own_run(trial: Trial) -> Finding:
    if isinstance(trial.attempt, RunFailure):
        return Interrupted(trial.attempt)
    return scored(trial.prepared, trial.run, trial.lookup.baseline)


def check(trial: Trial) -> list[Finding]:
    return [own_run(trial), inputs(trial.prepared)]
