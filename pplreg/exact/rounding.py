"""The error of each way to round. Sizes are root mean squares, and a variance is given for each value.

Any backend may round a product's inputs to half precision, and activations to 8 bits beside quantized
weights. The ways in `Rounds` are allowed only where the device that ran the op has them.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from pplreg.core.backends import Rounds
from pplreg.core.trace import Array
from pplreg.exact.call import Call

# The error of rounding once to each kind of float, relative to the value.
HALF, BFLOAT, _EIGHT_BIT_FLOAT = (0.42 * 2.0**-bits for bits in (11, 8, 4))
_FOUR_BIT_FLOAT = 0.15
MARGIN = 1.5  # over the expected size of the coarsest sound rounding
_FLOATS = ("f32", "f16", "bf16", "f8_e4m3")
# A block of these holds unsigned integers, a scale and an offset.
_WITH_OFFSET = ("q4_0", "q4_1", "q5_0", "q5_1", "q2_K", "q4_K", "q5_K", "iq1_s", "iq1_m", "q1_0", "q2_0")
# For these, the sum of each block of activations is stored in half precision, and multiplied by the weights'
# offset. That sum's error enters every output of the token alike.
WITH_ROUNDED_SUMS = ("q4_1", "q5_1")
_SMALLEST_SCALE = 2.0**-25  # the error of a tiny block's scale, which is kept in half precision
_BLOCK = 32
_BFLOAT_ALLOWED = 15  # GGML_PREC_BF16


class Allowance(NamedTuple):
    """The errors that do not depend on an op's data. The defaults are those of single precision kernels."""

    function: float = 5e-4  # an activation function may come from a table in half precision
    sine: float = 0
    decoding: float = 1e-6
    scan: float = 1e-3
    scan_gain: float = 3e-4
    product_gain: float = 3e-4
    underflow: float = 0  # of a product; unlike the others, it is absolute


_ALLOWANCES = {
    Rounds.HALF_SUMS: Allowance(product_gain=1e-3, underflow=2.0**-24),  # the smallest terms get lost
    Rounds.HALF_SCANS: Allowance(scan=6e-3, scan_gain=1e-3),
    Rounds.HALF_DECODING: Allowance(decoding=1e-3),
    Rounds.TF32: Allowance(product_gain=1e-3),  # both factors lose 2**-11 or less on average
    Rounds.ROUGH_FUNCTIONS: Allowance(function=1e-3, sine=5e-4),
}


def allowance(call: Call) -> Allowance:
    """Of each figure, the largest that any of the device's ways gives."""
    own = [each for way, each in _ALLOWANCES.items() if way in call.rounds]
    return Allowance(*map(max, zip(Allowance(), *own, strict=True)))


# The steps from zero to a block's largest value.
_LEVELS = {"q8_0": 127, "q5_0": 16, "q5_1": 15, "q4_0": 8, "q4_1": 7, "iq4_nl": 7}
# A float's largest relative error, its smallest value and its largest.
_NARROW = {"f16": (2**-11, 2**-24, 65504), "bf16": (2**-8, 0, math.inf), "f8_e4m3": (2**-4, 2**-9, 448)}
_LOPSIDED = ("q4_0", "q5_0")  # they have one step fewer on the side opposite a block's largest value
STORABLE = ("f32", "i32", "i64", *_NARROW, *_LEVELS)


def _blocks(values: Array, size: int) -> Array:
    return values.reshape(*values.shape[:-1], -1, math.gcd(values.shape[-1], size))


def _peaks(values: Array, size: int) -> Array:
    """The largest magnitude in each value's block."""
    blocks = _blocks(values, size)
    return np.asarray(np.abs(blocks).max(-1).repeat(blocks.shape[-1], -1))


