"""Passes over one input, under the conditions that races need. Every hunt for variance draws on these."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from pplreg.core.errors import PplregError
from pplreg.core.result import Condition
from pplreg.core.runs import Run, RunFailed, RunFailure, RunRequest
from pplreg.engine.protocol import Sighting, Watch
from pplreg.engine.supervisor import failure_of
from pplreg.judge.reruns import Pass, Prelude
from pplreg.search.probe import Probe


@dataclass(frozen=True, kw_only=True)
class Seen(Pass):
    run: Run
    sighting: Sighting = field(default_factory=Sighting)


class Turn(NamedTuple):
    """So many passes in a new process or, for a plain rerun, in any that the pool has."""

    condition: Condition | Literal["in-the-pool"]
    passes: int
    threads: int | None = None
    company: RunRequest | None = None  # what runs beside it, or before it; by default the same


@contextmanager
def _decoding_beside(probe: Probe, request: RunRequest) -> Iterator[None]:
    """Another process keeps the same device busy. What becomes of it is not judged."""
    job = replace(request.job, settings=replace(request.job.settings, threads=1))

    def decode_forever() -> None:
        with suppress(PplregError):
            while True:
                worker.score(request.tokens.ids, request.batches[:1])

    with closing(probe.executor.process(probe.engine, job)) as worker, ThreadPoolExecutor(1) as thread:
        worker.open(job)
        thread.submit(decode_forever)
        probe.patient, patient = True, probe.patient  # the load says nothing of how long a healthy pass takes
        try:
            yield
        finally:
            probe.patient = patient
            worker.kill()


def _in_a_new_process(probe: Probe, turn: Turn, process: int, watch: Watch | None) -> Iterator[Seen]:
    assert turn.condition != "in-the-pool"
    probe.close()
    if turn.threads:
        probe.job = replace(probe.job, settings=replace(probe.job.settings, threads=turn.threads))
    company = turn.company or replace(probe.request, job=probe.job)
    with closing(probe), ExitStack() as beside:
        if turn.condition == "beside-a-process":
            beside.enter_context(_decoding_beside(probe, company))
        elif turn.condition != "alone":
            probe.process().open(replace(company.job, env=probe.job.env))
            probe.process().score(company.tokens.ids, company.batches[:1])
        for index in range(turn.passes):
            prelude: Prelude = "after-other" if index % 4 == 2 else "after-same"
            if turn.condition != "alone" or not index:
                probe.renew_context()
                prelude = "first"
            if prelude == "after-other":
                probe.score(probe.tokens[:, ::-1].copy())
            run, sighting = probe.watched(watch) if watch else (probe.score(), Sighting())
            yield Seen(
                run.trace, process, run.info.threads, prelude, turn.condition, run=run, sighting=sighting
            )


def _in_the_pool(probe: Probe, turn: Turn) -> Iterator[Seen]:
    for repeat in range(1, turn.passes + 1):
        if isinstance(run := probe.executor.run(replace(probe.request, repeat=repeat)), RunFailure):
            raise RunFailed(run)
        yield Seen(run.trace, repeat, run.info.threads, run=run)


def passes(probe: Probe, turns: Iterable[Turn], watch: Watch | None = None) -> Iterator[Seen | RunFailure]:
    """Each is made only when it is asked for. A failure ends its turn, and the next turn goes on."""
    for process, turn in enumerate(turns):
        try:
            pooled = turn.condition == "in-the-pool"
            yield from _in_the_pool(probe, turn) if pooled else _in_a_new_process(probe, turn, process, watch)
        except PplregError as error:
            yield failure_of(error)


def unfailing(found: Iterable[Seen | RunFailure]) -> Iterator[Seen]:
    """For a search that a failure ends."""
    for each in found:
        if isinstance(each, RunFailure):
            raise RunFailed(each)
        yield each
