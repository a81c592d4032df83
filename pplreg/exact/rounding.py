"""How sound kernels round. Sizes are root mean squares, and a variance is given for each value."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from pplreg.core.trace import Array
from pplreg.exact.call import Call

# Of one rounding, relative to the value.
HALF, BFLOAT, EIGHT_BIT_FLOAT = (0.42 * 2.0**-bits for bits in (11, 8, 4))
_FOUR_BIT_FLOAT = 0.15
MARGIN = 1.5  # over the expected size of the coarsest sound rounding
_FLOATS = ("f32", "f16", "bf16", "f8_e4m3")
# A kernel may multiply these without their block's offset, and add that times the unrounded activations' sum.
_WITH_OFFSET = ("q4_0", "q4_1", "q5_0", "q5_1", "q2_K", "q4_K", "q5_K", "iq1_s", "iq1_m", "q1_0", "q2_0")
# Their offsets meet sums of the activations in half precision, whose error all outputs of a vector share.
WITH_ROUNDED_SUMS = ("q4_1", "q5_1")
_SMALLEST_SCALE = 2.0**-25  # a block's scale is kept in half precision
_BLOCK = 32
_BFLOAT_ALLOWED = 15  # GGML_PREC_BF16

# The steps from zero to a block's largest value; or a float's half step, its smallest, and its largest value.
_LEVELS = {"q8_0": 127, "q5_0": 16, "q5_1": 15, "q4_0": 8, "q4_1": 7, "iq4_nl": 7}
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
    """Some GPUs convert toward zero, and a block's scale is such a conversion. Clipping shrinks too."""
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
    return type_name in ("bf16", "f8_e4m3") or (asked and call.half_arithmetic)


def relative_rounding(call: Call, type_name: str, depth: int) -> float:
    """Of a product with a matrix of that type: of its terms, and of its sum."""
    size = float(half_sums(depth if call.half_arithmetic else 0))
    if call.half_arithmetic and call.op.startswith("MUL_MAT"):  # tensor cores take the weights' own type
        if type_name == "f8_e4m3":
            return 2 * EIGHT_BIT_FLOAT
        if type_name in ("mxfp4", "nvfp4") and call.backend == "cuda":
            return _FOUR_BIT_FLOAT
    return math.hypot(size, 2 * BFLOAT) if _in_bfloat(call, type_name) else size


def activation_variance(call: Call, x: Array, type_name: str) -> Array:
    """Beside a quantized matrix they may be rounded to 8 bits, at worst with one scale for a whole row."""
    squares = np.square(x)
    step = squares.max(-1, keepdims=True) / 127**2 + (127 * _SMALLEST_SCALE) ** 2
    absolute = _SMALLEST_SCALE**2 if type_name in _FLOATS else step / 12
    return np.asarray(
        relative_rounding(call, type_name, x.shape[-1]) ** 2 * squares + np.minimum(absolute, squares)
    )


def weight_squares(call: Call, weights: Array, type_name: str) -> Array:
    """What the variance of an activation is multiplied by."""
    offset = call.half_arithmetic and type_name in _WITH_OFFSET
    return np.asarray(np.square(weights) + (np.square(_peaks(weights, _BLOCK)) if offset else 0))


def offsets_and_sums(weights: Array, x: Array) -> tuple[Array, Array]:
    """Their product is the variance that rounding each block's sum, and its scale, to half precision adds."""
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
            if call.half_arithmetic and type_name in _WITH_OFFSET and size <= 64:
                yield f"{name}+sums", rounded, lambda weights: _less_offset(weights, type_name)
    elif _in_bfloat(call, type_name):
        yield "bfloat16", to_bfloat(x), None
    yield "16-bit", x.astype(np.float16).astype(x.dtype), None
