"""Compares runs that may differ in noise. The tested engine widens the limits only as far as is trusted."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from pplreg.checks.auditing import vouches
from pplreg.checks.calibration import calibrate, sound_floor
from pplreg.checks.trial import Trial
from pplreg.core.findings import Calibrated, Compared, Finding, Twin
from pplreg.core.records import NoiseFloor
from pplreg.core.runs import Role, RunRequest
from pplreg.judge import floor as floors


def trusted_floor(trial: Trial, twin: Twin) -> NoiseFloor | None:
    """The floor of the case and this twin, on code that the change has not touched."""
    lookup = trial.lookup
    if not lookup.baseline:
        return lookup.absence.floor if lookup.absence else None
    floor = sound_floor(calibrate(trial.against)) if trial.against else lookup.baseline.floor
    return (
        floors.widest(floor, lookup.cpu_floor) if floor and lookup.cpu_floor and twin.kind == "cpu" else floor
    )


def _highest_trusted(trial: Trial, trusted: NoiseFloor | None) -> Iterator[float]:
    """Figures up to which a floor is believed, the cheapest first."""
    prepared, model = trial.prepared, trial.prepared.model
    yield floors.highest_beside(trusted)
    rounds = prepared.engine.inventory.rounds(prepared.engine.backend)
    if trusted and trial.lookup.cross_platform:
        yield trusted.scatter * floors.coarsening(rounds, model.facts.tensor_types)
    if declared := prepared.case.tolerance.floor:
        yield declared
        return
    usual = floors.usual(None, model.facts.tensor_types, prepared.case.settings, model.heavy_tails)
    bundled = trial.is_bundled(prepared.role)
    if bundled and prepared.engine.backend == "cpu":  # it cannot vouch for itself
        yield from () if trusted else (usual,)
        return
    # A baseline from BLAS or Metal says nothing of the noise of 8-bit activations. The bundled engine does.
    control = replace(prepared.request(backend="cpu"), role=prepared.role if bundled else Role.BUNDLED)
    floor = sound_floor(calibrate(trial, control)) if prepared.suits_a_cpu else None
    yield floors.highest_beside(floor) if floor else usual


def compare_widening(
    trial: Trial,
    compare: Callable[[NoiseFloor], Compared],
    trusted: NoiseFloor | None,
    sides: Mapping[RunRequest, Twin | None],
    start_from_trusted: bool = True,
) -> tuple[Compared | None, list[Finding]]:
    """Each side's floor is measured only if it could matter. The findings are those of measuring them."""
    floor = trusted if start_from_trusted else None
    compared = compare(floor) if floor else None
    if compared and not compared.failed:
        return compared, []
    findings: list[Finding] = []
    for request, twin in sides.items():
        findings.append(found := replace(calibrate(trial, request), twin=twin))
        if not isinstance(found, Calibrated) or found.floor is None:
            return None, findings
        floor = floors.widest(floor, found.floor) if floor else found.floor
        if not (compared := compare(floor)).failed:
            break
    assert compared is not None and floor is not None
    if compared.failed:
        return compared, findings
    highest = 0.0
    for figure in _highest_trusted(trial, trusted):
        highest = max(highest, figure)
        if not (compared := compare(floors.bounded(floor, highest, trusted))).failed:
            return compared, findings
    if not trusted and all(vouches(trial, request) for request in sides):
        return compare(floor), findings
    return replace(compared, untrusted_floor=floor.scatter), findings
