"""One row for each op that the built-in suites run: its reference, and how sound kernels round it."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pplreg.core.trace import Array
from pplreg.exact import attention, moving, pointwise, products, recurrent, streams
from pplreg.exact.call import Call, Operand, tiled

# Errors relative to the size of a row of the output.
_SINGLE = 2e-5
_ANGLES = 3e-4  # a single-precision angle of thousands of radians
_HALF = 6e-3  # inputs, tables and even sums may be in half precision
_UNQUANTIZED = ("f32", "f16", "bf16")
# A block's largest value sets its step, so at worst one value holds its size, and 31 others err by that step.
_LEVELS = {"q8_0": 127, "q5_0": 16, "q5_1": 15, "q4_0": 8, "q4_1": 7, "iq4_nl": 7}
STORING = {
    **dict.fromkeys(("f32", "i32", "i64"), 0.0),
    **{"f16": 2**-11, "bf16": 2**-8, "f8_e4m3": 2**-4},
    **{name: math.sqrt(31 / 12) / levels for name, levels in _LEVELS.items()},
}


def _whole(call: Call, output: Operand) -> Array:
    return output[...]


def _in_eight_bits(rounded: int, beside: int) -> Callable[[Call], Call | None]:
    """Beside a quantized operand, a kernel may round the other to 8 bits, in blocks of up to 256."""

    def coarsest(call: Call) -> Call | None:
        if call.operand(beside).type in _UNQUANTIZED:
            return None
        x = call[rounded]
        blocks = x.reshape(-1, math.gcd(x.shape[-1], 256))
        step = np.maximum(np.abs(blocks).max(-1, keepdims=True) / 127, 1e-300)
        return call.with_source(rounded, (np.round(blocks / step) * step).reshape(x.shape))

    return coarsest


@dataclass(frozen=True)
class Definition:
    reference: Callable[[Call], Array]
    rounding: float = _SINGLE
    observed: Callable[[Call, Operand], Array] = _whole  # what of the output the reference stands for
    coarsest: Callable[[Call], Call | None] = lambda _: None  # the inputs, as a sound kernel may round them

    @property
    def keeps_places(self) -> bool:
        """Whether the rows and columns of an error are those of the output."""
        return self.observed is _whole


def _unary(function: Callable[[Array], Array], rounding: float = _SINGLE) -> Definition:
    return Definition(lambda call: function(call[0]), rounding)


def _binary(function: Callable[[Array, Array], Array]) -> Definition:
    return Definition(lambda call: function(call[0], tiled(call[1], call.shape)))


DEFINITIONS = {
    "ABS": _unary(np.abs),
    "CEIL": _unary(np.ceil),
    "EXP": _unary(np.exp),
    "GELU": _unary(pointwise.gelu, _HALF),
    "LOG": _unary(np.log),
    "NEG": _unary(np.negative),
    "RELU": _unary(pointwise.relu),
    "SGN": _unary(np.sign),
    "SIGMOID": _unary(pointwise.sigmoid),
    "SILU": _unary(pointwise.silu),
    "SOFTPLUS": _unary(pointwise.softplus),
    "SQR": _unary(np.square),
    "SQRT": _unary(np.sqrt),
    "TANH": _unary(np.tanh),
    "XIELU": Definition(pointwise.xielu),
    "CLAMP": Definition(lambda call: call[0].clip(call.reals[0], call.reals[1])),
    "SCALE": Definition(lambda call: call[0] * call.reals[0] + call.reals[1]),
    "ADD": _binary(np.add),
    "SUB": _binary(np.subtract),
    "MUL": _binary(np.multiply),
    "DIV": _binary(np.divide),
    "ADD_ID": Definition(lambda call: call[0] + call.operand(1)[0, 0, call[2][0]]),
    "GEGLU": Definition(pointwise.gated(pointwise.gelu), _HALF),
    "REGLU": Definition(pointwise.gated(pointwise.relu)),
    "SWIGLU": Definition(pointwise.gated(pointwise.silu)),
    "SWIGLU_CLAMP": Definition(pointwise.swiglu_clamp),
    "SWIGLU_OAI": Definition(pointwise.swiglu_oai),
    "NORM": Definition(pointwise.layer_norm),
    "RMS_NORM": Definition(pointwise.rms_norm),
    "L2_NORM": Definition(pointwise.l2_norm),
    "MEAN": _unary(lambda x: x.mean(-1, keepdims=True)),
    "SUM_ROWS": _unary(lambda x: x.sum(-1, keepdims=True)),
    "POOL_1D": Definition(moving.pool_1d),
    "POOL_2D": Definition(moving.pool_2d),
    "ARANGE": Definition(lambda call: call.reals[0] + call.reals[2] * np.arange(call.shape[-1])),
    "FILL": Definition(lambda call: np.full(call.shape, call.reals[0])),
    "CONCAT": Definition(lambda call: np.concatenate([call[0], call[1]], 3 - call.integers[0])),
    "CONT": Definition(moving.copy),
    "CPY": Definition(moving.copy),
    "PAD": Definition(moving.pad),
    "REPEAT": Definition(lambda call: tiled(call[0], call.shape)),
    "GET_ROWS": Definition(moving.get_rows),
    "SET_ROWS": Definition(moving.set_rows, observed=moving.rows_written),
    "ARGSORT": Definition(moving.argsort, observed=moving.values_picked),
    "TOP_K": Definition(
        moving.top_k, observed=lambda call, output: np.sort(moving.values_picked(call, output))
    ),
    "TOP_K_MASK": Definition(moving.top_k_mask),
    "MUL_MAT": Definition(products.mul_mat, _HALF, products.sampled_columns, _in_eight_bits(1, beside=0)),
    "MUL_MAT_ID": Definition(
        products.mul_mat_id, _HALF, products.sampled_columns, _in_eight_bits(1, beside=0)
    ),
    "SOFT_MAX": Definition(attention.soft_max),
    "FLASH_ATTN_EXT": Definition(attention.flash_attention, _HALF, coarsest=_in_eight_bits(0, beside=1)),
    "LIGHTNING_INDEXER": Definition(attention.lightning_indexer, _HALF),
    "ROPE": Definition(attention.rope, _ANGLES),
    "ROPE_BACK": Definition(attention.rope, _ANGLES),
    "SSM_CONV": Definition(recurrent.ssm_conv),
    "SSM_SCAN": Definition(recurrent.ssm_scan, _HALF, recurrent.as_rows_of_tokens),
    "GATED_DELTA_NET": Definition(recurrent.gated_delta_net, _HALF),
    "GATED_LINEAR_ATTN": Definition(recurrent.gated_linear_attention),
    "RWKV_WKV6": Definition(recurrent.rwkv_wkv6),
    "RWKV_WKV7": Definition(recurrent.rwkv_wkv7),
    "DSV4_HC_COMB": Definition(streams.mixing_matrix),
    "DSV4_HC_PRE": Definition(streams.gather_streams),
    "DSV4_HC_POST": Definition(streams.spread_to_streams),
}
