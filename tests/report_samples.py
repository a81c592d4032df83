"""Results for the tests of reports: real runs of a tiny model, edited where they must fail."""

import tempfile
from dataclasses import replace
from functools import cache

import numpy as np

import pplreg
from pplreg.commands.merge import merge
from pplreg.core.result import (
    CaseResult,
    Culprit,
    OpError,
    Parity,
    Result,
    Verdict,
    WorstToken,
    chunks_of,
    finite,
)
from pplreg.core.trace import Trace
from pplreg.judge import reruns
from pplreg.judge.compare import Limits, compare
from pplreg.report.comparisons import comparison_record
from pplreg.report.reruns import describe

MODEL = "generated://tiny"
RUN = {"corpus": "sample", "ctx_size": 64, "batch_size": 64, "chunks": 4, "threads": 1}
FIRST_POSITION, SCORED = 32, 31
FAULT_CHUNK, FAULT_POSITION, FAULT_NATS = 3, 48, 0.25
HOSTILE = (
    '=1+1 </title></pre><script>document.title="x"</script><img src="x.png"> " onclick="x" &amp; ]]> '
    r"a|b c\|d ``` **bold** [link](x.html) @someone #1 {{ 7*7 }} %0A ::error::x, é"
)
CONTROLS, CONTROLS_SHOWN = "\x00\x1b[31m\r\ud800\uffff", r"\x00\x1b[31m\r\ud800\uffff"


@cache
def _runs() -> dict[str, Result]:
    with tempfile.TemporaryDirectory() as folder:
        stored = {"model": MODEL, "quantize": "F16", "baselines": folder, **RUN}
        return {
            "refresh": pplreg.refresh(**stored),
            "check": pplreg.check(**stored),
            "score": pplreg.score(MODEL, quantize="F16", **RUN),
            "ladder": pplreg.ladder(MODEL, ["F16", "Q8_0", "Q4_0"], **RUN),
        }


def real(command: str) -> Result:
    return _runs()[command].model_copy(deep=True)


def with_cases(*cases: CaseResult, **fields: object) -> Result:
    return real("check").model_copy(
        update={"cases": list(cases), "planned": [case.id for case in cases], **fields}
    )


def identical(name: str = "same") -> CaseResult:
    return real("check").cases[0].model_copy(update={"id": name})


def _moved(trace: Trace, nats: np.ndarray) -> Trace:
    nats = nats.astype(np.float32)
    return replace(
        trace,
        digests=tuple(digest[::-1] for digest in trace.digests),
        nll=trace.nll + nats,
        probe_logprobs=trace.top_logprobs - nats[..., None],
        fingerprints=trace.fingerprints + (nats != 0).astype(np.uint64),
    )


def _judged(case: CaseResult, trace: Trace) -> CaseResult:
    case.trace, case.ppl, case.chunks = trace, finite(trace.ppl), chunks_of(trace, case.baseline_trace)
    case.comparison = comparison_record(compare(case.baseline_trace, trace, case.baseline_floor, Limits()))
    case.evidence = list(case.comparison.evidence)
    case.verdict = Verdict.REGRESSED if case.comparison.failed else Verdict.EQUIVALENT
    return case


def _rounding(case: CaseResult) -> np.ndarray:
    return np.random.default_rng(0).normal(0, case.baseline_floor.nll / 2, case.trace.nll.shape)


def equivalent(name: str = "close") -> CaseResult:
    case = identical(name)
    return _judged(case, _moved(case.trace, _rounding(case)))


def regressed(name: str = "wrong", repeats: int = 1) -> CaseResult:
    """One chunk is worse from one position on. Another engine ran it, with other threads and ops."""
    case = identical(name)
    case.trace, case.baseline_trace = (Trace.join([t] * repeats) for t in (case.trace, case.baseline_trace))
    nats = _rounding(case)
    nats[FAULT_CHUNK - 1, FAULT_POSITION - FIRST_POSITION :] = FAULT_NATS
    case = _judged(case, _moved(case.trace, nats))
    case.next_command = f"pplreg locate -k {name}"
    case.worst_tokens = [
        WorstToken(
            chunk=3, position=50, before="the quick\n", token=" fox", nll=2.25, baseline_nll=2, distance=0.25
        )
    ]
    run = case.provenance.run
    ops = [op for op in run.ops[run.backend] if op != "ROPE"]
    case.provenance.run = replace(run, threads=2, ops={run.backend: ops, "blas": ["ROPE"]})
    case.provenance.engine = case.provenance.engine.model_copy(update={"commit": "abc1234"})
    return case


