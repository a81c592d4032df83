"""Which paths a case runs, what failing cases share, and which ops have left the GPU."""

from collections.abc import Sequence

from pplreg.core.records import Provenance
from pplreg.core.result import CaseResult, Verdict
from pplreg.core.settings import Settings

_LONG_CONTEXT = 1024
_MOST_TRAITS = 3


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
        "cases with partial offload": 0 < run.layers_offloaded < run.layers,
        "cases with the cache on the host": not settings.kv_offload,
    }
    return [
        *(trait for trait, holds in flags.items() if holds),
        *(f"cases with {kind} weights" for kind in weight_types),
        *(f"cases that run {op}" for op in ops),
        f"cases of {model}",
    ]


def _blames_itself(case: CaseResult) -> bool:
    failed = [parity for parity in case.parity if parity.comparison.failed]
    return case.verdict is not Verdict.INCONSISTENT or any(parity.at_fault != "twin" for parity in failed)


def what_failures_share(cases: Sequence[CaseResult]) -> str | None:
    ran = [case for case in cases if case.traits]
    failed = [case for case in ran if case.exit_code == 1 and _blames_itself(case)]
    rest = [case for case in ran if case.exit_code == 0]
    if len(failed) < 2:
        return None
    if not rest:
        return "every case that ran fails, so look at what all paths share"
    shared = [trait for trait in failed[0].traits if all(trait in case.traits for case in failed)]
    chosen: list[str] = []
    while shared and rest and len(chosen) < _MOST_TRAITS:  # each time, the trait that rules most passes out
        best = min(shared, key=lambda trait: sum(trait in case.traits for case in rest))
        remaining = [case for case in rest if best in case.traits]
        if len(remaining) == len(rest):
            break
        chosen.append(best)
        rest = remaining
    if not chosen and len(failed) >= 2 * len(rest):
        return "most cases fail, on every kind of path, so look at what all paths share"
    if not chosen:
        return f"the {len(failed)} failing cases share no path that the passing ones lack"
    return (
        f"only {', and of those only '.join(chosen)} fail ({len(failed)} of {len(failed) + len(rest)} "
        "such cases)"
    )


def newly_on_cpu(before: Provenance, now: Provenance) -> list[str]:
    """Ops that ran only on the GPU in the baseline, and now run on the CPU."""
    if now.run.backend == "cpu" or before.run.backend != now.run.backend:
        return []
    was_offloaded = set(before.run.ops.get(before.run.backend, [])) - set(before.run.ops.get("cpu", []))
    return sorted(was_offloaded & set(now.run.ops.get("cpu", [])))
