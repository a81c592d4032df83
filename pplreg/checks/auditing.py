"""Has some ops of a run computed again exactly, and tells which are wrong."""

from collections.abc import Sequence
from dataclasses import replace

from pplreg.checks.trial import Trial
from pplreg.core.audit import LISTING, THOROUGH, Reading, Sample
from pplreg.core.findings import Audited, Finding, Interrupted, NotAudited, WrongOp
from pplreg.core.runs import AuditRequest, Role, RunFailure, RunRequest, Tokens
from pplreg.engine.age import is_older
from pplreg.inputs.identity import stored_tensors

_SHORT, _TILE = 64, 16  # tokens
_DEAR = 1e10  # parameters times tokens: about a second on one core


def _shortened(request: RunRequest) -> RunRequest:
    """The same steps and sequences over fewer tokens. A chunk that filled no tile still does not."""
    settings = request.job.settings
    size = _SHORT + settings.ctx_size % _TILE
    if settings.ctx_size <= size or (settings.step or 0) > size // 2:
        return request
    last_steps = size - 3 * settings.step if settings.step and not settings.ramp else 0
    settings = replace(
        settings,
        ctx_size=size,
        batch_size=min(settings.batch_size, size * settings.sequences),
        score_from=max(size // 2, last_steps),
    )
    tokens = Tokens.of(request.tokens.ids[:, :size].copy())
    return replace(request, job=replace(request.job, settings=settings), tokens=tokens)


def audit_request(request: RunRequest, sample: Sample) -> AuditRequest:
    request = replace(request, batches=request.batches[:1], census=False, nudge=None)
    work = request.model.parameters * len(request.batches[0]) * request.job.settings.ctx_size
    if request.job.backend == "cpu" and work > _DEAR and not (sample.effort > 1 and request.model.small):
        request = _shortened(request)
    elif not request.model.small and sample.effort == 1:  # the GPU is quick, but its tensors are large
        request = _shortened(replace(request, batches=(request.batches[0][:1],)))
    return AuditRequest(request, sample, stored_tensors(request.job.model))


def _laid_out_otherwise(trial: Trial, request: RunRequest, suspects: list[Reading]) -> set[str]:
    """The references follow the bundled engine. Another may mean something else by an op's parameters."""
    nodes = [node for reading in suspects for node in reading.nodes]
    if not nodes or trial.is_bundled(request.role):
        return set()
    settings = replace(request.job.settings, split_mode="none", override_tensor=None, cpu_moe=False)
    theirs = replace(request, role=Role.BUNDLED, job=replace(request.job, settings=settings, backend="cpu"))
    known: set[str] = set()
    # A few parameters follow the count of tokens, so a short listing, though cheaper, may not do.
    for each in dict.fromkeys([_shortened(theirs), *[theirs] * trial.prepared.suits_a_cpu]):
        listing = trial.executor.audit(AuditRequest(each, LISTING, {}))
        known.update(() if isinstance(listing, RunFailure) else listing.layouts)
        # An op without parameters is plain, unless it has gained some since.
        ops = {layout.partition(" ")[0] for layout in known}
        if not (foreign := {node.layout for node in nodes if node.has_parameters or node.op in ops} - known):
            break
    return foreign


def audit(trial: Trial, request: RunRequest, sample: Sample) -> list[Finding]:
    """The audit itself, and then each kind of op that is beyond its limits."""
    if request.job.settings.split_mode == "tensor":
        return [NotAudited()]
    found = trial.executor.audit(asked := audit_request(request, sample))
    if isinstance(found, RunFailure):
        return [Interrupted(found, check="ops")]
    slack = trial.prepared.case.tolerance.ops or 1
    suspects = [reading for reading in found.readings if reading.deviation.excess > slack]
    foreign = _laid_out_otherwise(trial, asked.run, suspects)
    groups: dict[tuple[str, bool], list[Reading]] = {}
    for each in suspects:
        groups.setdefault((each.group, any(node.layout in foreign for node in each.nodes)), []).append(each)
    older = bool(foreign) and is_older(
        trial.executor.engines(request.role), trial.executor.engines(Role.BUNDLED).info
    )
    wrong = [WrongOp(readings, sample, odd, odd and older) for (_, odd), readings in groups.items()]
    if older and not (trial.against or trial.calibrate or request.role is Role.AGAINST):
        # The references follow a later layout, and there is no other engine to ask.
        doubted = {node.op for each in suspects for node in each.nodes if node.layout in foreign}
        return [Audited(found, sorted({*found.unjudged, *doubted})), *(w for w in wrong if not w.foreign)]
    return [Audited(found, found.unjudged), *wrong]


def sound(findings: Sequence[Finding]) -> Audited | None:
    """The audit, if it found nothing."""
    return findings[0] if len(findings) == 1 and isinstance(findings[0], Audited) else None


def vouches(trial: Trial, request: RunRequest) -> bool:
    """Whether every op of the run is sound, so that its noise is the model's own."""
    found = sound(audit(trial, request, THOROUGH))
    return found is not None and not found.unjudged
