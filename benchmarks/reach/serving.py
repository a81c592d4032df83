"""The candidates that do what servers do: long traffic, real sizes, and settings in combination."""

from itertools import combinations
from typing import Any

from benchmarks.reach.axes import (
    FLASH,
    Q8_CACHE,
    SINKS,
    Axis,
    Family,
    long_prompt,
    sequences,
    steps,
    values,
)

# Attention sees the cells in use, in steps of 256, so these generate across such a step.
_ACROSS_THE_PADDING = {"ctx_size": 280, "batch_size": 280, "score_from": 240}
_TRAFFIC = sequences(2, ctx_size=296, batch_size=592, score_from=232, cache_op="traffic", parity=["plain"])
_CACHES: Axis = {"apart": {}, "unified": {"kv_unified": True}}
_CACHE_WAYS = {**FLASH, "q8_0": Q8_CACHE}
_THIN = {"?width": 64, "?hidden": 64, "?heads": 2, "?head_size": 64}
_ONE_HEAD = _THIN | {"?heads": 1, "?layers": 1}
_FEW_EXPERTS = {"?experts": 8, "?used": 2, "?expert_hidden": 32}

_KINDS_OF_MODEL: Axis = {
    "dense": {"?hidden": 256},
    "sliding": {"model": "gemma3", "?head_size": 64, "?hidden": 256},
    "mixture": {"model": "qwen3-moe", "?heads": 2, "?experts": 4},
    "latent": {"model": "deepseek2", "?heads": 2, "?hidden": 256, **_FEW_EXPERTS},
    "hybrid": {"model": "qwen3.5", "?head_size": 64, "?hidden": 256, "?state": 32},
    "recurrent": {"model": "mamba2", "?state": 64, "?state_heads": 4},
}
_SETTINGS: dict[str, Axis] = {
    "model": _KINDS_OF_MODEL,
    "weights": {
        "gpu": {},
        "part": {"gpu_layers": 2},
        "host": {"gpu_layers": 0},
        "hostffn": {"override_tensor": "ffn_(up|gate)|ssm_in=CPU"},
    },
    "cache": {"kvo": {}, "nkvo": {"kv_offload": False}},
    "type": values("quantize", ["F16", "Q4_0", "Q4_K_M"]),
    "cache-type": {"kf16": {}, "kq8": Q8_CACHE},
    "flash": FLASH,
    "batches": {**steps("step1 ramp whole"), "ub50": {"ubatch_size": 50}},
    "sequences": {
        "one": {},
        **{name: {"batch_size": 560, "chunks": 2, **keys} for name, keys in _CACHES.items()},
    },
}
_UNUSUAL: Axis = {
    label: keys
    for axis in ("weights", "cache", "cache-type", "flash", "sequences")
    for label, keys in list(_SETTINGS[axis].items())[1:]
}
# Together these decide which nodes a graph has, and where it is split.
_TRIPLES = (
    "model flash sequences",
    "model batches sequences",
    "model weights cache",
    "weights cache batches",
    "cache flash batches",
    "cache-type flash sequences",
)


def _traffic(models: Axis, **more: Any) -> Family:
    axes = {"model": models, "cache": _CACHES, "type": _CACHE_WAYS}
    return Family("traffic", "A server's traffic", axes, _TRAFFIC, **more)


