"""Recurrent layers. A scan gives each token's output, and then the states that it ended with."""

import math
from collections.abc import Callable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from pplreg.core.trace import Array
from pplreg.exact.call import Call, Operand, spread
from pplreg.exact.pointwise import softplus

_MOST_UPDATES = 1 << 21

# From [sequence, head, row, column] states and one token's inputs, to its output and the new states.
Step = Callable[..., tuple[Array, Array]]


def _scan(call: Call, step: Step, state: Array, inputs: list[Array], kept: int = 1) -> Array:
    """Inputs are [sequence, token, head, value]. It keeps the states after the last tokens, latest first."""
    sequences, tokens, heads, _ = inputs[0].shape
    taken = spread(heads, max(2, call.effort * _MOST_UPDATES // (tokens * state[:, 0].size)))
    states, outputs = np.full((kept, *state.shape), np.nan), []
    state = state[:, taken]
    inputs = [np.broadcast_to(x, (sequences, tokens, heads, x.shape[-1]))[:, :, taken] for x in inputs]
    for token in range(tokens):
        output, state = step(state, *(values[:, token] for values in inputs))
        outputs.append(output)
        if (age := tokens - 1 - token) < kept:
            states[age][:, taken] = state
    whole = np.full((sequences, tokens, heads, outputs[0].shape[-1]), np.nan)
    whole[:, :, taken] = np.stack(outputs, 1)
    return np.concatenate([whole.ravel(), states.ravel()]).reshape(-1, whole[0, 0].size)


def _times(state: Array, vector: Array) -> Array:
    return np.asarray((state @ vector[..., None])[..., 0])


def _outer(rows: Array, columns: Array) -> Array:
    return np.asarray(rows[..., None] * columns[..., None, :])


def ssm_conv(call: Call) -> Array:
    x, taps = call[0], call[1][0, 0]
    return np.asarray(np.einsum("bsctw,cw->bstc", sliding_window_view(x, taps.shape[-1], axis=-1), taps))


def ssm_scan(call: Call) -> Array:
    x = call[1]
    writes, reads = (call[at].repeat(x.shape[2] // call.operand(at).shape[2], axis=2) for at in (4, 5))

    def step(state: Array, *inputs: Array) -> tuple[Array, Array]:
        x, interval, rates, write, read = inputs
        state = state * np.exp(interval * rates)[:, :, None] + _outer(interval * x, write)
        return _times(state, read), state

    first = call.operand(0)[call[6].ravel()]
    inputs = [x, softplus(call[2][0])[..., None], call[3], writes, reads]
    return _scan(call, step, first, inputs, max(call.integers[0], 1))


def as_rows_of_tokens(call: Call, output: Operand) -> Array:
    return output[...].reshape(-1, math.prod(call.operand(1).shape[2:]))


def gated_delta_net(call: Call) -> Array:
    values = call[2]
    sequences, _, heads, size = values.shape
    queries, keys = (
        np.tile(x.repeat(sequences // len(x), axis=0), (heads // x.shape[2], 1)) for x in (call[0], call[1])
    )

    def step(state: Array, q: Array, k: Array, v: Array, gate: Array, rate: Array) -> tuple[Array, Array]:
        state = state * np.exp(gate)[:, :, None]
        state = state + _outer(rate * (v - _times(state, k)), k)
        return _times(state, q) / math.sqrt(size), state

    return _scan(call, step, call[5], [queries, keys, values, call[3], call[4]], max(call.integers[0], 1))


def _rwkv_scan(call: Call, step: Step, inputs: tuple[int, ...], state_at: int, *constants: Array) -> Array:
    """These ops take all sequences' tokens in one run, and each sequence's state as one row."""
    head = call.operand(0).shape[2:]
    state = call[state_at].reshape(-1, *head, head[-1])
    return _scan(call, step, state, [*(call[at].reshape(len(state), -1, *head) for at in inputs), *constants])


def rwkv_wkv6(call: Call) -> Array:
    def step(state: Array, *inputs: Array) -> tuple[Array, Array]:
        k, v, read, decay, bonus = inputs
        return _times((state + _outer(bonus * k, v)).mT, read), state * decay[..., None] + _outer(k, v)

    return _rwkv_scan(call, step, (0, 1, 2, 4), 5, call[3].reshape(call.operand(0).shape[2:]))


def gated_linear_attention(call: Call) -> Array:
    def step(state: Array, k: Array, v: Array, q: Array, decay: Array) -> tuple[Array, Array]:
        state = state * decay[..., None] + _outer(k, v)
        return call.reals[0] * _times(state.mT, q), state

    return _rwkv_scan(call, step, (0, 1, 2, 3), 4)


def rwkv_wkv7(call: Call) -> Array:
    def step(state: Array, *inputs: Array) -> tuple[Array, Array]:
        read, decay, k, v, recall, rewrite = inputs
        state = state * decay[:, :, None] + _outer(v, k) + _outer(_times(state, recall), rewrite)
        return _times(state, read), state

    return _rwkv_scan(call, step, (0, 1, 2, 3, 4, 5), 6)
