"""Measures a case's noise floor, and refuses one that is too high to be rounding."""

from pplreg.commands.lab import Subject
from pplreg.core.errors import PplregError
from pplreg.core.records import NoiseFloor
from pplreg.core.trace import Trace
from pplreg.engine.protocol import Job
from pplreg.engine.runner import Engine
from pplreg.judge import floor as floors


class FloorTooHigh(PplregError):
    """A likely fault, which must not become the tolerance."""


def calibrate(engine: Engine, subject: Subject, job: Job, trace: Trace, warnings: list[str]) -> NoiseFloor:
    """`trace` is what `job`, the subject's own or a twin's, gave unperturbed."""
    model = subject.model
    types = model.facts.tensor_types
    perturbed = [
        engine.score(job, subject.tokens, probe_ids=trace.top_ids, nudge=nudge).trace
        for nudge in floors.nudges(types, job.settings, model.heavy_tails)
    ]
    if any(other.first_nonfinite() for other in perturbed):
        raise FloorTooHigh(
            "a harmless change to the input gave a NaN or an infinity, which is likely a fault"
        )
    floor = floors.measure_floor(trace, perturbed, model.heavy_tails)
    if floor is None:
        raise PplregError(
            "no noise floor can be measured: perturbing the token embeddings changed no bit. "
            "Check that the model's output depends on its input."
        )
    limit, known = floors.ceiling(engine.platform_of(job.backend), types, job.settings, model.heavy_tails)
    if subject.case.tolerance.floor:
        limit, known = subject.case.tolerance.floor, True
    if floor.scatter > limit:
        finding = f"the noise floor is {floor.scatter:.2g} nats, but over {limit:.2g} is likely a fault"
        if known:
            raise FloorTooHigh(
                f"{finding}. If this model is just that noisy, set tolerance.floor for the case."
            )
        warnings.append(f"{finding}; it is accepted, as what is usual on this backend is not known")
    return floor
