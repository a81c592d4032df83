"""A seeded call of each op, and what a sound kernel would write for it."""

from dataclasses import replace

import gguf
import ml_dtypes
import numpy as np

from pplreg.core.settings import CACHE_TYPES
from pplreg.exact.call import Call, Operand
from pplreg.exact.table import DEFINITIONS

FLOATS = {
    "f32": np.float32,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "f8_e4m3": ml_dtypes.float8_e4m3fn,
}
QUANTIZED = (
    *("q1_0", "q2_0", "q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q2_K", "q3_K", "q4_K", "q5_K", "q6_K"),
    *("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s", "iq4_nl", "iq4_xs"),
    *("tq1_0", "tq2_0", "mxfp4", "nvfp4"),
)
ONE_TOKEN = "@1"
_FOR_TENSOR_CORES = ("f8_e4m3", "mxfp4", "nvfp4")
_PRODUCT_TYPES = (*FLOATS, *QUANTIZED, *(name + ONE_TOKEN for name in _FOR_TENSOR_CORES))
# The types of the weights or the cache, for the ops whose allowance depends on them.
TYPES = {
    "MUL_MAT": _PRODUCT_TYPES,
    "MUL_MAT_ID": _PRODUCT_TYPES,
    "GET_ROWS": (*FLOATS, *QUANTIZED),
    **dict.fromkeys(("CPY", "SET_ROWS", "FLASH_ATTN_EXT"), CACHE_TYPES),
}
_ROWS = (1, 1, 32, 128)
_TOKENS, _HEADS, _HEAD = 16, 2, 16


def call(op, sources, shape, parameters=()):
    """Parameters are given by their index; a float is stored as one."""
    stored = np.zeros(16, np.int32)
    for at, value in dict(parameters).items():
        stored.view(np.float32 if isinstance(value, float) else np.int32)[at] = value
    operands = (each if each is None or isinstance(each, Operand) else Operand.of(each) for each in sources)
    return Call(op, tuple(operands), stored.tobytes(), shape)


def sample(op, type_name):
    random = np.random.default_rng(0)
    type_name, single, _ = type_name.partition(ONE_TOKEN)
    tokens = 1 if single else _TOKENS

    def normal(*shape):
        return random.normal(size=shape or _ROWS)

    def typed(*shape):
        return Operand.of(normal(*shape), type_name)

    def heads(size=_HEAD):
        return normal(1, _TOKENS, _HEADS, size) / 4

    def decay():
        return np.exp(-np.abs(heads()))

    def scan(*sources, parameters=()):
        return (
            [*sources, normal(1, _HEADS, _HEAD, _HEAD)],
            (1, 1, _TOKENS + _HEAD, _HEADS * _HEAD),
            parameters,
        )

    match op:
        case "LOG" | "SQRT":
            found = [np.exp(normal())], _ROWS
        case "XIELU":
            found = [normal()], _ROWS, {1: 0.8, 2: 0.8, 3: 0.5, 4: -1e-6}
        case "CLAMP" | "SCALE":
            found = [normal()], _ROWS, {0: -1.0, 1: 1.0}
        case "ADD" | "SUB" | "MUL" | "GEGLU" | "REGLU" | "SWIGLU":
            found = [normal(), normal()], _ROWS
        case "DIV":
            found = [normal(), 1 + random.random(_ROWS)], _ROWS
        case "SWIGLU_CLAMP" | "SWIGLU_OAI":
            found = [normal(), normal()], _ROWS, {2: 1.7, 3: 2.0}
        case "ADD_ID":
            found = [normal(1, 8, 4, 128), normal(6, 128), random.integers(6, size=(8, 4))], (1, 8, 4, 128)
        case "MEAN" | "SUM_ROWS":
            found = [normal()], (1, 1, 32, 1)
        case "POOL_1D":
            found = [normal()], (1, 1, 32, 64), {0: 1, 1: 2, 2: 2}
        case "POOL_2D":
            found = [normal()], (1, 1, 16, 64), {0: 1, 1: 2, 2: 2, 3: 2, 4: 2}
        case "ARANGE":
            found = [], (1, 1, 1, 128), {0: 1.0, 1: 129.0, 2: 1.0}
        case "FILL":
            found = [normal()], _ROWS, {0: 3.0}
        case "CONCAT":
            found = [normal(), normal()], (1, 1, 32, 256)
        case "PAD" | "REPEAT":
            found = [normal()], (1, 1, 32, 256)
        case "GET_ROWS":
            found = [typed(), random.permutation(32)], _ROWS
        case "CPY" | "SET_ROWS":
            sources = [normal(), np.arange(32)] if op == "SET_ROWS" else [normal()]
            return replace(call(op, sources, _ROWS), type=type_name)
        case "ARGSORT" | "TOP_K":
            return replace(call(op, [normal()], _ROWS if op == "ARGSORT" else (1, 1, 32, 8)), type="i32")
        case "TOP_K_MASK":
            found = [normal(), random.integers(128, size=(32, 64))], _ROWS
        case "MUL_MAT":  # any larger, and BLAS starts threads, which is slow on a busy machine
            found = [typed(32, 512), normal(tokens, 512)], (1, 1, tokens, 32)
        case "MUL_MAT_ID":
            routes = random.random((tokens, 3)).argsort()[:, :2]
            found = [typed(3, 32, 512), normal(tokens, 1, 512), routes], (1, tokens, 2, 32)
        case "SOFT_MAX":
            found = [normal()], _ROWS, {0: 1.0}
        case "FLASH_ATTN_EXT":
            mask = np.where(np.tri(_TOKENS, 128, 128 - _TOKENS), 0, -np.inf)
            sources = [normal(_HEADS, _TOKENS, 64), typed(1, 128, 64), typed(1, 128, 64), mask]
            found = sources, (1, _TOKENS, _HEADS, 64), {0: 0.125}
        case "LIGHTNING_INDEXER":
            sources = [
                normal(_TOKENS, 4, 64),
                normal(128, 1, 64),
                normal(_TOKENS, 4),
                np.zeros((_TOKENS, 128)),
            ]
            found = sources, (1, 1, _TOKENS, 128)
        case "ROPE" | "ROPE_BACK":
            found = (
                [heads(64), 500 + np.arange(_TOKENS)],
                (1, _TOKENS, _HEADS, 64),
                {1: 64, 5: 1e4, 6: 1.0, 8: 1.0},
            )
        case "SSM_CONV":
            found = [normal(128, _TOKENS + 3), normal(128, 4)], (1, 1, _TOKENS, 128)
        case "SSM_SCAN":
            state, intervals, rates = (
                normal(1, _HEADS, _HEAD, _HEAD),
                normal(_TOKENS, _HEADS),
                -np.ones((_HEADS, 1)),
            )
            sources = [state, heads(), intervals, rates, heads(), heads(), np.zeros(1, int)]
            found = sources, (1, 1, 1, (_TOKENS + _HEAD) * _HEADS * _HEAD)
        case "GATED_DELTA_NET":
            found = scan(heads(), heads(), heads(), -np.abs(heads(1)), np.abs(heads(1)))
        case "GATED_LINEAR_ATTN":
            found = scan(heads(), heads(), heads(), decay(), parameters={0: 1.0})
        case "RWKV_WKV6":
            found = scan(heads(), heads(), heads(), normal(_HEADS, _HEAD), decay())
        case "RWKV_WKV7":
            found = scan(heads(), decay(), heads(), heads(), heads(), heads() / 4)
        case "DSV4_HC_COMB":
            found = [normal(_TOKENS, 24), np.ones(3), normal(24)], (1, _TOKENS, 4, 4), {0: 1e-6, 1: 4}
        case "DSV4_HC_PRE":
            found = [normal(_TOKENS, 4, 128), normal(_TOKENS, 4)], (1, 1, _TOKENS, 128), {0: 1.0}
        case "DSV4_HC_POST":
            sources = [
                normal(_TOKENS, 128),
                normal(_TOKENS, 4, 128),
                normal(_TOKENS, 4),
                normal(_TOKENS, 4, 4),
            ]
            found = sources, (1, _TOKENS, 4, 128)
        case _:
            found = [normal()], _ROWS
    return call(op, *found)


