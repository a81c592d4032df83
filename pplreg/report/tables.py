"""The result as DataFrames and as CSV. Chunks count from 1, and positions from 0."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from pplreg.core.result import CaseResult, Result
from pplreg.report import changes, figures

# Each table's columns and their types, which hold even where a table or a column is empty.
_TEXT, _REAL, _PER_TOKEN = "string", "float64", "float32"
_CASES = {
    "case": _TEXT,
    "verdict": _TEXT,
    "update": _TEXT,
    "exit_code": "int64",
    **dict.fromkeys(("ppl", "ppl_error", "baseline_ppl", "change", "scatter", "scatter_limit"), _REAL),
    **dict.fromkeys(("tokens_per_second", "baseline_tokens_per_second"), _REAL),
    **dict.fromkeys(("platform", "engine", "corpus", "evidence"), _TEXT),
}
_CHUNKS = {
    "case": _TEXT,
    "chunk": "int64",
    **dict.fromkeys(("ppl", "baseline_ppl", "change", "nll_change", "nll_limit"), _REAL),
    "digest": _TEXT,
}
_TOKENS = {
    "case": _TEXT,
    "chunk": "int64",
    "position": "int64",
    **dict.fromkeys(("nll", "baseline_nll", "change", "distance", "entropy"), _PER_TOKEN),
}
_RUNGS = {
    "type": _TEXT,
    "rank": "Int64",
    "reference": "bool",
    **dict.fromkeys(("file_bytes", "host_bytes", "device_bytes"), "Int64"),
    **dict.fromkeys(("tokens_per_second", "ppl", "change", "change_low", "change_high"), _REAL),
    **dict.fromkeys(("kl_divergence", "top_token_agreement"), _REAL),
    **dict.fromkeys(("tensor_types", "problem"), _TEXT),
}
# In much of the world a spreadsheet also starts a new cell at a semicolon.
_FORMULA_START = re.compile(r"(^|;)(?=\s*[=+\-@\uff1d\uff0b\uff0d\uff20])")


def _cells(columns: dict[str, str], values: Mapping[str, Any]) -> dict[str, Any]:
    """pandas refuses the surrogates that stand for the bytes of a path that is not UTF-8."""
    return {
        name: value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value
        for name, value in values.items()
        if name in columns
    }


def _from_rows(columns: dict[str, str], rows: Iterable[Mapping[str, Any]]) -> pd.DataFrame:
    return pd.DataFrame([_cells(columns, row) for row in rows], columns=list(columns)).astype(columns)


def _from_blocks(columns: dict[str, str], blocks: Iterable[Mapping[str, Any]]) -> pd.DataFrame:
    """A block holds an array, or one value for all its rows, in each column."""
    frames = [pd.DataFrame(_cells(columns, block), columns=list(columns)).astype(columns) for block in blocks]
    return pd.concat(frames, ignore_index=True) if frames else _from_rows(columns, [])


def _case_row(result: Result, case: CaseResult) -> dict[str, Any]:
    measures = case.comparison.measures if case.comparison else []
    scatter = next((measure for measure in measures if measure.name == "scatter"), None)
    source = case.provenance or result  # a merged result has no one engine
    return dict(case) | {
        "case": case.id,
        "exit_code": case.exit_code,
        "change": case.change,
        "scatter": scatter and scatter.value,
        "scatter_limit": scatter and scatter.limit,
        "platform": source.platform,
        "engine": source.engine and str(source.engine),
        "evidence": "\n".join(case.evidence),
    }


def _chunk_block(case: CaseResult) -> dict[str, Any]:
    change = changes.by_chunk(case)
    with np.errstate(divide="ignore"):
        nll_change = np.log1p(change)
    return {
        "case": case.id,
        "chunk": np.arange(1, len(case.chunks) + 1),
        **{
            name: [getattr(chunk, name) for chunk in case.chunks]
            for name in ("ppl", "baseline_ppl", "digest")
        },
        "change": change,
        "nll_change": nll_change,
        "nll_limit": case.comparison.chunk_limit if case.comparison else np.nan,
    }


def _token_block(case: CaseResult) -> dict[str, Any]:
    assert case.trace is not None
    trace, baseline = case.trace, case.baseline_trace
    chunk, index = np.indices(trace.nll.shape).reshape(2, -1)
    change = changes.by_token(baseline, trace)
    return {
        "case": case.id,
        "chunk": chunk + 1,
        "position": trace.first_position + index,
        "nll": trace.nll.ravel(),
        "baseline_nll": baseline.nll.ravel() if baseline and change else np.nan,
        "change": change.nll.ravel() if change else np.nan,
        "distance": change.distance.ravel() if change else np.nan,
        "entropy": trace.entropy.ravel(),
    }


def cases(result: Result) -> pd.DataFrame:
    """`change` is a fraction of the baseline's perplexity; `scatter` is in multiples of the noise floor."""
    return _from_rows(_CASES, (_case_row(result, case) for case in result.cases))


def chunks(result: Result) -> pd.DataFrame:
    """`change` is a fraction of the baseline's perplexity; `nll_change` and its limit are in nats."""
    return _from_blocks(_CHUNKS, (_chunk_block(case) for case in result.cases if case.chunks))


def tokens(result: Result) -> pd.DataFrame:
    """In nats. The logits at `position` predict the next token, and `change` is that of its NLL."""
    return _from_blocks(_TOKENS, (_token_block(case) for case in result.cases if case.trace))


def rungs(result: Result) -> pd.DataFrame:
    """`change` and its 95% interval are fractions of the reference's perplexity."""
    rows = (
        dict(rung)
        | dict(zip(("change_low", "change_high"), rung.change_interval or (None, None), strict=True))
        | {"tensor_types": figures.tensor_types(rung.tensor_types)}
        for rung in result.rungs
    )
    return _from_rows(_RUNGS, rows)


FRAMES: dict[str, Callable[[Result], pd.DataFrame]] = {
    "cases": cases,
    "chunks": chunks,
    "tokens": tokens,
    "rungs": rungs,
}


def _inert(text: str) -> str:
    """An apostrophe makes a spreadsheet read the rest as text."""
    return _FORMULA_START.sub(r"\1'", figures.printable(text))


def _csv(frame: pd.DataFrame) -> str:
    for name in frame.columns[frame.dtypes == _TEXT]:
        frame[name] = frame[name].map({text: _inert(text) for text in frame[name].unique()})
    return frame.to_csv(index=False, lineterminator="\n")


def chunks_csv(result: Result) -> str:
    return _csv(chunks(result))


def tokens_csv(result: Result) -> str:
    return _csv(tokens(result))
