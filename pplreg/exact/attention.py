"""Softmax, attention, the indexer that picks its tokens, and the rotation of its queries and keys."""

import itertools
import math
from functools import cache, lru_cache

import numpy as np

from pplreg.core.trace import Array
from pplreg.exact import rounding
from pplreg.exact.call import Call, spread, tiled

_MOST_HEADS, _MOST_PRODUCTS = 4, 1 << 25
_NEIGHBOURS, _SECTIONS, _INTERLEAVED = 0, 8, 40  # RoPE's modes; any other pairs the two halves of a head


def _slopes(heads: int, max_bias: float) -> Array:
    """ALiBi's: a geometric series over a power of two of the heads, and the rest between its terms."""
    whole, head = 1 << heads.bit_length() - 1, np.arange(heads)
    return np.asarray(2 ** (-max(max_bias, 0) * np.where(head < whole, head + 1, head - whole + 0.5) / whole))


def _weights(scores: Array, sink: Array | float) -> Array:
    """A sink takes its share of the weight, and gives nothing. A row with no score left has no weight."""
    top = np.maximum(scores.max(-1, keepdims=True), sink)
    top[top == -np.inf] = 0
    shares = np.exp(scores - top)
    return np.asarray(shares / np.maximum(shares.sum(-1, keepdims=True) + np.exp(sink - top), 1))


def soft_max(call: Call) -> Array:
    (scale, max_bias), mask, sinks = call.reals[:2], call.optional(1), call.optional(2)
    scores = call[0] * scale
    if mask is not None:
        slopes = _slopes(scores.shape[1], max_bias)[:, None, None]
        scores += slopes * tiled(mask[:, :, : scores.shape[2]], scores.shape)
    weights = _weights(scores, -np.inf if sinks is None else sinks.reshape(-1, 1, 1))
    return np.where((scores == -np.inf).all(-1, keepdims=True), np.nan, weights)


