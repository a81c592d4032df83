"""Holds the logits of several files, or of two builds, against those of the first."""

import math
import tempfile
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from pplreg.commands.verdicts import interrupted, plain_record
from pplreg.core.case import Case
from pplreg.core.divergence import Divergence, DivergenceLimits
from pplreg.core.errors import PplregError, UsageError
from pplreg.core.findings import Finding, Nonfinite, OverLimit, Scored
from pplreg.core.models import Model
from pplreg.core.result import Command, Result, Rung, finite
from pplreg.core.runs import Job, Role, RunRequest, Tokens, Usage
from pplreg.core.trace import Array, Trace
from pplreg.engine.executor import need_of
from pplreg.engine.supervisor import EngineDied, failure_of
from pplreg.engine.worker import Worker
from pplreg.inputs.models import headers_of, validate_name
from pplreg.inputs.suite import Suite
from pplreg.judge import rungs as judge
from pplreg.report import evidence
from pplreg.runner.prepared import whole_machine_job
from pplreg.runner.runner import Runner
from pplreg.store.files import cache_dir

# Of the reference's logits at a time, or one batch if that is more. A long window spares loading each model
# again, and lets a GPU decode one batch while the last is reduced.
_WINDOW_BYTES = {"short": 1 << 28, "long": 1 << 30}


class BrokenReference(Exception):
    """The first side cannot serve as the reference."""


@dataclass(eq=False)
class Side:
    """One model on one engine, with what it has given so far."""

    name: str  # of its case
    rung: Rung
    case: Case
    model: Model | None = None
    role: Role = Role.TESTED
    findings: list[Finding] = field(default_factory=list)
    windows: list[tuple[Trace, Usage, Array]] = field(default_factory=list)  # with each token's divergence
    divergence: Divergence | None = None

    @property
    def trace(self) -> Trace:
        return Trace.join([trace for trace, _, _ in self.windows])

    def fail(self, error: PplregError) -> None:
        self.findings, self.rung.problem = [interrupted(error)], evidence.failure(failure_of(error))

    def conclude(self, reference: Trace) -> None:
        assert self.model is not None
        rung, trace, usages = self.rung, self.trace, [usage for _, usage, _ in self.windows]
        self.findings = [Scored(trace, baseline_trace=None if rung.reference else reference)]
        rung.tensor_types, rung.file_bytes = self.model.facts.tensor_types, self.model.facts.file_bytes
        rung.host_bytes, rung.device_bytes = usages[0].host_bytes, usages[0].device_bytes
        rung.tokens_per_second = max(u.tokens / u.decode_seconds for u in usages)  # the least disturbed
        rung.ppl, kl = finite(trace.ppl), np.concatenate([each for _, _, each in self.windows])
        judge.fill(rung, reference, trace, kl)
        if rung.kl_divergence is None and not trace.first_nonfinite():
            self.findings.append(Nonfinite("divergence"))
        if not rung.reference and rung.kl_divergence is not None:
            self.divergence = judge.divergence(rung, reference, trace, kl)


def _overlaps(runner: Runner) -> bool:
    """A GPU can decode the reference's next window while the host compares the last one."""
    return bool(runner.engines.tested.gpus)