def _clipped(values: Array, type_name: str) -> Array:
    """How far each value lies beyond the last step. Few do, unless the model clamps them."""
    if type_name not in _LOPSIDED:
        return np.zeros(values.shape)
    blocks = _blocks(values, _BLOCK)
    opposite = np.where(blocks > 0, -blocks.min(-1, keepdims=True), blocks.max(-1, keepdims=True))
    beyond = np.abs(blocks) - opposite * (1 - 1 / _LEVELS[type_name])
    return np.where(np.abs(blocks) <= opposite, beyond.clip(0), 0).reshape(values.shape)


def storing(values: Array, type_name: str) -> Array | float:
    """The error of a write in that type."""
    if type_name in _LEVELS:
        step = _peaks(values, _BLOCK) / _LEVELS[type_name]
        error = np.maximum(MARGIN * step / math.sqrt(12), _clipped(values, type_name))
        return np.asarray(error + _LEVELS[type_name] * _SMALLEST_SCALE)
    if type_name not in _NARROW:
        return 0.0
    relative, smallest, _ = _NARROW[type_name]
    sizes = np.where(np.isinf(values), 0, np.abs(values))  # a mask's infinity is kept exactly
    return np.asarray(relative * sizes + smallest)


def without_overflow(output: Array, exact: Array, type_name: str) -> Array:
    """A value that the type cannot hold may be written as its largest, as an infinity, or as a NaN."""
    if type_name not in _NARROW:
        return output
    output, largest = output.reshape(exact.shape), _NARROW[type_name][2]
    too_large = np.isfinite(exact) & (np.abs(exact) > largest)
    return np.where(too_large & ~(output * np.sign(exact) < largest), exact, output)


def storing_gain(values: Array, type_name: str) -> float:
    """How far a write may shrink values: by clipping, or as some GPUs round floats and scales toward zero."""
    if type_name not in _LEVELS:
        return 0.8 * _NARROW[type_name][0] if type_name in _NARROW else 0
    shares = np.nan_to_num(values / _peaks(values, _BLOCK))
    lost = float(np.vdot(_clipped(shares, type_name), np.abs(shares)))
    return 5e-4 + lost / max(float(np.vdot(shares, shares)), 1)


def half_sums(terms: Array | int) -> Array:
    """The error of adding up so many terms in half precision, one after the other."""
    return np.asarray(HALF * np.sqrt(terms / 4 + 2))


def _in_bfloat(call: Call, type_name: str) -> bool:
    """A model may ask for a product in bfloat16, where half precision would overflow."""
    asked = call.op.startswith("MUL_MAT") and call.integers[0] == _BFLOAT_ALLOWED
    return type_name in ("bf16", "f8_e4m3") or (asked and Rounds.BFLOAT_ON_REQUEST in call.rounds)


def _on_tensor_cores(call: Call) -> bool:
    """A single token goes to a matrix-vector kernel, which uses none."""
    tokens = {"MUL_MAT": math.prod(call.shape[:3]), "MUL_MAT_ID": call.shape[1]}
    return tokens.get(call.op, 0) > 1


def _in_eight_bit_floats(x: Array) -> Array:
    """All tokens share one scale, so a faint one underflows. That may at most double its error."""
    _, smallest, largest = _NARROW["f8_e4m3"]
    underflow = np.abs(x).max() / largest * smallest / math.sqrt(12)
    sizes = np.sqrt(np.square(x).mean(-1, keepdims=True))
    return np.asarray(np.fmin(np.hypot(_EIGHT_BIT_FLOAT, underflow / sizes), 2 * _EIGHT_BIT_FLOAT))


def relative_rounding(call: Call, x: Array, type_name: str) -> Array | float:
    """The relative error of each term, and of the sum, when `x` is multiplied by a matrix of that type."""
    if _on_tensor_cores(call):
        if type_name == "f8_e4m3" and Rounds.FP8_ACTIVATIONS in call.rounds:
            return _in_eight_bit_floats(x)
        if type_name in ("mxfp4", "nvfp4") and Rounds.FP4_ACTIVATIONS in call.rounds:
            return _FOUR_BIT_FLOAT
    size = float(half_sums(x.shape[-1] if Rounds.HALF_SUMS in call.rounds else 0))
    return math.hypot(size, 2 * BFLOAT) if _in_bfloat(call, type_name) else size


