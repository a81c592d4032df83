"""One row for each op that the built-in suites run: its reference, and how sound kernels round it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from pplreg.core.trace import Array
from pplreg.exact import attention, moving, pointwise, products, recurrent, streams
from pplreg.exact.call import Call, Operand, tiled
from pplreg.exact.deviation import row_sizes
from pplreg.exact.rounding import allowance

# An op's role in a fused chain. A pointwise op may follow any, and a light one any but a heavy one.
# An op stands alone if the last bit of its input can change its result, as in picking the largest values.
Placing = Literal["heavy", "pointwise", "light", "alone"]


@dataclass(frozen=True)
class Sound:
    """The most that a sound kernel errs: the root mean square for each value, and the gain of them all."""

    error: Callable[[Call, Array], Array]
    gain: Callable[[Call], float]
    freedom: Callable[[Call], float] = lambda _: math.inf  # how many independent roundings make that error


def _relative(size: Callable[[Call], float]) -> Sound:
    return Sound(lambda call, exact: size(call) * row_sizes(exact), lambda call: 0.4 * size(call))


_MOVED = _relative(lambda _: 1e-6)
_SINGLE = _relative(lambda _: 5e-5)
_APPROXIMATE = _relative(lambda call: allowance(call).function)
_ANGLES = _relative(attention.rope_rounding)
_SCAN = Sound(
    lambda call, exact: allowance(call).scan * row_sizes(exact), lambda call: allowance(call).scan_gain
)
_PRODUCT = Sound(products.sound_error, lambda call: allowance(call).product_gain, products.freedom)
_ATTENTION = Sound(attention.attention_error, attention.attention_gain, attention.attention_freedom)
_INDEXER = Sound(
    lambda call, exact: np.hypot(6e-3 * row_sizes(exact), attention.indexer_cancellation(call)),
    lambda _: 2.4e-3,
)


def _whole(call: Call, output: Operand) -> Array:
    return output[...]


@dataclass(frozen=True)
class Definition:
    reference: Callable[[Call], Array]
    sound: Sound = _SINGLE
    role: Placing = "light"
    observed: Callable[[Call, Operand], Array] = _whole  # what of the output the reference stands for

    @property
    def is_product(self) -> bool:
        return self.sound is _PRODUCT

    @property
    def is_scan(self) -> bool:
        return self.sound is _SCAN

    @property
    def moves(self) -> bool:
        return self.sound is _MOVED


def _pointwise(reference: Callable[[Call], Array], sound: Sound = _APPROXIMATE) -> Definition:
    return Definition(reference, sound, "pointwise")


def _unary(
    function: Callable[[Array], Array], sound: Sound = _APPROXIMATE, role: Placing = "pointwise"
) -> Definition:
    return Definition(lambda call: function(call[0]), sound, role)


def _binary(function: Callable[[Array, Array], Array]) -> Definition:
    return _pointwise(lambda call: function(call[0], tiled(call[1], call.shape)), _SINGLE)


def _scan(
    reference: Callable[[Call], Array], observed: Callable[[Call, Operand], Array] = _whole
) -> Definition:
    return Definition(reference, _SCAN, "heavy", observed)


DEFINITIONS = {
    "ABS": _unary(np.abs, _MOVED),
    "CEIL": _unary(np.ceil, _MOVED, "alone"),
    "EXP": _unary(np.exp),
    "GELU": _unary(pointwise.gelu),
    "LOG": _unary(np.log),
    "NEG": _unary(np.negative, _MOVED),
    "RELU": _unary(pointwise.relu, _MOVED),
    "SGN": _unary(np.sign, _MOVED, "alone"),
    "SIGMOID": _unary(pointwise.sigmoid),
    "SILU": _unary(pointwise.silu),
    "SOFTPLUS": _unary(pointwise.softplus),
    "SQR": _unary(np.square, _SINGLE),
    "SQRT": _unary(np.sqrt, _SINGLE),
    "TANH": _unary(np.tanh),
    "XIELU": _pointwise(pointwise.xielu),
    "CLAMP": Definition(lambda call: call[0].clip(call.reals[0], call.reals[1]), _MOVED),
    "SCALE": _pointwise(lambda call: call[0] * call.reals[0] + call.reals[1], _SINGLE),
    "ADD": _binary(np.add),
    "SUB": _binary(np.subtract),
    "MUL": _binary(np.multiply),
    "DIV": _binary(np.divide),
    "ADD_ID": _pointwise(lambda call: call[0] + call.operand(1)[0, 0, call[2][0]], _SINGLE),
    "GEGLU": _pointwise(pointwise.gated(pointwise.gelu)),
    "REGLU": _pointwise(pointwise.gated(pointwise.relu), _SINGLE),
    "SWIGLU": _pointwise(pointwise.gated(pointwise.silu)),
    "SWIGLU_CLAMP": _pointwise(pointwise.swiglu_clamp),
    "SWIGLU_OAI": _pointwise(pointwise.swiglu_oai),
    "NORM": Definition(pointwise.layer_norm),
    "RMS_NORM": Definition(pointwise.rms_norm),
    "L2_NORM": Definition(pointwise.l2_norm),
    "MEAN": _unary(lambda x: x.mean(-1, keepdims=True), _SINGLE, "light"),
    "SUM_ROWS": _unary(lambda x: x.sum(-1, keepdims=True), _SINGLE, "light"),
    "POOL_1D": Definition(moving.pool_1d),
    "POOL_2D": Definition(moving.pool_2d),
    "ARANGE": Definition(lambda call: call.reals[0] + call.reals[2] * np.arange(call.shape[-1])),
    "FILL": Definition(lambda call: np.full(call.shape, call.reals[0]), _MOVED),
    "CONCAT": Definition(lambda call: np.concatenate([call[0], call[1]], 3 - call.integers[0]), _MOVED),
    "CONT": Definition(moving.copy, _MOVED),
    "CPY": _pointwise(moving.copy, _MOVED),
    "PAD": Definition(moving.pad, _MOVED),
    "REPEAT": Definition(lambda call: tiled(call[0], call.shape), _MOVED),
    "GET_ROWS": Definition(moving.get_rows, Sound(moving.decoding_error, lambda _: 4e-4)),
    "SET_ROWS": Definition(moving.set_rows, _MOVED, observed=moving.rows_written),
    "ARGSORT": Definition(moving.argsort, observed=moving.values_picked),
    "TOP_K": Definition(
        moving.top_k, _MOVED, "alone", lambda call, output: np.sort(moving.values_picked(call, output))
    ),
    "TOP_K_MASK": Definition(moving.top_k_mask, _MOVED, "alone"),
    "MUL_MAT": Definition(products.product, _PRODUCT, "heavy", products.sampled_columns),
    "MUL_MAT_ID": Definition(products.product, _PRODUCT, "heavy", products.sampled_columns),
    "SOFT_MAX": Definition(attention.soft_max, _APPROXIMATE),
    "FLASH_ATTN_EXT": Definition(attention.flash_attention, _ATTENTION, "heavy"),
    "LIGHTNING_INDEXER": Definition(attention.lightning_indexer, _INDEXER, "heavy"),
    "ROPE": Definition(attention.rope, _ANGLES),
    "ROPE_BACK": Definition(attention.rope, _ANGLES),
    "SSM_CONV": Definition(recurrent.ssm_conv),
    "SSM_SCAN": _scan(recurrent.ssm_scan, recurrent.as_rows_of_tokens),
    "GATED_DELTA_NET": _scan(recurrent.gated_delta_net),
    "GATED_LINEAR_ATTN": _scan(recurrent.gated_linear_attention),
    "RWKV_WKV6": _scan(recurrent.rwkv_wkv6),
    "RWKV_WKV7": _scan(recurrent.rwkv_wkv7),
    "DSV4_HC_COMB": Definition(streams.mixing_matrix, _APPROXIMATE),
    "DSV4_HC_PRE": Definition(streams.gather_streams),
    "DSV4_HC_POST": Definition(streams.spread_to_streams),
}
