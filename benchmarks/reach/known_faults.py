"""The faults of the pinned engine: a case that shows each, and how the other cases keep clear of them."""

from typing import Any

from pplreg.inputs.zoo.recipe import Recipe

Keys = dict[str, Any]

_ON_AMX = {"known_platforms": ["cpu-*amx*"]}
_AMX_ABORT = {"known": "with AMX, no backend takes a matmul of a weight for each head", **_ON_AMX}
_AMX_SEQUENCES = {"known": "the AMX matmul gets several sequences of a recurrent model wrong", **_ON_AMX}
_AMX_ONE_BLOCK = {"known": "the AMX matmul adds stale memory to rows of a single block", **_ON_AMX}
_RACE = {"known": "with CUDA graphs, flash attention to a shared cache races", "known_platforms": ["cuda-*"]}
_WEIGHTS_FOR_EACH_HEAD = {"attn_k_b.weight", "attn_output_a.weight"}

CASES: dict[str, Keys] = {
    "repack-one-latent-head": {
        "model": "deepseek2",
        "?heads": 1,
        "quantize": "Q4_0",
        "parity": ["cpu", "repack"],
        "known": "the repacked matmul takes four rows of activations as adjacent",
        "known_platforms": ["cpu-*"],
    },
    "shift-yarn": {
        "model": "gpt-oss",
        "cache_op": "shift",
        "parity": ["plain"],
        "known": "a shift scales the keys by RoPE's attention factor a second time",
    },
    "shift-latent-q8_0": {
        "model": "deepseek2",
        "cache_op": "shift",
        "cache_type_k": "q8_0",
        "cache_type_v": "q8_0",
        "parity": ["plain"],
        "repack": False,
        "known": "a shift undoes a Hadamard rotation that quantized latent keys never got",
    },
    "qrwkv6-sequences": {
        "model": "qrwkv6",
        **{"ctx_size": 64, "score_from": 40, "batch_size": 192, "chunks": 3, "step": 2},
        "parity": ["alone"],
        "known": "the token shift of several sequences is stored as if its rows were adjacent",
    },
    "amx-latent": {"model": "deepseek2", "?heads": 2, "?experts": 16, "parity": ["cpu"], **_AMX_ABORT},
}

# Labels that do not go together: the engine refuses them, or they meet one of these faults.
APART = (
    {"phi2", "q8_0"},
    {"rewind", "rwkv7"},
    {"shift", "deepseek4"},
    {"shift", "qwen3.5"},
    {"shift", "deepseek3", "q8_0"},
    *({"qrwkv6", way} for way in ("sequences", "served")),
    *({"gemma4", way} for way in ("sequences", "long-step1", "swa-full")),
)
# Labels of cases that meet a fault on some platforms, and are needed on the others.
_MEET: tuple[tuple[set[str], Keys], ...] = (
    ({"gemma4", "step1"}, _RACE),
    ({"gemma4", "served"}, {"step": 24}),  # a single step replays no graph
    *(({"recurrent", way}, _AMX_SEQUENCES) for way in ("sequences", "served")),
)


# Older engines load these models, and then abort on them or compute something else.
_TOO_NEW = ({"bonsai"}, {"nemotron-h"}, {"mamba2", "odd-width"}, {"sqrt-softplus"})
_WRONG_IN_9222 = ({"rewind", "qwen3.5"}, {"shift", "llama4"})


def for_older_engines(labels: set[str]) -> Keys:
    if any(some <= labels for some in _TOO_NEW):
        return {"needs_architecture": "deepseek41"}
    if any(some <= labels for some in _WRONG_IN_9222):
        return {"known": "build 9222 gets this cache operation wrong", "known_engines": ["3c585b3*"]}
    return {}


def around_faults(labels: set[str], keys: Keys, recipe: Recipe) -> Keys:
    """The keys that a case needs for the pinned engine to pass it."""
    if "known" in keys:
        return {}
    if any(_WEIGHTS_FOR_EACH_HEAD & set(layer) for layer in recipe.layers):
        # Other x86 CPUs repack only Q4_0 of the types that these models are run in.
        return _AMX_ABORT if keys.get("quantize") == "Q4_0" else {"repack": False}
    shared = any("ffn_down_shexp.weight" in layer for layer in recipe.layers)
    if shared and recipe.parameters["expert_hidden"] == 32 and keys.get("quantize") in ("Q4_0", "Q8_0"):
        return _AMX_ONE_BLOCK
    return next((more for some, more in _MEET if some <= labels), {})