def inconsistent(name: str = "split") -> CaseResult:
    case, twin = identical(name), regressed()
    case.verdict, case.evidence = Verdict.INCONSISTENT, ["flash attention on disagrees with off"]
    case.parity = [
        Parity(
            twin="flash-attn",
            comparison=twin.comparison,
            trace=twin.trace,
            floor=twin.baseline_floor,
            control="only one is off",
        )
    ]
    return case


def nonfinite(name: str = "nan", everywhere: bool = False) -> CaseResult:
    case = identical(name)
    nats = np.full(case.trace.nll.shape, np.nan) if everywhere else _rounding(case)
    nats[1, 10:], nats[3, -1] = np.nan, np.inf
    case.trace = _moved(case.trace, nats)
    case.verdict, case.evidence = Verdict.NONFINITE, ["the logits hold a NaN"]
    case.chunks = chunks_of(case.trace, case.baseline_trace)
    case.ppl = case.ppl_error = case.comparison = case.baseline_floor = case.reruns = None
    return case


def nondeterministic(name: str = "racy") -> CaseResult:
    case = identical(name)
    traces = [case.trace] * 9 + [_moved(case.trace, _rounding(case))]
    passes = [reruns.Pass(trace, at // 5, 1, "after-same") for at, trace in enumerate(traces)]
    case.verdict, case.reruns = Verdict.NONDETERMINISTIC, reruns.summarize(passes, range(4), hangs=1)
    case.evidence = describe(case.reruns)
    return case


def skipped(name: str = "gpu") -> CaseResult:
    return CaseResult(id=name, verdict=Verdict.SKIPPED, evidence=["needs a GPU"], needs="a GPU")


def mixed() -> Result:
    return with_cases(
        identical(),
        CaseResult(id="absent", verdict=Verdict.ERROR, evidence=["no such model\nName another."]),
        regressed(),
        skipped(),
        equivalent().model_copy(update={"warnings": ["ROPE newly ran on the CPU"]}),
        inconsistent(),
        nonfinite(),
        nondeterministic(),
        CaseResult(
            id="dead", verdict=Verdict.CRASHED, evidence=["SIGABRT"], log=["  loading", "assert failed"]
        ),
        notes=["only cases with f16 weights failed"],
    )


def located(layers: int = 2) -> Result:
    culprit = Culprit(
        op="RMS_NORM",
        tensor="norm-1",
        layer=1,
        weight_type=None,
        shape=[256, 64],
        backend="cpu",
        finding="its output is off",
        times_rounding=3400,
    )
    errors = [
        OpError(op=op, layer=layer, error=1e-5 * times, times_rounding=times)
        for layer in (*range(layers), None)
        for op, times in (("MUL_MAT", 0.2), ("RMS_NORM", 3400 if layer == 1 else 5))
    ]
    return with_cases(regressed(), command="locate", culprits=[culprit], op_errors=errors)


def broken_ladder() -> Result:
    result = real("ladder")
    result.rungs[-1].rank, result.rungs[-1].problem = None, "collapsed"
    return result


def merged() -> Result:
    other = with_cases(regressed(), platform="cuda-h100")
    other.cases[0].provenance.platform = "cuda-h100"
    return merge([with_cases(identical()), other])


def hostile() -> Result:
    """Every text that comes from outside holds markup of every format."""
    text, result, case = HOSTILE + CONTROLS, located(), regressed()
    case.id = case.next_command = case.corpus = result.suite = result.platform = text
    case.evidence = case.warnings = case.log = result.notes = [text, f"one\n```\n::error::{text}"]
    case.worst_tokens[0].before = case.worst_tokens[0].token = text
    case.provenance.engine.name = result.engine.name = text
    case.provenance.run = replace(case.provenance.run, devices=[text], env={"A": text}, ops={text: [text]})
    result.culprits[0].tensor = result.op_errors[0].op = text
    result.cases = [case, skipped(f"`{text}`")]
    return result


def hostile_ladder() -> Result:
    result = broken_ladder()
    result.rungs[1].type = result.rungs[2].problem = HOSTILE + CONTROLS
    return result


SAMPLES = {
    **{command: lambda command=command: real(command) for command in ("check", "refresh", "score", "ladder")},
    **{make.__name__: make for make in (mixed, located, broken_ladder, merged, hostile, hostile_ladder)},
    "variance": lambda: with_cases(nondeterministic(), command="variance"),
    "all_nan": lambda: with_cases(nonfinite(everywhere=True)),
    "all_skipped": lambda: with_cases(skipped("a"), skipped("b")),
    "empty": lambda: Result(command="check", suite="none"),
    "failed_score": lambda: Result(
        command="score", suite="m", cases=[CaseResult(id="m", verdict=Verdict.ERROR, evidence=["no model"])]
    ),
}
