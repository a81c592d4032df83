"""A third opinion: the case's own weights as float32, on the CPU of the bundled engine."""

from collections.abc import Sequence
from dataclasses import replace

from pplreg.checks.trial import Trial
from pplreg.core.errors import PplregError
from pplreg.core.findings import Control
from pplreg.core.models import SMALL_MODEL_PARAMETERS
from pplreg.core.records import NoiseFloor
from pplreg.core.runs import Role, RunFailure, Tokens
from pplreg.core.settings import Settings
from pplreg.core.trace import Trace
from pplreg.judge.compare import Limits, compare, scatter_between


def _control(trial: Trial, chunks: Sequence[int]) -> Trace | Control:
    """Quantized weights keep their values. Flash attention would round the cache to half precision."""
    prepared, own = trial.prepared, trial.prepared.case.settings
    if not prepared.model.facts.small:
        return Control(error=f"the model has over {SMALL_MODEL_PARAMETERS / 1e9:g} billion parameters")
    if prepared.case.gpu_memory:
        return Control(error="the case is too large for a CPU")
    if prepared.model.facts.may_fall_back_to_dense and trial.run.info.flash_attn:
        return Control(error="without flash attention, this architecture computes something else")
    plain = Settings(own.ctx_size, own.ctx_size, score_from=own.score_from, threads=own.threads)
    of_the_model = ("rope_scaling", "rope_scale", "rope_freq_base", "yarn_orig_ctx", "override_kv")
    plain = replace(plain, **{name: getattr(own, name) for name in of_the_model})
    plain = replace(plain, flash_attn="off", cache_type_k="f32", cache_type_v="f32")
    try:
        model = trial.models.quantized(prepared.model, "F32")
    except (PplregError, OSError) as error:
        return Control(error=str(error))
    tokens = Tokens.of(prepared.tokens.ids[list(chunks)])
    request = replace(prepared, model=model, tokens=tokens, role=Role.BUNDLED).request(plain, "cpu")
    run = trial.executor.run(replace(request, job=replace(request.job, env=())))
    if isinstance(run, RunFailure):
        return Control(error=run.cause if run.kind in ("error", "unsupported") else f"its engine {run.cause}")
    return Control(error="it is not finite itself") if run.trace.first_nonfinite() else run.trace


def before_and_after(trial: Trial, baseline: Trace, chunk: int | None = None) -> Control:
    """Of one chunk, or of all."""
    chunks = range(len(baseline.digests)) if chunk is None else [chunk]
    if isinstance(exact := _control(trial, chunks), Control):
        return exact
    before, after = (scatter_between(trace.select(chunks), exact) for trace in (baseline, trial.run.trace))
    return Control((before, after), chunk=chunk)


def case_and_twin(trial: Trial, twin: Trace, floor: NoiseFloor, limits: Limits) -> Control:
    """Tells a failure of everything from that of one path."""
    if isinstance(exact := _control(trial, range(len(twin.digests))), Control):
        return exact
    own, other = (compare(trace, exact, floor, limits) for trace in (trial.run.trace, twin))
    distances = (float(own.change.distance.mean()), float(other.change.distance.mean()))
    both_should_be = trial.prepared.case.settings.quantized_cache  # for what the cache's type loses
    return Control(distances, both_off=own.failed and other.failed and not both_should_be)
