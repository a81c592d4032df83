"""The engine's variables are those of the baseline. One that turns a kernel off also hides its faults."""

from pplreg.checks.trial import Trial
from pplreg.core.backends import HIDE_GPUS, backend_named
from pplreg.core.case import Case
from pplreg.core.findings import Finding, NotApplicable, Variables
from pplreg.core.runs import RunInfo


def _users_own(run: RunInfo, case: Case) -> dict[str, str]:
    """Without those by which pplreg itself hides the GPUs, or emulates a second one.

    Those that only pick a device are left out too, as the platform already says which one ran.
    """
    emulating = [backend_named(run.backend).emulated_by] if case.requires == "multi-gpu" else []
    ours = HIDE_GPUS if run.backend == "cpu" else emulating
    kept = (name for name in run.env if name not in ours and not name.endswith("_VISIBLE_DEVICES"))
    return {name: run.env[name] for name in kept}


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
