"""One perplexity, by llama-perplexity's protocol."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from pplreg.commands.lab import Lab, Subject, engine_info, record_failure, record_trace
from pplreg.core.errors import PplregError
from pplreg.core.result import CaseResult, Result
from pplreg.core.trace import Array, Trace
from pplreg.engine.runner import Run
from pplreg.inputs.suite import Suite

_OVERLAP_BATCHES = 16  # fewer do not repay a second context
_BYTES_PER_TOKEN = 5  # only to guess, before tokenizing ends, whether the run is long


def _score(lab: Lab, suite: Suite, result: CaseResult, on_batch: Callable[[Trace], None] | None) -> None:
    (case,) = lab.options.cases(suite)
    engine, settings = lab.engine, case.settings
    model, corpus = lab.model(case), lab.corpus(case)
    chunks = min(
        settings.chunks or len(corpus.text), len(corpus.text) // _BYTES_PER_TOKEN // settings.ctx_size
    )

    def tokenize() -> Array:
        tokens = lab.chunks(engine, model, corpus, settings.ctx_size, settings.chunks)
        engine.restart(["text"])  # its memory is not needed again
        return tokens

    beside = ThreadPoolExecutor(1)  # while the model loads
    tokenizing = beside.submit(tokenize)
    beside.shutdown(wait=False)
    job = engine.job(model.path, settings, case.env)
    lab.confirm_backend()
    info = engine.open(job, overlap=chunks >= _OVERLAP_BATCHES * settings.sequences)
    subject = Subject(case, model, corpus.name, tokenizing.result(), job)
    if settings.chunks and len(subject.tokens) < settings.chunks:
        lab.note(f"the corpus fills only {len(subject.tokens)} of the {settings.chunks} chunks asked for")
    trace, usage = engine.score_again(job, subject.tokens, subject.batches, on_batch=on_batch)
    lab.record_run(result, engine, subject, Run(trace, info, usage))
    record_trace(result, trace)


def score(lab: Lab, suite: Suite, on_batch: Callable[[Trace], None] | None = None) -> Result:
    case = CaseResult(id=suite.cases[0].id)
    result = Result(command="score", suite=suite.name, planned=[case.id], cases=[case])
    try:
        _score(lab, suite, case, on_batch)
        result.platform, result.engine = lab.engine.platform, engine_info(lab.engine)
    except PplregError as error:
        record_failure(case, error)
    result.notes = lab.notes
    return result
