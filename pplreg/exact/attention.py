"""Softmax, attention, the indexer that picks its tokens, and the rotation of its queries and keys."""

import math

import numpy as np

from pplreg.core.trace import Array
from pplreg.exact.call import Call, tiled

_NEIGHBOURS, _SECTIONS, _INTERLEAVED = 0, 8, 40  # RoPE's modes, but for that of two halves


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


def flash_attention(call: Call) -> Array:
    queries, keys, values = call[0], call.operand(1), call.operand(2)
    mask, sinks, cells = map(call.optional, (3, 4, 5))
    scale, max_bias, cap = call.reals[:3]
    streams, heads, tokens, _ = queries.shape
    slopes, output = _slopes(heads, max_bias), np.empty(call.shape)
    for stream, head in np.ndindex(streams, heads):
        listed = np.arange(keys.shape[2]) if cells is None else cells[0, 0, stream]
        bias = np.where(listed < 0, -np.inf, np.zeros((tokens, 1)))
        if mask is not None:
            bias += slopes[head] * mask[stream % mask.shape[0], head % mask.shape[1], :tokens]
        seen = (bias > -np.inf).any(axis=0)  # the rest of the cache may hold anything
        k, v = (
            cache[stream * cache.shape[0] // streams, head * cache.shape[1] // heads, listed[seen]]
            for cache in (keys, values)
        )
        scores = scale * queries[stream, head] @ k.T
        scores = (cap * np.tanh(scores / cap) if cap else scores) + bias[:, seen]
        sink = -np.inf if sinks is None else sinks.ravel()[head]
        output[stream, :, head] = _weights(scores, sink) @ v if seen.any() else 0
    return output


def lightning_indexer(call: Call) -> Array:
    queries, keys, weights, mask = call[0], call[1][:, :, 0], call[2][:, 0], call[3]
    matches = np.maximum(queries @ keys[:, None].mT, 0)
    scores = np.einsum("sthk,sth->stk", matches, weights)[:, None]
    return np.asarray(scores + tiled(mask[:, :, : call.shape[2]], call.shape))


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
