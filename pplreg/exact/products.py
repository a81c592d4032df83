"""Matrix products, of one matrix or of experts."""

import math

import numpy as np

from pplreg.core.trace import Array
from pplreg.exact.call import Call, Operand

_MOST_WEIGHTS, _MOST_PRODUCTS = 1 << 22, 1 << 29
_EDGE = 32  # rows at either end of a matrix, where a kernel's partial tiles are


def sampled_rows(call: Call) -> Array:
    """The rows of the weights that are multiplied: all of a small matrix, and a spread of a large one."""
    *matrices, rows, depth = call.operand(0).shape
    vectors = math.prod(call.shape[:3])
    affordable = min(_MOST_WEIGHTS // min(math.prod(matrices), vectors), _MOST_PRODUCTS // vectors) // depth
    everything = np.arange(rows)
    # An odd stride meets every place within a tile.
    return np.union1d(
        everything[:: rows // max(affordable, 1) | 1], [everything[:_EDGE], everything[-_EDGE:]]
    )


def sampled_columns(call: Call, output: Operand) -> Array:
    return output.decode(output.stored[..., sampled_rows(call)])


def mul_mat(call: Call) -> Array:
    """Neighbouring planes of the activations share a matrix."""
    weights, x = call.operand(0)[:, :, sampled_rows(call)], call[1]
    planes, matrices = weights.shape[:2]
    grouped = x.reshape(planes, x.shape[0] // planes, matrices, x.shape[1] // matrices, *x.shape[2:])
    return np.asarray(grouped @ weights[:, None, :, None].mT).reshape(*call.shape[:3], -1)


def mul_mat_id(call: Call) -> Array:
    x, routes, rows = call[1][0], call[2][0, 0], sampled_rows(call)
    output = np.empty((*routes.shape, rows.size))
    for expert in np.unique(routes):
        tokens, slots = np.nonzero(routes == expert)
        output[tokens, slots] = x[tokens, slots % x.shape[1]] @ call.operand(0)[0, expert, rows].T
    return output[None]
