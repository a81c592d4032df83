"""The whole space of generated cases: its axes, and the case that a choice along them stands for."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from pplreg.core.case import FIXED, SETTING_KEYS
from pplreg.core.models import WEIGHT_TYPES
from pplreg.core.settings import CACHE_TYPES
from pplreg.inputs.zoo.recipe import Recipe, address_of, parameters_of, recipe_of, row_names

Keys = dict[str, Any]
# The model's row, and a value for some axes, or for any other key. One that is left out has its plain value.
Choice = Mapping[str, Any]

_MIXES = (
    "Q5_K_S",
    "Q4_K_S",
    "Q3_K_L",
    "Q3_K_S",
    "IQ3_M",
    "IQ3_XS",
    "Q2_K_S",
    "IQ2_S",
)  # of types that others have
_COPIES = ("tiny", "head128", "vocab150k")
_OPTIONAL_TENSORS = ("biases", "scales", "fused_qkv")  # few other architectures load them
_MERGING_EXPERTS = ("deepseek2", "deepseek32", "gemma4", "qwen35moe", "qwen4exp")
_ROUTING = ("gating", "selection_bias", "normalized")  # most architectures fix them
# They square their activations, so outliers would reach millions, which overflow any block's scale.
_SQUARING = ("apertus", "nemotron_h", "nemotron_h_moe")
# Its router reads the stream before the norm, so outliers would saturate the experts' scores into ties.
_UNNORMED_ROUTER = "smallthinker"
_BLOCKS = {"F": 1, "BF": 1, "NVFP4": 64, "Q2_0": 64, "Q1_0": 128, "IQ4_NL": 32, "IQ": 256, "TQ": 256}
_SCORED = 24  # tokens; a ramp to 9 needs 45, and traffic as many
_OF_A_CASE = ("imatrix", "env", "requires")
PLAIN_TYPES = ("F32", "F16", "Q8_0", "Q4_0")

# Each axis lists its values, the plainest first.
PARAMETERS: Mapping[str, tuple[Any, ...]] = {
    "layers": (1,),
    "width": (64, 96, 128, 192, 210, 251, 256, 320, 512, 515, 768, 1030),
    "hidden": (32, 64, 96, 131, 160, 256, 333, 352, 544, 768, 1280, 2048),
    "vocabulary": (260, 515, 4099),
    "head_size": (32, 40, 64, 72, 80, 96, 112, 128, 256),
    "heads": (1, 2, 3, 4, 5, 6, 8, 12, 16),
    "kv_heads": (1, 2, 3, 4),
    "rotated": (16, 32),
    "window": (7, 16, 33),
    "yarn": (0.0, 4.0),
    "biases": (False, True),
    "scales": (False, True),
    "fused_qkv": (False, True),
    "magnitude": (300,),
    "usual_mix": (True,),
    "experts": (4, 8, 9, 16, 32, 48, 64, 128, 256),
    "used": (1, 2, 3, 4, 6, 8, 10),
    "expert_hidden": (32, 45, 64, 96, 256, 512),
    "gating": ("softmax", "sigmoid", "sqrt-softplus"),
    "selection_bias": (False, True),
    "normalized": (False, True),
    "fused_experts": (False, True),
    "state": (16, 32, 64, 96, 128, 256),
    "state_heads": (2, 4, 6, 8, 12, 16),
    "state_head_size": (32, 50, 64, 80),
    "state_groups": (1, 2, 3, 4),
}
SETTINGS: Mapping[str, tuple[Any, ...]] = {
    "quantize": tuple(dict.fromkeys((*PLAIN_TYPES, *(name for name in WEIGHT_TYPES if name not in _MIXES)))),
    "step": (1, 2, 3, 4, 5, 8, 9, 16, 17, "ramp"),
    "ctx_size": (32, 48, 75, 130, 300, 560),
    "sequences": (2, 3),
    "ubatch_size": (7, 16, 33, 50),
    "threads": (2, 3, 7, 16, 30),
    "flash_attn": ("off",),
    "cache_type_k": tuple(dict.fromkeys(("f32", "q8_0", *(name for name in CACHE_TYPES if name != "f16")))),
    "cache_op": ("shift", "rewind", "copy", "restore", "mixed", "traffic"),
    "cache_sequence": (1,),
    "traffic_seed": tuple(range(1, 1000)),
    "cache_size": (1000, 20_000),
    "kv_unified": (True,),
    "swa_full": (True,),
    "rope_scaling": ("linear", "yarn"),
    "lora": ("generated",),
    "repack": (False,),
}
OFFLOAD: Mapping[str, tuple[Any, ...]] = {
    "gpu_layers": (0, 1, 2),
    "kv_offload": (False,),
    "op_offload": (False,),
    "cpu_moe": (True,),
}
AXES = {**PARAMETERS, **SETTINGS, **OFFLOAD}
# A GPU divides such work among its blocks in other ways: the layers of real models, and long contexts.
LARGE: tuple[Mapping[str, int], ...] = (
    {"layers": 1, "width": 1536, "hidden": 8960},
    {"layers": 1, "width": 2048, "hidden": 8192},
    {"ctx_size": 1100},
    {"ctx_size": 2100},
)
# One size of today's models, where the others are so small that a CPU has time for it too.
THIN: tuple[Mapping[str, int], ...] = (
    *(
        {"layers": 1, "heads": 2, "hidden": 64, "vocabulary": 260, "width": size}
        for size in (5120, 8192, 16384)
    ),
    *({"layers": 1, "width": 64, "hidden": size} for size in (14336, 18944, 28672, 53248)),
    *({"layers": 1, "width": 64, "heads": size} for size in (40, 64, 96, 128)),
    *({"layers": 1, "width": 64, "experts": size} for size in (160, 384, 512)),
    *({"layers": 1, "width": 64, "vocabulary": size} for size in (128_256, 201_088, 262_144)),
    *(
        {"width": 64, "heads": 1, "hidden": 64, "ctx_size": size, "ubatch_size": size}
        for size in (2100, 4200)
    ),
    {"width": 64, "heads": 1, "hidden": 64, "ctx_size": 8300},
)


def models() -> list[str]:
    return [name for name in row_names() if name not in _COPIES]


@cache
def axes_of(model: str, on_gpu: bool) -> list[str]:
    own, usual = set(parameters_of(model)), recipe_of(model).parameters
    # Each kind of layer must be there, and an architecture either rotates whole heads or does not.
    fixed = {"layers": len(usual["pattern"]) > 1, "rotated": usual["rotated"] == usual["head_size"]}
    lacks = {
        "swa_full": "window",
        "cpu_moe": "experts",
        "rope_scaling": "rotated",
        "cache_type_k": "heads",
    }
    fixed["head_size"] = recipe_of(model).architecture.startswith("deepseek4")  # a constant of the design
    fixed["magnitude"] = recipe_of(model).architecture in (*_SQUARING, _UNNORMED_ROUTER)
    fixed |= dict.fromkeys(_ROUTING, recipe_of(model).architecture != "deepseek2")
    fixed["fused_experts"] = recipe_of(model).architecture not in _MERGING_EXPERTS
    fixed |= dict.fromkeys(_OPTIONAL_TENSORS, recipe_of(model).architecture != "llama")
    settings = [*SETTINGS, *(OFFLOAD if on_gpu else ())]
    return [
        *(name for name in PARAMETERS if name in own and not fixed.get(name)),
        *(name for name in settings if lacks.get(name, "seed") in own),
    ]


def block_of(weight_type: str) -> int:
    usual = 256 if "_K" in weight_type else 32
    return next((size for start, size in _BLOCKS.items() if weight_type.startswith(start)), usual)


def heads_fill_the_width(model: str) -> bool:
    """Most architectures whose heads do so by default demand it."""
    usual = recipe_of(model).parameters
    attends = "head_size" in parameters_of(model) and recipe_of(model).architecture != "llama"
    return bool(attends and usual["heads"] * usual["head_size"] == usual["width"])


def _address(choice: Choice) -> str:
    names = dict.fromkeys((*PARAMETERS, *parameters_of(choice["model"])))
    return address_of(choice["model"], {name: choice[name] for name in names if name in choice})


def recipe(choice: Choice) -> Recipe:
    return recipe_of(_address(choice))


def keys_of(choice: Choice) -> Keys:
    """As a suite file would give them."""
    keys = {
        name: choice[name] for name in (*SETTINGS, *OFFLOAD, *SETTING_KEYS, *_OF_A_CASE) if name in choice
    }
    keys |= {"env": dict(keys["env"])} if "env" in keys else {}
    size, count = keys.pop("ctx_size", 64), keys.pop("sequences", 1)
    if keys.get("step") == "ramp":
        keys |= {"step": 9, "ramp": True}
    if not (is_traffic := keys.get("cache_op") == "traffic"):
        keys = {name: value for name, value in keys.items() if not name.startswith("traffic_")}
    if "cache_type_k" in keys and "flash_attn" not in keys:
        keys.setdefault("cache_type_v", keys["cache_type_k"])
    if "rope_scaling" in keys:
        keys = {
            "rope_scale": 4.0,
            **({"yarn_orig_ctx": 256} if keys["rope_scaling"] == "yarn" else {}),
            **keys,
        }
    return {
        "model": f"generated://{_address(choice)}",
        "corpus": FIXED,
        "ctx_size": size,
        "batch_size": size * count,
        "score_from": max(size // 4, size - _SCORED * (2 if "ramp" in keys or is_traffic else 1)),
        "chunks": count,
        "threads": 1,
        "flash_attn": "on",
        "split_mode": "none",
        **keys,
    }
