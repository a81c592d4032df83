"""The engine's variables are those of the baseline. One that turns a kernel off also hides its faults."""

from pplreg.checks.trial import Trial
from pplreg.core.backends import HIDE_GPUS, backend_named
from pplreg.core.findings import Avoided, Finding, NotApplicable, Variables
from pplreg.core.runs import RunInfo
from pplreg.inputs.known_faults import avoided
from pplreg.runner.prepared import PreparedCase


def _users_own(run: RunInfo, prepared: PreparedCase) -> dict[str, str]:
    """Without those by which pplreg itself hides the GPUs, emulates a second one, or avoids a fault.

    Those that only pick a device are left out too, as the platform already says which one ran.
    """
    emulating = [backend_named(run.backend).emulated_by] if prepared.case.requires == "multi-gpu" else []
    ours = {*(HIDE_GPUS if run.backend == "cpu" else emulating), *prepared.avoiding(prepared.engine.backend)}
    kept = (name for name in run.env if name not in ours and not name.endswith("_VISIBLE_DEVICES"))
    return {name: run.env[name] for name in kept}


def check(trial: Trial) -> list[Finding]:
    faults = avoided(trial.prepared.case, trial.prepared.engine.platform)
    said: list[Finding] = [Avoided(fault.reason, fault.ended_by) for fault in faults]
    if not (baseline := trial.lookup.baseline):
        return said or [NotApplicable()]
    then, now = (_users_own(run, trial.prepared) for run in (baseline.provenance.run, trial.run.info))
    pairs = {name: (then.get(name), now.get(name)) for name in sorted(then | now)}
    differing = {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}
    shared = {
        name: now[name] for name in now if name not in differing and name not in trial.prepared.case.env
    }
    matter = any(map(trial.prepared.engine.contents.may_read, differing))
    return [Variables(differing, matter, shared if trial.against else {}), *said]
