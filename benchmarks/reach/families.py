"""The candidates that reach each architecture, type and kernel."""

from benchmarks.reach.axes import (
    FLASH,
    Q8_CACHE,
    SINKS,
    Family,
    long_prompt,
    models,
    sequences,
    steps,
    values,
)
from benchmarks.reach.known_faults import CASES
from pplreg.core.settings import CACHE_TYPES
from pplreg.inputs.zoo.recipe import row_names

_BLOCKS = {
    1: "F32 F16 BF16 F8_E4M3",
    32: "Q8_0 Q5_1 Q5_0 Q4_1 Q4_0 IQ4_NL MXFP4_MOE",
    64: "NVFP4 Q2_0",
    128: "Q1_0",
    256: "Q6_K Q5_K_M Q4_K_M Q3_K_M Q2_K IQ4_XS IQ3_S IQ3_XXS IQ2_M IQ2_XS IQ2_XXS IQ1_M IQ1_S TQ2_0 TQ1_0",
}
_TYPES = values("quantize", " ".join(_BLOCKS.values()).split())
_ODD_ROWS = {
    name.lower(): {"quantize": name, "?hidden": block * (541 // block | 1)}
    for block, names in _BLOCKS.items()
    for name in names.split()
}
_COMMON_TYPES = values("quantize", ["F16", "BF16", "Q8_0", "Q4_0", "Q4_K_M", "Q6_K", "IQ4_XS", "MXFP4_MOE"])
_RELEASED = ("tiny", "head128", "moe", "vocab150k")
_EVERY_MODEL = models(" ".join(name for name in row_names() if name not in _RELEASED))


FAMILIES = (
    Family("known", "A fault of the pinned engine", {"fault": CASES}),
    Family(
        "",
        "{about}",
        {
            "model": _EVERY_MODEL,
            "way": {
                "whole": {"parity": ["cpu", "flash-attn", "threads"]},
                "step1": {"step": 1, "parity": ["cpu", "whole-chunk", "fusion", "graphs"]},
                # All that the other two leave plain, at once, as a server would run the model.
                "served": sequences(2, step=12, quantize="Q4_0", threads=3, **Q8_CACHE),
            },
        },
        crossed=("model way",),
    ),
    Family(
        "",
        "{about}",
        {
            "model": _EVERY_MODEL,
            "way": {
                "nofa-ramp": {"flash_attn": "off", "step": 9, "ramp": True},
                "sequences": sequences(3, ubatch_size=50, step=2, parity=["cpu", "alone"]),
                "q4_0-ramp": {"quantize": "Q4_0", "step": 9, "ramp": True},
                "long": long_prompt(330, ubatch_size=290),
            },
        },
        spare=tuple(_EVERY_MODEL),
    ),
    Family(
        "odd-blocks",
        "A weight type's plain dot product, with an odd count of blocks and of rows",
        {"type": _ODD_ROWS, "step": steps("step1")},
        {"?layers": 1, "?vocabulary": 515, "repack": False, "parity": ["cpu"]},
    ),
    Family(
        "long-rows",
        "A weight type at each small batch size, with rows of 2,048",
        {"type": _TYPES, "step": steps("ramp")},
        {"?layers": 1, "?hidden": 2048, "parity": ["cpu", "repack"]},
    ),
    Family(
        "batches",
        "A weight type on both sides of the larger thresholds of batch size, with rows that fill no tile",
        {
            "type": _ODD_ROWS,
            "step": {**steps("step16 step17 step33"), "long": long_prompt(200)},
        },
        {"?layers": 1, "?vocabulary": 515, "parity": ["cpu", "repack"]},
        spare=tuple(_ODD_ROWS),
    ),
    Family(
        "experts",
        "A weight type as experts",
        {"type": _TYPES, "step": steps("ramp")},
        {"model": "qwen3-moe", "?experts": 4, "?head_size": 64, "parity": ["cpu", "repack"]},
    ),
    Family(
        "experts",
        "A weight type as experts",
        {"type": _TYPES, "step": {**steps("step1 step17"), "long": long_prompt(600, ubatch_size=600)}},
        {"model": "qwen3-moe", "?experts": 4, "?head_size": 64, "parity": ["cpu", "repack"]},
        spare=tuple(name for name in _TYPES if name not in _COMMON_TYPES),
    ),
    Family(
        "wide",
        "One layer of a real model's size",
        {"type": values("quantize", ["Q4_K_M", "Q8_0", "F16"]), "step": steps("ramp whole")},
        {"?layers": 1, "?width": 2048, "?hidden": 8192, "?kv_heads": 8, "parity": ["cpu"]},
        spare=("q8_0",),
    ),
    Family(
        "few-rows",
        "Matrices of a few rows for each thread",
        {
            "type": _COMMON_TYPES | values("quantize", ["IQ4_NL"]),
            "model": {"dense": {"?hidden": 96}, "experts": {"model": "qwen3-moe", "?experts": 16}},
            "threads": values("threads", [7, 16, 30], "t"),
        },
        {"?layers": 1, "step": 9, "ramp": True, "requires": "cpu", "parity": ["threads"]},
        crossed=("model threads",),
    ),
    Family(
        "odd-width",
        "A width that is no multiple of a vector",
        {
            "model": {
                "falcon": {"model": "falcon", "?width": 210, "?head_size": 70, "?hidden": 333},
                "gemma3": {"model": "gemma3", "?width": 251, "?hidden": 333, "?head_size": 64},
                "gpt-oss": {"model": "gpt-oss", "?width": 250, "?expert_hidden": 45, "?experts": 9},
                "mamba2": {"model": "mamba2", "?width": 250, "?state_head_size": 50, "?state_heads": 6},
                "llama": {"?width": 1031, "?heads": 4, "?hidden": 131},
                "mpt": {"model": "mpt", "?width": 1030, "?head_size": 206, "?hidden": 131, "?layers": 1},
            },
            "step": steps("ramp step1"),
        },
        {"flash_attn": "off", "parity": ["cpu", "threads"]},
    ),
    Family(
        "attention",
        "A head size, with a grouping of heads",
        {
            "size": values("?head_size", [64, 80, 96, 112, 128, 256], "head"),
            "group": {
                f"group{n}": {"?heads": n * (1 + (n < 5)), "?kv_heads": 1 + (n < 5)}
                for n in (1, 2, 3, 4, 6, 8, 12, 16)
            },
            "step": steps("step1 ramp whole step17"),
            "context": {"short": {}, "long": long_prompt(560)},
        },
        {"?hidden": 64, "parity": ["cpu", "flash-attn"]},
    ),
    Family(
        "odd-head",
        "A head size that fills no whole tile of the tensor cores",
        {
            "size": values("?head_size", [40, 72], "head"),
            "group": {f"group{n}": {"?heads": 4, "?kv_heads": 4 // n} for n in (1, 4)},
            "step": steps("step1 ramp whole"),
        },
        {"?hidden": 64, "parity": ["cpu", "flash-attn"]},
    ),
    Family(
        "odd-head",
        "A head size that fills no whole vector of a CPU, as OpenLLaMA's",
        {"step": {f"head100-{name}": keys for name, keys in steps("ramp whole").items()}},
        {"?head_size": 100, "?heads": 2, "?hidden": 64, "requires": "cpu", "parity": ["flash-attn"]},
    ),
    Family(
        "attention",
        "An option of attention",
        {
            "model": models("gemma2 gpt-oss bloom mimo2 gemma4"),
            "way": {
                "nofa": {"flash_attn": "off"},
                "long-step1": long_prompt(560, step=1, ubatch_size=128, threads=2),
                "swa-full": long_prompt(330, step=3, ubatch_size=64, swa_full=True),
                "q8_0-cache": {**Q8_CACHE, "step": 9, "ramp": True},
                "sequences": sequences(2, step=1),
            },
        },
        {"parity": ["cpu", "whole-chunk"]},
    ),
    Family(
        "latent",
        "Latent attention",
        {
            "heads": values("?heads", [2, 16, 20], "heads"),
            "type": values("quantize", ["F16", "Q8_0", "BF16"]),
            "flash": FLASH,
            "step": steps("step1 ramp whole"),
        },
        {"model": "deepseek2", "?experts": 16, "?layers": 1, "parity": ["cpu", "repack"]},
    ),
    Family(
        "sparse",
        "Attention to chosen tokens, among many",
        {
            "model": {
                "deepseek3.2": {"model": "deepseek3.2", "?layers": 1, "?indexer_top": 256},
                "qwen4": {"model": "qwen4", "?indexer_top": 256},
            },
            "way": {
                "long": long_prompt(1100, ubatch_size=1100),
                "long-step1": long_prompt(1100, step=1),
                "longer-step2": long_prompt(4200, step=2),
                "bf16-cache": {"cache_type_k": "bf16", "cache_type_v": "bf16", "?indexer_top": 32},
            },
        },
        {"parity": ["cpu"]},
        spare=("longer-step2", "long", "long-step1"),
    ),
    Family(
        "sparse",
        "Attention to chosen tokens, at a size that has a kernel of its own",
        {
            "size": {
                "blocks-of-32": {"model": "minimax3", "?indexer_block": 32, **long_prompt(330)},
                "gathered": {
                    "model": "deepseek3.2",
                    "?layers": 1,
                    "?heads": 16,
                    "?indexer_top": 256,
                    "requires": "gpu",
                    **long_prompt(4200, step=1, parity=["flash-attn"]),
                },
            }
        },
        {"parity": ["cpu"]},
    ),
    Family(
        "cache",
        "A type of cache",
        {
            "type": {
                **{
                    name: {"cache_type_k": name, "cache_type_v": name}
                    for name in CACHE_TYPES
                    if name != "f16"
                },
                "q8_0-q4_0": {"cache_type_k": "q8_0", "cache_type_v": "q4_0"},
                "q8_0-nofa": {"cache_type_k": "q8_0", "flash_attn": "off"},
                "q5_1-nofa": {"cache_type_k": "q5_1", "flash_attn": "off"},
                "bf16-nofa": {"cache_type_k": "bf16", "cache_type_v": "bf16", "flash_attn": "off"},
            },
            "size": values("?head_size", [64, 128, 256], "head"),
            "step": steps("step1 ramp"),
        },
        {"model": "qwen3", "?hidden": 64, "parity": ["cpu", "whole-chunk"]},
    ),
    # Attention sees the cells in use, in steps of 256. Below that size, every cache looks full.
    Family(
        "part-full",
        "Several sequences whose caches have room left, so that attention reads them with gaps between",
        {
            "type": {
                **FLASH,
                **{name: {"cache_type_k": name, "cache_type_v": name} for name in ("q8_0", "q4_0", "bf16")},
            },
            "model": {
                "llama": {"?layers": 1},
                "qwen3": {"model": "qwen3", "?layers": 1},
                "gpt-oss": {"model": "gpt-oss", "swa_full": True},
            },
            "step": steps("step1 step12"),
        },
        sequences(2, ctx_size=264, batch_size=528, score_from=240, parity=["cpu", "alone"]),
    ),
    Family(
        "routing",
        "A way to choose experts",
        {
            "experts": {
                f"of{n}": {"?experts": n, "?used": used}
                for n, used in ((8, 2), (16, 4), (48, 6), (64, 10), (128, 8), (256, 8))
            },
            "gating": values("?gating", ["softmax", "sigmoid", "sqrt-softplus"]),
            "bias": {"biased": {"?selection_bias": True}, "unbiased": {"?selection_bias": False}},
            "groups": {"grouped": {"?groups": 2, "?groups_used": 1}, "flat": {}},
            "weights": {"normalized": {"?normalized": True}, "raw": {}},
            "step": steps("step1 ramp whole"),
        },
        {"model": "deepseek2", "?heads": 2, "?expert_hidden": 32, "?hidden": 64, "parity": ["cpu", "fusion"]},
        crossed=("gating bias",),
    ),
    Family(
        "state",
        "A size of recurrent state",
        {
            "model": {
                **{
                    f"mamba2-{n}": {"model": "mamba2", "?state": n, "?state_groups": g}
                    for n, g in ((64, 1), (96, 4), (256, 2))
                },
                **{f"delta-{n}": {"model": "qwen3.5", "?state": n} for n in (32, 64)},
                "delta-wide": {"model": "qwen3.5", "?state_heads": 32, "?state_groups": 16},
                "rwkv6-128": {"model": "rwkv6", "?head_size": 128},
                "rwkv7-128": {"model": "rwkv7", "?head_size": 128},
            },
            "way": {"ramp": {"step": 9, "ramp": True}, "long": long_prompt(330)},
        },
        {"parity": ["cpu", "whole-chunk"]},
    ),
    Family(
        "server",
        "What a server does to the cache",
        {
            "op": values("cache_op", ["shift", "rewind", "copy", "restore", "mixed"]),
            "model": models("llama3 gemma3 phi2 deepseek3 qwen3.5 nemotron-h lfm2 rwkv7 deepseek4") | SINKS,
            "cache": {"apart": {}, "unified": {"kv_unified": True}},
            "type": {**FLASH, "q8_0": Q8_CACHE},
            "sequence": values("cache_sequence", [0, 1], "seq"),
        },
        sequences(2, step=3, parity=["cpu", "plain"]),
        crossed=("op cache", "op type", "op sequence"),
    ),
    # A shift turns the keys again, by code of its own for each kind of RoPE.
    Family(
        "shift",
        "A context shift",
        {"model": models("llama3 qwen3 gemma3 gemma4 phi2 glm4 deepseek3 llama4") | SINKS},
        {"cache_op": "shift", "parity": ["cpu", "plain"]},
    ),
    Family(
        "rope",
        "RoPE scaling",
        {
            "model": models("llama qwen3 qwen2-vl"),
            "scaling": {
                "linear": {"rope_scaling": "linear", "rope_scale": 4.0},
                "yarn": {"rope_scaling": "yarn", "rope_scale": 4.0, "yarn_orig_ctx": 256},
                "base": {"rope_freq_base": 100.0},
            },
        },
        {"step": 9, "ramp": True, "parity": ["cpu"]},
    ),
    Family(
        "outliers",
        "Activations whose squares and sums overflow half precision",
        {
            "model": models("llama gemma3 qwen3-moe"),
            "type": values("quantize", ["F16", "Q8_0", "Q4_K_M", "Q5_1"]),
            "step": steps("ramp whole"),
        },
        {"?magnitude": 300, "parity": ["cpu"]},
    ),
    Family(
        "outliers",
        "Expert activations that the engine scales down",
        {"step": steps("whole")},
        {"model": "mistral4", "?magnitude": 1000, "?experts": 8, "?used": 2, "parity": ["cpu"]},
    ),
    Family(
        "overflow",
        "Matmuls whose results are beyond half precision, which the engine asks to add up in a wider type",
        {"type": values("quantize", ["F16", "Q4_0"])},
        {
            "model": "glm4",
            "?magnitude": 300,
            "?output_gain": 200.0,
            "requires": "gpu",
            "parity": ["whole-chunk"],
            "step": 24,
        },
    ),
    Family(
        "vocabulary",
        "A large vocabulary",
        {"type": values("quantize", ["F16", "Q8_0"]), "step": steps("ramp")},
        {"?vocabulary": 151_937, "?width": 64, "?layers": 1, "parity": ["cpu"]},
        spare=("f16",),
    ),
    Family(
        "extras",
        "What is added to a matmul",
        {
            "extra": {
                "lora": {"lora": "generated"},
                "lora-experts": {"model": "qwen3-moe", "?experts": 8, "lora": "generated"},
                "biases": {"?biases": True},
                "scales": {"?scales": True},
            },
            "type": values("quantize", ["F16", "Q4_0", "NVFP4"]),
            "step": steps("step1 whole"),
        },
        {"parity": ["cpu", "fusion"]},
    ),
    Family(
        "placed",
        "Tensors that are kept apart from their layer",
        {
            "place": {
                "host-experts": {"model": "qwen3-moe", "?experts": 8, "cpu_moe": True},
                "host-gate": {"override_tensor": "ffn_gate=CPU"},
                "gpu-embedding": {"override_tensor": "token_embd=GPU"},
                "half-hybrid": {"model": "qwen3.5", "?layers": 4, "gpu_layers": 3},
            },
            "type": values("quantize", ["F16", "Q4_0", "Q4_K_M"]),
            "step": steps("step1 whole"),
        },
        {"requires": "gpu", "parity": ["cpu"]},
        crossed=("place step",),
    ),
    Family(
        "copied",
        "Weights that stay on the host and are copied in for each batch, with rows that need padding",
        {
            "model": {
                "dense": {"?width": 320, "?hidden": 352},
                "experts": {"model": "qwen3-moe", "?experts": 8, "?width": 320, "?expert_hidden": 96},
            },
            "type": values("quantize", ["F16", "Q8_0", "Q4_0", "Q4_1"]),
        },
        {"requires": "gpu", "gpu_layers": 0, "repack": False, "parity": ["cpu"]},
        crossed=("model type",),
    ),
    Family(
        "sorted",
        "A choice of so many tokens that sorting it takes other kernels",
        {
            "size": {
                "1100-step2": {"?indexer_top": 1100, **long_prompt(2400, step=2, ubatch_size=1200)},
                "5000-step1": {"?indexer_top": 5000, **long_prompt(10400, step=1, ubatch_size=2048)},
            }
        },
        {"model": "deepseek4.1", "?layers": 1, "requires": "gpu", "parity": ["whole-chunk"]},
        only_in_full=True,
    ),
    Family(
        "split",
        "A model that is split over several GPUs",
        {
            "mode": values("split_mode", ["layer", "tensor"]),
            "model": {
                "llama": {"?width": 1024, "?hidden": 1024},
                "qwen3-moe": {"model": "qwen3-moe", "?experts": 8, "?heads": 4, "?expert_hidden": 512},
                "qwen3.5": {"model": "qwen3.5", "?heads": 4},
            },
            "way": {"step1": {"step": 1}, "long": long_prompt(600, ubatch_size=600, quantize="Q8_0")},
        },
        {"requires": "multi-gpu", "parity": ["cpu"]},
        crossed=("mode way", "mode model"),
        only_in_full=True,
    ),
)
