"""Token-by-token differences between two traces of the same text."""

from dataclasses import dataclass

import numpy as np

from pplreg.core.trace import Array, Trace

WINDOW = 32


@dataclass(frozen=True)
class Differences:
    """Arrays are [chunk, scored token], in nats."""

    first_position: int
    nll: Array
    entropy: Array
    distance: Array  # root mean square change in log-probability, over the top tokens and the true one

    @property
    def windows(self) -> Array:
        """The mean distance over each run of WINDOW tokens."""
        size = min(WINDOW, self.distance.shape[1])
        sums = np.pad(self.distance, ((0, 0), (1, 0))).cumsum(axis=1)
        return np.asarray((sums[:, size:] - sums[:, :-size]) / size)


def _logprobs_of(trace: Trace, ids: Array, expected: Array) -> Array:
    """Of a token that the trace lacks, all that is assumed is that it lies below the top ones."""
    found: Array = np.minimum(expected, trace.top_logprobs[..., -1:])
    for known_ids, known in ((trace.top_ids, trace.top_logprobs), (trace.probe_ids, trace.probe_logprobs)):
        if known_ids is not None and known is not None:
            for rank in range(known_ids.shape[-1]):
                found = np.where(ids == known_ids[..., rank, None], known[..., rank, None], found)
    return found


def differences(reference: Trace, trace: Trace) -> Differences:
    nll = trace.nll.astype(np.float64) - reference.nll
    with np.errstate(invalid="ignore"):
        top = _logprobs_of(trace, reference.top_ids, reference.top_logprobs) - reference.top_logprobs
    top = np.nan_to_num(top.astype(np.float64), nan=0, posinf=100, neginf=-100)  # tokens that a model masks
    distance = np.sqrt((np.square(top).sum(axis=-1) + np.square(nll)) / (top.shape[-1] + 1))
    return Differences(
        reference.first_position, nll, trace.entropy.astype(np.float64) - reference.entropy, distance
    )
