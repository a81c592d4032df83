"""Reruns a case's batches in another process, and demands the same bits."""

from pplreg.commands.lab import Lab, Subject
from pplreg.core.result import CaseResult, Reruns, Verdict
from pplreg.core.trace import Trace
from pplreg.engine.runner import Engine
from pplreg.judge import reruns as judge

_SHARES_MEMORY_BYTES = 2 << 30  # a larger model is not kept in two processes at once


def make_room(subject: Subject, other: Engine) -> None:
    if subject.model.facts.file_bytes > _SHARES_MEMORY_BYTES:
        other.restart()


def too_variable(subject: Subject, reruns: Reruns, result: CaseResult) -> bool:
    allowed = subject.case.tolerance.variance
    if reruns.differing and allowed and reruns.scatter is not None and reruns.scatter <= allowed:
        result.warnings.append(f"reruns scatter by {reruns.scatter:.2g} nats; the case allows {allowed:g}")
        return False
    return reruns.differing > 0


def rerun(lab: Lab, subject: Subject, trace: Trace, baseline: Trace | None, result: CaseResult) -> None:
    """Every batch that is not the baseline's very bits, or else the last, which had the most before it."""
    batches = [
        batch
        for batch in subject.batches
        if baseline is None or any(trace.digests[chunk] != baseline.digests[chunk] for chunk in batch)
    ] or subject.batches[-1:]
    make_room(subject, lab.engine)
    again = lab.second_process.score(subject.job, subject.tokens, batches).trace
    make_room(subject, lab.second_process)
    chunks, threads = [chunk for batch in batches for chunk in batch], subject.job.settings.threads or 1
    passes = [judge.Pass(trace.select(chunks), 0, threads), judge.Pass(again, 1, threads)]
    result.reruns = judge.summarize(passes, chunks)
    if again.first_nonfinite():
        result.verdict = Verdict.NONFINITE
        result.evidence.append("a rerun of the same input gave a NaN or an infinity")
    elif too_variable(subject, result.reruns, result):
        result.verdict = Verdict.NONDETERMINISTIC
        result.evidence.append(
            f"a rerun of the same input in another process gave other bits, from position "
            f"{result.reruns.first_position} of chunk {result.reruns.first_chunk}, "
            f"with a scatter of {result.reruns.scatter:.2g} nats"
        )
