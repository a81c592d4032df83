"""Which paths a case runs."""

from pplreg.core.records import Provenance
from pplreg.core.settings import Settings

_LONG_CONTEXT = 1024


def traits_of(model: str, settings: Settings, provenance: Provenance) -> list[str]:
    """Each reads as the end of "only ...". The most telling come first."""
    run, size = provenance.run, settings.scored_at_once
    weight_types = sorted(set(provenance.tensor_types) - {"f32"})
    ops = sorted({op.partition("(")[0] for ops in run.ops.values() for op in ops})
    flags = {
        "token-by-token cases": size == 1,
        "cases with batches of 2 to 8": settings.stepwise and size > 1,
        "cases with batches of up to 8": settings.stepwise,
        "cases with large batches": not settings.stepwise,
        "cases with flash attention on": run.flash_attn is True,
        "cases with flash attention off": run.flash_attn is False,
        "cases with a quantized cache": settings.quantized_cache,
        "cases with several sequences": min(settings.sequences, settings.chunks or settings.sequences) > 1,
        "cases with several ubatches": settings.ubatch_size < min(settings.call_size, settings.ctx_size * 2),
        f"cases with a context over {_LONG_CONTEXT}": settings.ctx_size > _LONG_CONTEXT,
        f"cases with the cache operation {settings.cache_op}": settings.cache_op is not None,
        "cases with room to spare in the cache": settings.cache_size is not None,
        "cases with a unified cache": settings.kv_unified,
        "cases with tensors moved to another device": bool(settings.overrides),
        "cases with partial offload": 0 < run.layers_offloaded < run.layers,
        "cases with the cache on the host": not settings.kv_offload,
    }
    return [
        *(trait for trait, holds in flags.items() if holds),
        *(f"cases with {kind} weights" for kind in weight_types),
        *(f"cases that run {op}" for op in ops),
        f"cases of {model}",
    ]
