"""Hyper-connections, which keep several residual streams and mix them."""

import numpy as np

from pplreg.core.trace import Array
from pplreg.exact.call import Call
from pplreg.exact.pointwise import sigmoid


def mixing_matrix(call: Call) -> Array:
    """Sinkhorn's iteration, which leads to a matrix whose rows and columns all sum to 1."""
    streams, epsilon, rounds = call.shape[-1], call.reals[0], call.integers[1]
    logits = (call[0] * call[1].ravel()[2] + call[2])[..., 2 * streams :].reshape(call.shape)
    matrix = np.exp(logits - np.logaddexp.reduce(logits, -1, keepdims=True)) + epsilon
    for axis in (-2, *(-1, -2) * (rounds - 1)):
        matrix /= matrix.sum(axis, keepdims=True) + epsilon
    return np.asarray(matrix)


def gather_streams(call: Call) -> Array:
    weights = sigmoid(call[1][0]) if call.integers[1] else call[1][0, 0, :, :, None]
    return np.asarray(call.reals[0] * (call[0][0] * weights).sum(axis=1))


def spread_to_streams(call: Call) -> Array:
    matrix = call.optional(3)
    kept = call[1] if matrix is None else matrix.mT @ call[1]
    return np.asarray(kept + call[2][0, 0, :, :, None] * call[0][0, 0, :, None])
