"""A case's change from its baseline, for reports, which must also show cases that are broken."""

import numpy as np

from pplreg.core.result import CaseResult
from pplreg.core.trace import Array, Differences, Trace
from pplreg.judge.differences import differences


def by_token(reference: Trace | None, trace: Trace | None) -> Differences | None:
    """None unless both traces cover the same tokens. Non-finite tokens stay non-finite."""
    if reference is None or trace is None or reference.nll.shape != trace.nll.shape:
        return None
    with np.errstate(invalid="ignore", over="ignore"):
        return differences(reference, trace)


def by_chunk(case: CaseResult) -> Array:
    """Of perplexity, as a fraction of the baseline's; NaN where either side has none."""
    ppl = np.array([chunk.ppl for chunk in case.chunks], np.float64)
    return np.asarray(ppl / np.array([chunk.baseline_ppl for chunk in case.chunks], np.float64) - 1)