def activation_variance(call: Call, x: Array, type_name: str) -> Array:
    """Beside quantized weights, activations may be rounded to 8 bits, at worst with one scale for a row."""
    squares = np.square(x)
    step = squares.max(-1, keepdims=True) / 127**2 + (127 * _SMALLEST_SCALE) ** 2
    absolute = _SMALLEST_SCALE**2 if type_name in _FLOATS else step / 12
    return np.asarray(relative_rounding(call, x, type_name) ** 2 * squares + np.minimum(absolute, squares))


def _sums_apart(call: Call, type_name: str) -> bool:
    """If so, the activations' error is multiplied by the weights less their offset, which are larger."""
    return Rounds.OFFSET_SUMS in call.rounds and type_name in _WITH_OFFSET


def weight_squares(call: Call, weights: Array, type_name: str) -> Array:
    """What the variance of an activation is multiplied by."""
    offsets = np.square(_peaks(weights, _BLOCK)) if _sums_apart(call, type_name) else 0
    return np.asarray(np.square(weights) + offsets)


def offsets_and_sums(weights: Array, x: Array) -> tuple[Array, Array]:
    """Two matrices, whose product is the variance that the types in WITH_ROUNDED_SUMS add to a matmul."""
    sums = _blocks(x, _BLOCK).sum(-1).repeat(_BLOCK, -1)
    levels = 127 * np.abs(sums) / np.maximum(_peaks(x, _BLOCK), 1e-30)
    underflow = np.minimum(_SMALLEST_SCALE * (1 + levels), np.abs(sums))
    return np.square(_peaks(weights, _BLOCK)), (2 * np.square(HALF * sums) + np.square(underflow)) / _BLOCK


def _in_eight_bits(x: Array, size: int) -> Array:
    blocks = _blocks(x, size)
    step = np.maximum(np.abs(blocks).max(-1, keepdims=True) / 127, 1e-30)
    stored = step.astype(np.float16) if size == _BLOCK else step
    return np.asarray(np.round(blocks / step) * stored).reshape(x.shape)


def to_bfloat(x: Array) -> Array:
    """ml_dtypes does this too, but each of the engine's processes would take two seconds to import it."""
    fraction, exponent = np.frexp(x)
    return np.asarray(np.ldexp(np.round(fraction * 256) / 256, exponent))


def _less_offset(weights: Array, type_name: str) -> Array:
    blocks = _blocks(weights, 16 if type_name == "q2_K" else _BLOCK)
    low, high = blocks.min(-1, keepdims=True), blocks.max(-1, keepdims=True)
    offset = np.where(high > -low, high, low) if type_name in ("q4_0", "q5_0") else low
    return np.asarray(blocks - offset).reshape(weights.shape)


# Its name, the rounded activations, and the weights that their error is multiplied by.
Method = tuple[str, Array, Callable[[Array], Array] | None]


def methods(call: Call, x: Array, type_name: str) -> Iterator[Method]:
    """The known ways to round the activations of a product. The first is the usual one for that type."""
    if type_name not in _FLOATS:
        for size in dict.fromkeys(math.gcd(x.shape[-1], size) for size in (_BLOCK, 256, 128, 64, 0)):
            rounded, name = _in_eight_bits(x, size), f"8-bit/{size}"
            yield name, rounded, None
            if _sums_apart(call, type_name) and size <= 64:
                yield f"{name}+sums", rounded, lambda weights: _less_offset(weights, type_name)
    elif _in_bfloat(call, type_name):
        yield "bfloat16", to_bfloat(x), None
    yield "16-bit", x.astype(np.float16).astype(x.dtype), None
