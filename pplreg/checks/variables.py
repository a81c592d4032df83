"""The engine's variables are those of the baseline. One that turns a kernel off also hides its faults."""

from pplreg.checks.trial import Trial
from pplreg.core.backends import HIDE_GPUS, backend_named
from pplreg.core.case import Case
from pplreg.core.findings import Finding, NotApplicable, Variables
from pplreg.core.runs import RunInfo


def _users_own(run: RunInfo, case: Case) -> dict[str, str]:
    """Without those by which pplreg itself hides the GPUs, or emulates a second one."""
    emulating = [backend_named(run.backend).emulated_by] if case.requires == "multi-gpu" else []
    ours = HIDE_GPUS if run.backend == "cpu" else emulating
    return {name: value for name, value in run.env.items() if name not in ours}


def check(trial: Trial) -> list[Finding]:
    if not (baseline := trial.lookup.baseline):
        return [NotApplicable()]
    then, now = (_users_own(run, trial.prepared.case) for run in (baseline.provenance.run, trial.run.info))
    pairs = {name: (then.get(name), now.get(name)) for name in sorted(then | now)}
    differing = {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}
    shared = {
        name: now[name] for name in now if name not in differing and name not in trial.prepared.case.env
    }
    matter = any(map(trial.prepared.engine.contents.may_read, differing))
    return [Variables(differing, matter, shared if trial.against else {})]
