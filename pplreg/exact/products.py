"""Matrix products, of one matrix or of experts. Of a large one, only a sample is computed."""

import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from pplreg.core.trace import Array
from pplreg.exact import rounding
from pplreg.exact.call import Call, Operand, spread

_MOST_WEIGHTS, _MOST_PRODUCTS, _MOST_EXPERTS = 1 << 20, 1 << 26, 12
_EDGE = 16
_CANCELLED = 2.0**-22


def sampled_rows(call: Call) -> Array:
    """The rows of the weights that are multiplied."""
    *matrices, rows, depth = call.operand(0).shape
    vectors = math.prod(call.shape[:3])
    used = min(math.prod(matrices), vectors, _MOST_EXPERTS if call.op == "MUL_MAT_ID" else vectors)
    affordable = call.effort * min(_MOST_WEIGHTS // used, _MOST_PRODUCTS // vectors) // depth
    return spread(rows, affordable, _EDGE)


class Product:
    def __init__(self, call: Call) -> None:
        self.call, self.type, self.x, self.rows = call, call.operand(0).type, call[1], sampled_rows(call)
        if call.op == "MUL_MAT":
            self.weights = call.operand(0)[:, :, self.rows]
            return
        routes = call[2][0, 0]
        used = np.unique(routes)
        experts = used[spread(used.size, call.effort * _MOST_EXPERTS)]
        self.weights = call.operand(0)[0, experts[:, None], self.rows]
        self._routed = [np.nonzero(routes == expert) for expert in experts]

    @staticmethod
    def of(call: Call) -> "Product":
        if "product" not in call.kept:
            call.kept["product"] = Product(call)
        product: Product = call.kept["product"]
        return product

    def times(self, weights: Array, x: Array) -> Array:
        if self.call.op == "MUL_MAT":  # neighbouring planes of the activations share a matrix
            planes, matrices = weights.shape[:2]
            grouped = x.reshape(planes, x.shape[0] // planes, matrices, x.shape[1] // matrices, *x.shape[2:])
            return np.asarray(grouped @ weights[:, None, :, None].mT).reshape(*self.call.shape[:3], -1)
        output = np.full((*self.call.shape[:3], self.rows.size), np.nan, x.dtype)
        for matrix, (tokens, slots) in zip(weights, self._routed, strict=True):
            output[0, tokens, slots] = x[0, tokens, slots % x.shape[2]] @ matrix.T
        return output

    @cached_property
    def singles(self) -> tuple[Array, Array]:
        """The weights and the activations. Single precision is enough to compute an error with."""
        return self.weights.astype(np.float32), self.x.astype(np.float32)


def product(call: Call) -> Array:
    own = Product.of(call)
    return own.times(own.weights, own.x)


def sampled_columns(call: Call, output: Operand) -> Array:
    return output.decode(output.stored[..., Product.of(call).rows])


def sound_error(call: Call, exact: Array) -> Array:
    own = Product.of(call)
    weights, x = own.singles
    variance = own.times(
        rounding.weight_squares(call, weights, own.type), rounding.activation_variance(call, x, own.type)
    )
    # A kernel may add terms that cancel, so even an exact zero is only as exact as single precision.
    largest, energy = np.square(weights).max(-1, keepdims=True), np.square(x).sum(-1, keepdims=True)
    variance = variance + _CANCELLED**2 * own.times(largest.astype(float), energy.astype(float))
    if own.type in rounding.WITH_ROUNDED_SUMS:
        variance = variance + own.times(*rounding.offsets_and_sums(weights, x))
    of_sums = rounding.relative_rounding(call, x, own.type) * exact
    underflow = rounding.allowance(call).underflow
    return np.asarray(rounding.MARGIN * np.sqrt(variance + np.square(of_sums)) + underflow)


def half_sums_error(call: Call) -> Array:
    """The most that adding up in half precision explains."""
    own = Product.of(call)
    weights, x = own.singles
    size = np.sqrt(own.times(np.square(weights), np.square(x)) + np.square(call.kept["exact"]))
    return np.asarray(rounding.MARGIN * rounding.half_sums(x.shape[-1] // 2) * size)


def method_errors(call: Call) -> Iterator[tuple[str, Array]]:
    """The error that each known way to round would give."""
    own = Product.of(call)
    weights, x = own.singles
    for name, rounded, seen_as in rounding.methods(call, x, own.type):
        yield name, own.times(seen_as(weights) if seen_as else weights, rounded - x)


def rounding_gain(call: Call) -> float:
    """Activations that a clamp has made equal all round the same way, which scales the product."""
    exact = np.nan_to_num(call.kept["exact"])
    along = (abs(np.vdot(np.nan_to_num(error), exact)) for _, error in method_errors(call))
    return float(max(along) / max(np.vdot(exact, exact), 1e-300))


def freedom(call: Call) -> float:
    """How many independent roundings there are. A few large activations leave only a few."""
    squares = np.square(Product.of(call).x)
    energy, peaks = np.square(squares.sum(-1)), np.square(squares).sum(-1)
    return float(3 * (energy / np.maximum(peaks, 1e-300)).sum())
