"""Ops that move, pick, sort or pool values. A NaN in a reference marks a value that is not defined."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from pplreg.core.trace import Array
from pplreg.exact.call import Call, Operand, tiled
from pplreg.exact.deviation import row_sizes
from pplreg.exact.rounding import Allowance, allowance


def copy(call: Call) -> Array:
    values = call[0].reshape(call.shape)
    return np.trunc(values) if call.type in ("i32", "i64") else values


def _rows_at(tensor: Operand, indices: Array) -> Array:
    planes, matrices, _ = np.indices((*tensor.shape[:2], 1), sparse=True)
    return tensor[planes, matrices, tiled(indices[0], (*tensor.shape[:2], indices.shape[-1]))]


def get_rows(call: Call) -> Array:
    return _rows_at(call.operand(0), call[1])


def decoding_error(call: Call, exact: Array) -> Array:
    """Only quantized values need arithmetic to be read."""
    plain = call.operand(0).type in ("f32", "f16", "bf16", "f8_e4m3", "i32")
    return (Allowance() if plain else allowance(call)).decoding * row_sizes(exact)


def set_rows(call: Call) -> Array:
    """The rows that are written. Where two go to one place, either may stay."""
    values, indices = call[0], call[1][0]
    contested = np.zeros(indices.shape, bool)
    for at in np.ndindex(indices.shape[:2]):
        _, inverse, counts = np.unique(indices[at], return_inverse=True, return_counts=True)
        contested[at] = counts[inverse] > 1
    return np.where(tiled(contested, values.shape[:3])[..., None], np.nan, values)


def rows_written(call: Call, output: Operand) -> Array:
    return _rows_at(output, call[1])


def pad(call: Call) -> Array:
    values, circular = call[0], call.integers[8]
    for axis in range(4):
        size = values.shape[axis]
        places = np.arange(call.shape[axis]) - call.integers[2 * (3 - axis)]
        values = values.take(places % size, axis)
        if not circular:
            np.moveaxis(values, axis, 0)[(places < 0) | (places >= size)] = 0
    return values


def _pooled(values: Array, average: bool, windows: list[tuple[int, int, int]]) -> Array:
    """Over the last axes, each with a size, a stride and a padding. An average is only summed here."""
    for axis, (size, stride, padding) in enumerate(windows, 4 - len(windows)):
        widths = [(padding, padding) if other == axis else (0, 0) for other in range(4)]
        padded = np.pad(values, widths, constant_values=0 if average else -np.inf)
        spans = sliding_window_view(padded, size, axis)
        values = spans.sum(-1) if average else spans.max(-1)
        values = values.take(np.arange(0, values.shape[axis], stride), axis)
    return values


def pool_1d(call: Call) -> Array:
    average, size, stride, padding = call.integers[:4]
    windows = [(size, stride, padding)]
    pooled = _pooled(call[0], bool(average), windows)
    return pooled / _pooled(np.ones_like(call[0]), True, windows) if average else pooled


def pool_2d(call: Call) -> Array:
    """Unlike in one dimension, an average counts the padding."""
    average, width, height, step_across, step_down, pad_across, pad_down = call.integers[:7]
    pooled = _pooled(
        call[0], bool(average), [(height, step_down, pad_down), (width, step_across, pad_across)]
    )
    return pooled / (width * height) if average else pooled


# Ties may be broken either way, so an order is judged by the values that it picks.
def values_picked(call: Call, output: Operand) -> Array:
    values, indices = call[0], output[...]
    inside = (indices >= 0) & (indices < values.shape[-1])
    return np.where(inside, np.take_along_axis(values, indices * inside, -1), np.nan)


def _sorted(values: Array) -> Array:
    """A row that holds a NaN has no order, so whatever made the NaN gets the blame."""
    return np.where(np.isnan(values).any(-1, keepdims=True), np.nan, np.sort(values))


def argsort(call: Call) -> Array:
    return _sorted(call[0])[..., :: -1 if call.integers[0] else 1]


def top_k(call: Call) -> Array:
    return _sorted(call[0])[..., -call.shape[-1] :]


def top_k_mask(call: Call) -> Array:
    """The mask, for the chosen tokens alone. A choice may stand for a block of tokens."""
    mask, chosen = tiled(call[0], call.shape), call[1]
    scores, blocks, extra = map(call.optional, (2, 3, 4))
    choices = blocks.shape[-2] if blocks is not None else (mask if scores is None else scores).shape[-1]
    kept = np.zeros(call.shape, bool)
    for row in np.ndindex(call.shape[:3]):
        tokens = chosen[row][(chosen[row] >= 0) & (chosen[row] < choices)]
        if scores is not None:
            tokens = tokens[scores[row][tokens] > -np.inf]
        if blocks is not None:
            tokens = blocks[0, 0, tokens].ravel()
        kept[row] = np.isin(np.arange(call.shape[-1]), tokens if extra is None else [*tokens, *extra[row]])
    return np.where(kept, mask, -np.inf)