def _attend(call: Call) -> tuple[Array, Array]:
    """The output for a sample of the heads and tokens, and the error that sound kernels show in it."""
    queries, keys, values, mask = call.operand(0), call.operand(1), call.operand(2), call.sources[3]
    sinks, cells = map(call.optional, (4, 5))
    scale, max_bias, cap = call.reals[:3]
    streams, heads, count, depth = queries.shape
    taken = spread(heads, call.effort * _MOST_HEADS)
    work = streams * taken.size * depth * (keys.shape[2] if cells is None else cells.shape[-1])
    tokens = spread(count, call.effort * _MOST_PRODUCTS // work, edge=4)
    slopes, output, error = (
        _slopes(heads, max_bias),
        np.full(call.shape, np.nan),
        np.ones((*call.shape[:3], 1)),
    )
    narrow = 2 * rounding.BFLOAT * (values.type == "bf16")

    @cache
    def visible(stream: int, plane: int) -> tuple[Array, Array, Array]:
        """The cells that some token sees, their bias, and each token's count. Others may hold anything."""
        listed = np.arange(keys.shape[2]) if cells is None else cells[0, 0, stream]
        bias = np.where(listed < 0, -np.inf, np.zeros((tokens.size, 1)))
        bias += mask[stream % mask.shape[0], plane, tokens] if mask else 0
        seen = (bias > -np.inf).any(axis=0)
        return listed[seen], bias[:, seen], (bias > -np.inf).sum(-1)

    @lru_cache(maxsize=2)
    def cached(source: int, stream: int, head: int, plane: int) -> Array:
        operand = call.operand(source)
        return operand[stream * operand.shape[0] // streams, head, visible(stream, plane)[0]]

    for stream, head in itertools.product(range(streams), taken):
        plane = head % mask.shape[1] if mask else 0
        _, bias, terms = visible(stream, plane)
        if not bias.size:
            output[stream, tokens, head] = 0
            continue
        q = queries[stream, head, tokens]
        k, v = (cached(at, stream, head * call.operand(at).shape[1] // heads, plane) for at in (1, 2))
        scores = scale * q @ k.T
        scores = (cap * np.tanh(scores / cap) if cap else scores) + slopes[head] * bias
        weights = _weights(scores, -np.inf if sinks is None else sinks.ravel()[head])
        output[stream, tokens, head] = result = weights @ v
        # A score's error moves the output toward that token's value, in proportion to its weight.
        of_scores = (
            rounding.activation_variance(call, q, keys.type) @ rounding.weight_squares(call, k, keys.type).T
        )
        size, sizes = np.square(result).mean(-1), np.square(v).mean(-1)
        moved = (np.square(scale * weights) * of_scores * (sizes + size[:, None])).sum(-1)
        summed = (rounding.half_sums(2 * terms) + narrow) ** 2 * (size + np.square(weights) @ sizes)
        error[stream, tokens, head, 0] = rounding.MARGIN * np.sqrt(moved + summed)
    return output, error


def flash_attention(call: Call) -> Array:
    output, call.kept["error"] = _attend(call)
    return output


def attention_error(call: Call, exact: Array) -> Array:
    """A value far above its row's others is rounded in proportion."""
    relative = call.kept["error"] / np.maximum(np.sqrt(np.square(exact).mean(-1, keepdims=True)), 1e-30)
    return np.asarray(np.fmax(call.kept["error"], np.minimum(relative, 1) * np.abs(exact)) + 2.0**-24)


def attention_gain(call: Call) -> float:
    """A long sum in half precision loses its smallest terms."""
    return 1e-3 * max(1, call.operand(1).shape[2] / 512)


def attention_freedom(call: Call) -> float:
    """One score's error moves a whole row."""
    return float(np.isfinite(call.kept["exact"][..., 0]).sum())


def lightning_indexer(call: Call) -> Array:
    queries, keys, weights, mask = call[0], call[1][:, :, 0], call[2][:, 0], call[3]
    matches = np.maximum(queries @ keys[:, None].mT, 0)
    scores = np.einsum("sthk,sth->stk", matches, weights)[:, None]
    return np.asarray(scores + tiled(mask[:, :, : call.shape[2]], call.shape))


def indexer_cancellation(call: Call) -> Array:
    """The error of queries and keys in half precision, which stays where the heads' scores cancel."""
    queries, keys, weights = (np.square(each) for each in (call[0], call[1][:, :, 0], call[2][:, 0]))
    squares = np.einsum("sthd,sth->std", queries, weights) @ keys.mT
    return np.asarray(rounding.MARGIN * 2 * rounding.HALF * np.sqrt(squares[:, None]))


def _positions(call: Call, pairs: int) -> Array:
    """For each token and pair. With sections, a token has four positions, and each pair follows one."""
    positions, mode, sections = call[1].reshape(-1, call.shape[1]), call.integers[2], call.integers[11:15]
    if not mode & _SECTIONS:
        return np.asarray(positions[0, :, None])
    place = np.arange(pairs) % sum(sections)
    if mode == _INTERLEAVED:
        return positions[np.where(place < 3 * np.take(sections, place % 3), place % 3, 3)].T
    return positions[np.repeat(np.arange(4), sections)[place]].T


def _yarn_blend(call: Call, pairs: int) -> Array:
    """How far each pair keeps its unscaled frequency: wholly if it turns often in the trained context."""
    exact_ends, trained = call.integers[3:5]
    base, _, strength, _, fast, slow = call.reals[5:11]
    low, high = (pairs * math.log(trained / (2 * math.pi * turns), base) for turns in (fast, slow))
    low, high = (low, high) if exact_ends else (math.floor(low), math.ceil(high))
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    return np.asarray(strength * (1 - ((np.arange(pairs) - low) / max(high - low, 1e-3)).clip(0, 1)))


def rope_rounding(call: Call) -> float:
    """An angle is kept in single precision, so its error grows with the position."""
    return float(1e-4 + 2e-7 * np.abs(call[1]).max() + rounding.allowance(call).sine)


def rope(call: Call) -> Array:
    x, factors = call[0], call.optional(2)
    pairs, mode, start = call.integers[1] // 2, call.integers[2], call.integers[15]
    base, squeeze, strength, gain = call.reals[5:9]
    pair = np.arange(pairs)
    frequencies = base ** (-pair / pairs) / (1 if factors is None else factors.ravel()[:pairs])
    blend = _yarn_blend(call, pairs) if strength else 0
    gain *= 1 - 0.1 * math.log(squeeze) if strength else 1
    angles = _positions(call, pairs) * frequencies * (blend + (1 - blend) * squeeze)
    real, imaginary = (2 * pair, 2 * pair + 1) if mode == _NEIGHBOURS else (pair, pair + pairs)
    turn = gain * np.exp((-1j if call.op == "ROPE_BACK" else 1j) * angles[:, None])
    turned = (x[..., start + real] + 1j * x[..., start + imaginary]) * turn
    x[..., start + real], x[..., start + imaginary] = turned.real, turned.imag
    return x