class _Exchange:
    """The reference's logits pass through a scratch file, a window of chunks at a time."""

    def __init__(self, runner: Runner, case: Case, sides: Sequence[Side], tokens: Array) -> None:
        self._runner, self._case, self._sides, self._tokens = runner, case, sides, tokens
        self._workers: dict[Side, Worker] = {}
        pool = runner.begin(jobs=len(sides) if _overlaps(runner) else 1).pool
        requests = (
            RunRequest(side.role, self._job(side), Tokens.of(tokens), (), side.model.facts)
            for side in sides
            if side.model
        )
        self._stay_loaded = pool.has_memory([need_of(each, runner.engines(each.role)) for each in requests])
        self._overlap = self._stay_loaded and _overlaps(runner)

    def _job(self, side: Side) -> Job:
        assert side.model is not None
        return whole_machine_job(self._runner.engines(side.role), side.model, self._case)

    def _score(self, side: Side, chunks: range, logits: Path) -> None:
        job = self._job(side)
        try:
            if side not in self._workers:
                self._workers[side] = self._runner.executor.process(self._runner.engines(side.role), job)
                self._workers[side].open(job, compared=True)
            elif len(side.windows) == 1:  # its memory has been measured
                self._workers[side].call("add_context")
            tokens = self._tokens[chunks.start : chunks.stop]
            trace, (usage, divergence) = self._workers[side].collect(
                job.settings.batches(len(tokens)), "exchange_logits", tokens, logits, side.rung.reference
            )
            side.windows.append((trace, usage, divergence))
        except EngineDied as death:
            death.chunks = death.chunks and chunks[death.chunks.start : death.chunks.stop]
            side.fail(death)
        except PplregError as error:
            side.fail(error)
        if (side.rung.problem or not self._stay_loaded) and side in self._workers:
            self._workers.pop(side).close()
        if side.rung.reference and (side.rung.problem or side.windows[-1][0].first_nonfinite()):
            raise BrokenReference

    def _close(self) -> None:
        for worker in (workers := list(self._workers.values())):
            worker.kill()  # a GPU's driver takes a while to let go of each
        for worker in workers:
            worker.close()

    def run(self) -> None:
        (reference, *others), settings = self._sides, self._case.settings
        assert reference.model is not None
        row_bytes = 4 * (reference.model.facts.vocabulary + 1)  # with its largest logit
        chunk_bytes = row_bytes * (settings.ctx_size - settings.first_scored)
        most = _WINDOW_BYTES["short" if self._stay_loaded and not self._overlap else "long"]
        size = max(1, most // chunk_bytes // settings.sequences) * settings.sequences
        chunks = range(len(self._tokens))
        windows = [chunks[start : start + size] for start in chunks[::size]]
        with ExitStack() as stack:
            ahead = stack.enter_context(ThreadPoolExecutor(1))
            stack.callback(self._close)

            def scratch() -> Path:
                return Path(stack.enter_context(closing(_scratch_file(len(windows[0]) * chunk_bytes))).name)

            files = [scratch()]
            begun: Future[None] | None = ahead.submit(self._score, reference, windows[0], files[0])
            if self._overlap and len(windows) > 1:
                files.append(scratch())  # while the reference loads
            paths = [files[number % len(files)] for number in range(len(windows))]
            for number, window in enumerate(windows):
                self._runner.progress.tick(f"chunks {window.start + 1}-{window.stop} of {len(chunks)}")
                if begun:
                    begun.result()
                    begun = None
                else:
                    self._score(reference, window, paths[number])
                # Not in the first window, where each side measures the device's memory by itself.
                if self._overlap and 0 < number < len(windows) - 1:
                    begun = ahead.submit(self._score, reference, windows[number + 1], paths[number + 1])
                for side in (side for side in others if not side.rung.problem):
                    self._score(side, window, paths[number])


def _scratch_file(size: int) -> "tempfile._TemporaryFileWrapper[bytes]":
    """It is written out, since a full disk would otherwise kill the process that maps it."""
    file, block = tempfile.NamedTemporaryFile(dir=cache_dir("scratch")), bytes(1 << 20)  # noqa: SIM115
    file.writelines(block for _ in range(math.ceil(size / len(block))))
    file.flush()
    return file


def measure(runner: Runner, case: Case, sides: Sequence[Side], most_chunks: int | None) -> None:
    """Against the first side, whose tokens they all get."""
    reference, settings = sides[0], case.settings
    assert reference.model is not None
    reference.rung.reference, corpus = True, runner.prepare.corpus(case)
    engine = runner.engines(reference.role)
    tokens = runner.prepare.chunks(engine, reference.model, corpus, settings, settings.chunks or most_chunks)
    if len(tokens) < (settings.chunks or 0):
        runner.note(f"the corpus fills only {len(tokens)} of the {settings.chunks} chunks asked for")
    try:
        _Exchange(runner, case, sides, tokens).run()
    except BrokenReference:
        reference.rung.reference = False
        if not reference.rung.problem:
            reference.conclude(reference.trace)
        for side in sides:
            side.windows = []
        raise
    exact = reference.trace
    for side in (side for side in sides if not side.rung.problem):
        side.conclude(exact)


def result_of(runner: Runner, command: Command, suite: Suite, sides: Sequence[Side]) -> Result:
    judge.rank(rungs := [side.rung for side in sides])
    return Result(
        command=command,
        suite=suite.name,
        **runner.described(),
        notes=runner.notes,
        cases=[plain_record(side.name, *side.findings, case=side.case) for side in sides],
        rungs=rungs,
        divergences=[side.divergence for side in sides if side.divergence],
    )


def _vocabulary(model: Model) -> tuple[int, bytes | None]:
    return model.facts.vocabulary, headers_of(model)[0].encoded.get("tokenizer.ggml.tokens")


def _files(runner: Runner, case: Case, names: Sequence[str]) -> list[Side]:
    labels, sides = [name.rstrip("/").rpartition("/")[2] for name in names], []
    for number, (name, short) in enumerate(zip(names, labels, strict=True), 1):
        label = short + f" ({number})" * (labels.count(short) > 1)
        own = case.model_copy(update={"id": label[:120].strip(), "model": name})
        sides.append(Side(label, Rung(type=label), own, runner.prepare.model(own)))
    first, *others = (_vocabulary(side.model) for side in sides if side.model)
    if stranger := next((side for side, own in zip(sides[1:], others, strict=True) if own != first), None):
        raise PplregError(
            f"{stranger.name} has another vocabulary than {sides[0].name}, so their predictions cannot be "
            "compared. Name files of one model, or use `pplreg score` on each."
        )
    return sides


def _builds(runner: Runner, case: Case) -> list[Side]:
    runner.engines.refuse_one_engine_twice()
    names = {Role.AGAINST: "the reference build", Role.TESTED: "the tested build"}
    return [
        Side(name, Rung(type=name), case, runner.prepare.model(case), role) for role, name in names.items()
    ]


def compare(runner: Runner, suite: Suite, others: Sequence[str], limits: DivergenceLimits) -> Result:
    (case,) = runner.options.cases(suite)
    if bool(others) == bool(runner.options.against):
        raise UsageError(
            "compare takes either several models, or one model and --against. Give one of these."
        )
    for name in others:
        validate_name(name)
    if (engine := runner.engines.tested).may_use_gpu:  # its driver takes a second or two in each process
        engine.start_early(on_cpu=False, count=len(others))
    runner.confirm_backend()
    sides = _files(runner, case, [case.model, *others]) if others else _builds(runner, case)
    try:
        measure(runner, case, sides, None)
    except BrokenReference:
        for side in sides[1:]:
            side.fail(PplregError(f"{sides[0].name} cannot serve as the reference. Name a sound one first."))
    for side in sides:
        side.findings += (
            [OverLimit(*each) for each in limits.exceeded(side.divergence)] if side.divergence else []
        )
    return result_of(runner, "compare", suite, sides)
