"""Activations and norms."""

import math
from collections.abc import Callable

import numpy as np

from pplreg.core.trace import Array
from pplreg.exact.call import Call


def sigmoid(x: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0, -x)))


def softplus(x: Array) -> Array:
    return np.asarray(np.logaddexp(0, x))


def relu(x: Array) -> Array:
    return np.asarray(np.maximum(x, 0))


def silu(x: Array) -> Array:
    return np.asarray(x * sigmoid(x))


def gelu(x: Array) -> Array:
    """The form with tanh, which is what ggml's GELU means."""
    return np.asarray(x * sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)))


def xielu(call: Call) -> Array:
    x, (below, above, slope, epsilon) = call[0], call.reals[1:5]
    return np.asarray(
        slope * x + np.where(x > 0, above * x**2, below * (np.expm1(np.minimum(x, epsilon)) - x))
    )


def _gate_and_value(call: Call) -> tuple[Array, Array]:
    if (value := call.optional(1)) is not None:
        return call[0], value
    first, second = np.split(call[0], 2, axis=-1)
    return (second, first) if call.integers[1] else (first, second)


def gated(activation: Callable[[Array], Array]) -> Callable[[Call], Array]:
    def unit(call: Call) -> Array:
        gate, value = _gate_and_value(call)
        return np.asarray(activation(gate) * value)

    return unit


def _clamped(call: Call) -> tuple[Array, Array]:
    (gate, value), limit = _gate_and_value(call), call.reals[3]
    return np.minimum(gate, limit), value.clip(-limit, limit)


def swiglu_clamp(call: Call) -> Array:
    gate, value = _clamped(call)
    return np.asarray(silu(gate) * value)


def swiglu_oai(call: Call) -> Array:
    gate, value = _clamped(call)
    return np.asarray(gate * sigmoid(call.reals[2] * gate) * (value + 1))


def _over_root_mean_square(x: Array, epsilon: float) -> Array:
    return np.asarray(x / np.sqrt(np.square(x).mean(-1, keepdims=True) + epsilon))


def rms_norm(call: Call) -> Array:
    return _over_root_mean_square(call[0], call.reals[0])


def layer_norm(call: Call) -> Array:
    x = call[0]
    return _over_root_mean_square(x - x.mean(-1, keepdims=True), call.reals[0])


def l2_norm(call: Call) -> Array:
    x = call[0]
    return np.asarray(x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), call.reals[0]))
