"""Compares the precisions of one model with the most precise of them."""

import tempfile
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from pplreg.commands.verdicts import interrupted, plain_record
from pplreg.core.case import Case
from pplreg.core.errors import PplregError, UsageError
from pplreg.core.findings import Finding, NotApplicable, Scored
from pplreg.core.models import Model, weight_type
from pplreg.core.result import Result, Rung, finite
from pplreg.core.runs import Usage
from pplreg.core.trace import Array, Trace
from pplreg.engine.supervisor import EngineDied, failure_of
from pplreg.inputs.suite import Suite
from pplreg.judge import rungs as judge
from pplreg.report import evidence
from pplreg.runner.prepared import whole_machine_job
from pplreg.runner.runner import Runner
from pplreg.store.files import cache_dir

DEFAULT_TYPES = ("F32", "BF16", "F16", "Q8_0", "Q6_K", "Q4_K_M", "Q4_0")
DEFAULT_CHUNKS = 16
_SCRATCH_BYTES = 1 << 30  # of reference logits at a time, or one batch if that is more


class BrokenReference(Exception):
    """The most precise rung cannot serve as the reference."""


@dataclass
class _Climb:
    """What one rung has given so far."""

    rung: Rung
    finding: Finding = field(default_factory=NotApplicable)
    model: Model | None = None
    traces: list[Trace] = field(default_factory=list)
    divergences: list[Array] = field(default_factory=list)
    usages: list[Usage] = field(default_factory=list)

    def fail(self, error: PplregError) -> None:
        self.finding, self.rung.problem = interrupted(error), evidence.failure(failure_of(error))


def _types(names: Sequence[str]) -> list[str]:
    try:
        types = list(dict.fromkeys(weight_type(name) for name in names))
    except ValueError as error:
        raise UsageError(f"--types: {error}") from error
    if len(types) < 2:
        raise UsageError("--types needs at least two types to compare, as in --types F16,Q4_0")
    return types


def _precision(climb: _Climb) -> float:
    """Bits for each weight; half precision keeps three more of a value's than bfloat16."""
    assert climb.model is not None
    facts = climb.model.facts
    return {"F32": 32.0, "F16": 16.0, "BF16": 15.0}.get(climb.rung.type) or min(
        14, 8 * facts.file_bytes / facts.parameters
    )


def _run_window(runner: Runner, case: Case, climb: _Climb, tokens: Array, logits: Path) -> None:
    assert climb.model is not None
    job = whole_machine_job(runner.engines.tested, climb.model, case)
    # A new process, so that the peak memory is this rung's alone.
    with closing(runner.executor.process(runner.engines.tested, job)) as worker:
        worker.open(job, measure_memory=True)
        trace, (usage, divergence) = worker.collect(
            job.settings.batches(len(tokens)), "exchange_logits", tokens, logits, climb.rung.reference
        )
    climb.traces.append(trace)
    climb.usages.append(usage)
    climb.divergences.append(divergence)


def _run(runner: Runner, case: Case, climbs: list[_Climb]) -> None:
    """`climbs` starts with the reference, whose logits are kept for a window of chunks at a time."""
    reference, settings = climbs[0], case.settings
    assert reference.model is not None
    tokens = runner.prepare.chunks(
        runner.engines.tested,
        reference.model,
        runner.prepare.corpus(case),
        settings.ctx_size,
        settings.chunks or DEFAULT_CHUNKS,
    )
    if len(tokens) < (settings.chunks or 0):
        runner.note(f"the corpus fills only {len(tokens)} of the {settings.chunks} chunks asked for")
    batch_bytes = (
        4
        * reference.model.facts.vocabulary
        * settings.sequences
        * (settings.ctx_size - settings.first_scored)
    )
    window = max(1, _SCRATCH_BYTES // batch_bytes) * settings.sequences
    with tempfile.NamedTemporaryFile(dir=cache_dir("scratch")) as logits:
        for start in range(0, len(tokens), window):
            for climb in (climb for climb in climbs if not climb.rung.problem):
                runner.progress.step(
                    f"{climb.rung.type}: chunks {start + 1}-{min(start + window, len(tokens))} of "
                    f"{len(tokens)}"
                )
                try:
                    _run_window(runner, case, climb, tokens[start : start + window], Path(logits.name))
                except EngineDied as death:
                    death.chunks = death.chunks and range(
                        start + death.chunks.start, start + death.chunks.stop
                    )
                    climb.fail(death)
                except PplregError as error:
                    climb.fail(error)
                if reference.rung.problem or reference.traces[-1].first_nonfinite():
                    raise BrokenReference


def _conclude(climb: _Climb, reference: Trace) -> None:
    assert climb.model is not None
    rung, trace, usages = climb.rung, Trace.join(climb.traces), climb.usages
    climb.finding = Scored(trace, baseline_trace=None if rung.reference else reference)
    rung.tensor_types, rung.file_bytes = climb.model.facts.tensor_types, climb.model.facts.file_bytes
    rung.host_bytes = max(usage.host_bytes for usage in usages)
    rung.device_bytes = max(
        (usage.device_bytes for usage in usages if usage.device_bytes is not None), default=None
    )
    rung.tokens_per_second = sum(usage.tokens for usage in usages) / sum(
        usage.decode_seconds for usage in usages
    )
    rung.ppl = finite(trace.ppl)
    judge.fill(rung, reference, trace, np.concatenate(climb.divergences))


def ladder(runner: Runner, suite: Suite, type_names: Sequence[str] | None = None) -> Result:
    (case,) = runner.options.cases(suite)
    climbs = [_Climb(Rung(type=name)) for name in _types(type_names or DEFAULT_TYPES)]
    runner.confirm_backend()
    source = runner.prepare.model(case)
    if narrow := set(source.facts.tensor_types) - {"f32", "f16", "bf16"}:
        runner.note(
            f"the model is already quantized ({', '.join(sorted(narrow))}), "
            "so no rung is more precise than that"
        )
    for climb in climbs:
        try:
            climb.model = runner.models.quantized(source, climb.rung.type, case.id, case.imatrix)
        except PplregError as error:
            climb.fail(error)
    while sound := sorted(
        (climb for climb in climbs if not climb.rung.problem), key=_precision, reverse=True
    ):
        sound[0].rung.reference = True
        try:
            _run(runner, case, sound)
        except BrokenReference:  # start again from the next most precise
            sound[0].rung.reference = False
            if not sound[0].rung.problem:
                _conclude(sound[0], Trace.join(sound[0].traces))
            for climb in sound[1:]:
                climb.traces, climb.usages, climb.divergences = [], [], []
            continue
        for climb in sound:
            if not climb.rung.problem:
                _conclude(climb, Trace.join(sound[0].traces))
        break
    judge.rank(rungs := [climb.rung for climb in climbs])
    return Result(
        command="ladder",
        suite=suite.name,
        platform=runner.engines.tested.platform,
        engine=runner.engines.tested.info,
        notes=runner.notes,
        cases=[plain_record(f"{case.id}-{climb.rung.type.lower()}", climb.finding) for climb in climbs],
        rungs=rungs,
    )