FAMILIES = (
    _traffic(
        {
            "llama": _THIN,
            "gemma3": {"model": "gemma3", **_THIN},
            "deepseek2": {"model": "deepseek2", "?width": 64, "?hidden": 64, "?heads": 2, **_FEW_EXPERTS},
            "qwen3.5": {"model": "qwen3.5", **_THIN, "?state": 32},
            "nemotron-h": {"model": "nemotron-h", **_THIN, "?state": 64, "?state_heads": 3},
        },
        crossed=("model cache", "cache type"),
    ),
    _traffic(
        {
            name: {"model": name}
            for name in ("gemma4-moe", "lfm2", "rwkv7", "deepseek3.2", "qwen4", "deepseek4")
        }
        | SINKS,
        only_in_full=True,
    ),
    Family(
        "size",
        "One size of today's models, in a model that is otherwise thin",
        {
            "size": {
                "width8192": {"?width": 8192, "?heads": 2, "?hidden": 64, "?vocabulary": 260},
                "width7168-experts": {"model": "qwen3-moe", "?width": 7168, "?heads": 1, "?vocabulary": 260}
                | _FEW_EXPERTS,
                "rows28672": {"?width": 64, "?hidden": 28672},
                "rows21504-geglu": {"model": "gemma3", **_THIN, "?hidden": 21504},
                "rows14336-experts": {
                    "model": "qwen3-moe",
                    "?width": 64,
                    "?experts": 3,
                    "?expert_hidden": 14336,
                },
                "heads128": {**_THIN, "?heads": 128, "?kv_heads": 8},
                "heads128-state": {"model": "mamba2", "?width": 64, "?state_heads": 128, "?state_groups": 8},
                "experts512": {"model": "qwen3-moe", "?width": 64, "?experts": 512, "?used": 10},
                "layers94": {**_THIN, "?heads": 1, "?layers": 94},
            },
            "way": {
                "f16-whole": {},
                "q4_0-ramp": {"quantize": "Q4_0", "step": 9, "ramp": True},
            },
        },
        {"?layers": 1, "ctx_size": 64, "batch_size": 64, "score_from": 18, "parity": ["cpu", "fusion"]},
        crossed=("size way",),
    ),
    Family(
        "size",
        "Rows of today's length, in blocks of 256",
        {"size": {"rows14336-q4_k_m": {"?hidden": 14336}}},
        {"?layers": 1, "quantize": "Q4_K_M", "step": 9, "ramp": True, "parity": ["cpu", "repack"]},
    ),
    Family(
        "size",
        "A vocabulary of today's size",
        {"size": {"vocabulary262144": {"?vocabulary": 262_144}}},
        {**_ONE_HEAD, "quantize": "Q4_0", "ctx_size": 32, "batch_size": 32, "parity": ["cpu"]},
    ),
    Family(
        "size",
        "Thousands of tokens in one graph",
        {
            "size": {
                "ubatch4200": {**_ONE_HEAD, "?layers": 2, **long_prompt(4200, ubatch_size=4200)},
                "ubatch2100-experts": {"model": "qwen3-moe", "?width": 64, "?heads": 1, "?head_size": 64}
                | _FEW_EXPERTS
                | long_prompt(2100, ubatch_size=2100, quantize="Q4_0"),
            }
        },
        {"parity": ["ubatches"]},
    ),
    Family(
        "crowd",
        "Dozens of sequences with today's count of heads",
        {"cache": _CACHES, "flash": FLASH, "step": steps("step1 whole")},
        {**_THIN, "?heads": 64, "?kv_heads": 8, "?layers": 1, "parity": ["alone"]}
        | sequences(32, ctx_size=16, score_from=12, batch_size=512),
        crossed=("cache flash",),
    ),
    Family(
        "crowd",
        "Dozens of prompts in one large batch, with today's count of heads",
        {"flash": {f"prompts-{name}": keys for name, keys in FLASH.items()}},
        {**_THIN, "?heads": 64, "?kv_heads": 8, "requires": "gpu", "parity": ["ubatches"]}
        | sequences(32, score_from=60, ubatch_size=2048),
    ),
    Family(
        "grid",
        "A ubatch whose rows, times its heads, experts or groups, pass the 65,535 of a GPU's grid",
        {
            "model": {
                "dense": {"?heads": 8},
                "mixture": {"model": "qwen3-moe", "?experts": 32, "?used": 8, "?expert_hidden": 64},
                "grouped": {"model": "deepseek3", "?layers": 3, "?expert_hidden": 32},
                "hybrid": {"model": "qwen3.5", "?state": 32, "?state_heads": 8},
            },
            "type": values("quantize", ["F16", "Q4_0"]),
        },
        {"?width": 64, "?hidden": 64, "?heads": 2, "requires": "gpu", "parity": ["ubatches"]}
        | long_prompt(8200, ubatch_size=8200, gpu_memory=4),
        crossed=("model type",),
    ),
    Family(
        "context",
        "A long context",
        {
            "way": {
                "8300-ramp": long_prompt(8300, step=9, ramp=True, parity=["cpu"]),
                "2x4150-unified": long_prompt(4150, batch_size=8300, chunks=2, step=1, kv_unified=True),
            }
        },
        {**_ONE_HEAD, "parity": ["cpu"]},
    ),
    Family(
        "context",
        "Another kind of attention, through several whole ubatches",
        {
            "model": {
                "sliding": {"model": "gemma3", "?window": 1024, "?heads": 1, "?head_size": 64},
                "sparse": {"model": "deepseek3.2", "?heads": 2, "?groups": 1, "requires": "gpu"}
                | _FEW_EXPERTS,
                "hybrid": {"model": "qwen3.5", "?heads": 1, "?head_size": 64, "?state": 32},
            }
        },
        {"?width": 64, "?hidden": 64, **long_prompt(2100), "parity": ["cpu"]},
    ),
    Family(
        "context",
        "A context that only a GPU has time for",
        {
            "size": {
                "66000": long_prompt(66000, batch_size=2048, ubatch_size=2048),
                **{
                    f"2x33000-{name}": long_prompt(
                        33000, batch_size=66000, ubatch_size=2048, chunks=2, **keys
                    )
                    for name, keys in _CACHES.items()
                },
            },
            "type": _CACHE_WAYS,
            "step": steps("step1 ramp"),
        },
        {**_THIN, "?heads": 4, "?layers": 1, "requires": "gpu", "gpu_memory": 4, "parity": ["whole-chunk"]},
    ),
    Family(
        "spacious",
        "A cache that is far larger than its text",
        {"cache": _CACHES, "type": _CACHE_WAYS},
        sequences(2, cache_size=20_000, step=3, parity=["plain"]) | _THIN,
    ),
    Family(
        "huge",
        "Sequences that lie over 2 GiB and 2^31 values apart in the cache",
        {"type": _CACHE_WAYS, "step": steps("step1 step12")},
        sequences(3, cache_size=1 << 20, ubatch_size=48, requires="gpu", gpu_memory=20, parity=["plain"])
        | {"?width": 64, "?hidden": 64, "?layers": 1, "?heads": 8, "?kv_heads": 8, "?head_size": 128}
        | {"largest_tensor": 6},
    ),
    Family(
        "huge",
        "Activations of over 2^31 values",
        {"type": values("quantize", ["F16", "Q8_0"], "activations-")},
        long_prompt(16500, ubatch_size=16500, requires="gpu", gpu_memory=40, parity=["ubatches"])
        | {**_THIN, "?hidden": 131072, "largest_tensor": 8.1},
    ),
    Family(
        "singles",
        "One setting apart from the usual ones, so that no other can hide its path",
        {"setting": _UNUSUAL | {"threads": {"threads": 2}}},
        _ACROSS_THE_PADDING | _KINDS_OF_MODEL["dense"] | {"step": 1, "parity": ["cpu"]},
    ),
    Family(
        "pairs",
        "Settings in combination; the family holds every pair",
        _SETTINGS,
        _ACROSS_THE_PADDING | {"parity": ["cpu"]},
        crossed=tuple(map(" ".join, combinations(_SETTINGS, 2))),
        shuffled=True,
    ),
    Family(
        "triples",
        "Settings in combination; the family holds the triples that change the graph",
        _SETTINGS,
        _ACROSS_THE_PADDING | {"parity": ["cpu", "whole-chunk", "alone"]},
        crossed=_TRIPLES,
        shuffled=True,
        only_in_full=True,
    ),
    Family(
        "merged",
        "Experts whose gate and up matrices are one tensor",
        {
            "model": {
                "deepseek2": {"model": "deepseek2", "?heads": 2, "?hidden": 64, "?fused_experts": True},
                "gemma4-moe": {"model": "gemma4-moe", "?head_size": 128},
            },
            "used": values("?used", [1, 2], "used"),
            "type": values("quantize", ["F16", "Q4_0"]),
            "step": steps("step1 ramp whole"),
        },
        {"?experts": 8, "?expert_hidden": 64, "parity": ["cpu", "fusion"]},
        crossed=("used step", "used type"),
    ),
    Family(
        "layout",
        "Tensors as real files have them",
        {
            "layout": {
                "mix": {"?usual_mix": True},
                "mix-experts": {"model": "qwen3-moe", "?experts": 4, "?usual_mix": True},
                "merged-qkv": {"?fused_qkv": True, "?biases": True},
            },
            "step": steps("step1 ramp"),
        },
        {"quantize": "Q4_K_M", "parity": ["cpu", "fusion"]},
    ),
    Family(
        "switches",
        "Each optional path of the backend, on a model deep enough to reuse its memory",
        {
            "model": {"dense": {}, "experts": {"model": "moe"}},  # Qwen3 would meet a known fault
            "way": {
                "f16-step1": {"step": 1},
                "q4_k_m-step1": {"quantize": "Q4_K_M", "step": 1},
                "q4_k_m-ramp": {"quantize": "Q4_K_M", "step": 9, "ramp": True},
            },
        },
        {
            "?layers": 8,
            "?hidden": 256,
            "ctx_size": 64,
            "batch_size": 64,
            "score_from": 18,
            "parity": ["switches"],
        },
        crossed=("model way",),
    ),
)
