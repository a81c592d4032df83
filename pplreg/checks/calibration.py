"""The case's noise floor can be measured, and is low enough to be rounding."""

from dataclasses import replace

from pplreg.checks.auditing import vouches
from pplreg.checks.trial import Trial
from pplreg.core.findings import Calibrated, Finding, Interrupted, Kind, NotApplicable
from pplreg.core.records import NoiseFloor
from pplreg.core.runs import RunFailure, RunRequest
from pplreg.core.trace import Trace
from pplreg.judge import floor as floors


def calibrate(trial: Trial, request: RunRequest | None = None) -> Calibrated | Interrupted:
    """Of the case's own run, unless another is named."""
    request, model = request or trial.prepared.request(), trial.prepared.model
    types, settings = model.facts.tensor_types, request.job.settings
    nudges = floors.nudges(
        trial.prepared.engine.inventory.rounds(request.job.backend), types, settings, model.heavy_tails
    )
    nudged = [replace(request, nudge=nudge, census=False) for nudge in nudges]
    traces: list[Trace] = []
    for each in (request, *nudged):
        if isinstance(run := trial.executor.run(each), RunFailure):
            return Interrupted(run, check="floor")
        traces.append(run.trace)
    platform = trial.prepared.engine.platform_of(request.job.backend)
    ceiling, known = floors.ceiling(platform, types, settings, model.heavy_tails)
    if declared := trial.prepared.case.tolerance.floor:
        ceiling, known = declared, True
    if any(trace.first_nonfinite() for trace in traces):
        return Calibrated(None, ceiling, known, nonfinite=True)
    floor = floors.measure_floor(traces[0], traces[1:], model.heavy_tails)
    in_doubt = floor is not None and floor.scatter > ceiling and not declared
    return Calibrated(floor, ceiling, known, vouched=in_doubt and vouches(trial, request))


def sound_floor(finding: Finding) -> NoiseFloor | None:
    return finding.floor if isinstance(finding, Calibrated) and finding.kind is Kind.NOTHING_WRONG else None


def check(trial: Trial) -> list[Finding]:
    failed_before = any(each.check == "floor" and each.signature for each in trial.lookup.outcomes)
    return [calibrate(trial) if trial.calibrate or failed_before else NotApplicable()]
