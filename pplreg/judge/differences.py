"""Token-by-token differences between two traces of the same text."""

import numpy as np

from pplreg.core.trace import Differences, Trace


def differences(reference: Trace, trace: Trace) -> Differences:
    nll = trace.nll.astype(np.float64) - reference.nll
    with np.errstate(invalid="ignore"):
        top = trace.logprobs_at(reference) - reference.top_logprobs
    top = np.nan_to_num(top.astype(np.float64), nan=0, posinf=100, neginf=-100)  # tokens that a model masks
    distance = np.sqrt((np.square(top).sum(axis=-1) + np.square(nll)) / (top.shape[-1] + 1))
    return Differences(
        reference.first_position, nll, trace.entropy.astype(np.float64) - reference.entropy, distance
    )
