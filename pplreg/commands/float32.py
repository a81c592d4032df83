"""A third opinion: the case's own weights as float32, on the CPU of the bundled engine."""

from collections.abc import Sequence
from dataclasses import replace

from pplreg.commands.lab import Lab, Subject
from pplreg.core.errors import PplregError
from pplreg.core.settings import Settings
from pplreg.core.trace import Trace
from pplreg.judge.compare import scatter_between

_MOST_PARAMETERS = 1_500_000_000  # 6 GB as float32
_CLEAR_MOVE = 1.1


def reference(lab: Lab, subject: Subject, chunks: Sequence[int], probes: Trace) -> Trace:
    """Quantized weights and caches keep their values, so only the arithmetic differs."""
    if subject.model.facts.parameters > _MOST_PARAMETERS:
        raise PplregError(f"the model has over {_MOST_PARAMETERS / 1e9:g} billion parameters")
    own = subject.job.settings
    plain = Settings(own.ctx_size, own.ctx_size, score_from=own.score_from, threads=own.threads)
    if own.quantized_cache:
        plain = replace(plain, flash_attn="on", cache_type_k=own.cache_type_k, cache_type_v=own.cache_type_v)
    else:
        plain = replace(plain, flash_attn="off", cache_type_k="f32", cache_type_v="f32")
    job = lab.bundled.job(lab.models.quantized(subject.model, "F32").path, plain, {})
    trace = lab.bundled.score(job, subject.tokens[list(chunks)], probe_ids=probes.top_ids).trace
    if trace.first_nonfinite():
        raise PplregError("it is not finite itself")
    return trace


def direction(lab: Lab, subject: Subject, baseline: Trace, trace: Trace, chunk: int) -> str:
    old, new = baseline.select([chunk]), trace.select([chunk])
    try:
        exact = reference(lab, subject, [chunk], old)
    except PplregError as error:
        return f"there is no float32 reference to judge accuracy by: {error}"
    before, after = scatter_between(old, exact), scatter_between(new, exact)
    figures = (
        f"the float32 CPU reference (chunk {chunk + 1}: {before:.2g} nats from it before, {after:.2g} now)"
    )
    if after * _CLEAR_MOVE < before:
        return f"it moved toward {figures}: a gain in accuracy, to accept with `pplreg refresh`"
    return (
        f"it moved {'away from' if after > before * _CLEAR_MOVE else 'neither toward nor away from'} "
        f"{figures}"
    )
