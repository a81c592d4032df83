"""One perplexity, by llama-perplexity's protocol."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from pplreg.checks.scoring import inputs, scored
from pplreg.commands.verdicts import interrupted, plain_record
from pplreg.core.case import Case
from pplreg.core.errors import PplregError
from pplreg.core.findings import Finding
from pplreg.core.result import Result
from pplreg.core.runs import Run
from pplreg.core.trace import Array, Trace
from pplreg.inputs.suite import Suite
from pplreg.runner.prepared import whole_machine_job
from pplreg.runner.runner import Runner

_OVERLAP_BATCHES = 16  # fewer do not repay a second context
_BYTES_PER_TOKEN = 5  # only to guess, before tokenizing ends, whether the run is long


def _score(runner: Runner, case: Case, on_batch: Callable[[Trace], None] | None) -> list[Finding]:
    engine, prepare, settings = runner.engines.tested, runner.prepare, case.settings
    model, corpus = prepare.model(case), prepare.corpus(case)
    chunks = min(
        settings.chunks or len(corpus.text), len(corpus.text) // _BYTES_PER_TOKEN // settings.ctx_size
    )

    def tokenize() -> Array:
        tokens = prepare.chunks(engine, model, corpus, settings, settings.chunks)
        engine.release_tokenizer()
        return tokens

    beside = ThreadPoolExecutor(1)  # while the model loads
    tokenizing = beside.submit(tokenize)
    beside.shutdown(wait=False)
    job = whole_machine_job(engine, model, case)
    runner.confirm_backend()
    worker = runner.executor.process(engine, job)
    try:
        info = worker.open(job, overlap=chunks >= _OVERLAP_BATCHES * settings.sequences)
    finally:  # a text that cannot be tokenized is the plainer cause
        prepared = prepare.with_tokens(case, tokenizing.result())
    if settings.chunks and len(prepared.tokens) < settings.chunks:
        runner.note(f"the corpus fills only {len(prepared.tokens)} of the {settings.chunks} chunks asked for")
    trace, usage = worker.score(prepared.tokens.ids, prepared.batches, on_batch=on_batch)
    return [scored(prepared, Run(trace, info, usage)), inputs(prepared)]


def score(runner: Runner, suite: Suite, on_batch: Callable[[Trace], None] | None = None) -> Result:
    (case,) = runner.options.cases(suite)
    try:
        findings = _score(runner, case, on_batch)
    except PplregError as error:
        findings = [interrupted(error)]
    record = plain_record(case.id, *findings, case=case)
    return Result(
        command="score",
        suite=suite.name,
        **runner.described() if record.provenance or record.definition else {},
        planned=[case.id],
        notes=runner.notes,
        cases=[record],
    )