def _scaled(x, block, largest, rounded, power_of_two=False):
    """Each block is scaled so that its peak is `largest`, and rounded."""
    blocks = x.reshape(-1, block)
    scale = np.abs(blocks).max(-1, keepdims=True) / largest
    scale = 2 ** np.round(np.log2(scale)) if power_of_two else scale
    return (rounded(blocks / scale) * scale).reshape(x.shape)


def _as(dtype):
    return lambda x: x.astype(dtype).astype(float)


def in_four_bits(x, type_name):
    block, largest = (32, 4) if type_name == "mxfp4" else (16, 6)
    return _scaled(x, block, largest, _as(ml_dtypes.float4_e2m1fn), power_of_two=type_name == "mxfp4")


def in_eight_bit_floats(x):
    return _scaled(x, x.size, 448, _as(FLOATS["f8_e4m3"]))


def _activations(x, type_name, tensor_cores):
    if type_name in tensor_cores:
        return in_eight_bit_floats(x) if type_name == "f8_e4m3" else in_four_bits(x, type_name)
    if type_name in QUANTIZED:
        return _scaled(x, 32, 127, np.round)
    return x if type_name == "f8_e4m3" else _as(FLOATS[type_name])(x)


def _stored(values, type_name):
    if type_name in FLOATS:
        return _as(FLOATS[type_name])(values)
    if type_name == "iq4_nl":  # gguf cannot write it, so its levels are taken to be evenly spaced
        return _scaled(values, 32, 7.5, lambda x: np.floor(x).clip(-8, 7) + 0.5)
    kind = gguf.GGMLQuantizationType[type_name.upper()]
    return gguf.dequantize(gguf.quantize(values.astype(np.float32), kind), kind).astype(float)


def with_source(sampled, at, values):
    return replace(sampled, sources=(*sampled.sources[:at], Operand.of(values), *sampled.sources[at + 1 :]))


def sound_output(sampled, tensor_cores=()):
    """`tensor_cores` are the types of weights beside which activations are rounded to that same type."""
    if DEFINITIONS[sampled.op].is_product:
        rounded = _activations(sampled[1], sampled.operand(0).type, tensor_cores)
        sampled = with_source(sampled, 1, rounded)
    return _stored(DEFINITIONS[sampled.op].reference(replace(sampled)), sampled.type)
