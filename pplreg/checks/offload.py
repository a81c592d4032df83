"""The GPU does the work that it is being tested for."""

from pplreg.checks.trial import Trial
from pplreg.core import offload
from pplreg.core.findings import Finding, Offloaded


def check(trial: Trial) -> list[Finding]:
    now, lookup = trial.run.info, trial.lookup
    before = lookup.baseline.provenance.run if lookup.baseline and not lookup.cross_platform else now
    placed_by_case = trial.prepared.case.settings.overrides
    unasked = [] if placed_by_case else offload.heavy_ops_on_cpu(now)
    return [Offloaded(offload.left_on_cpu(now), unasked, offload.newly_on_cpu(before, now))]
