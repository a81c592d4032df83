"""The other ways to compute a case. Each gives None where the case has no such twin."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from pplreg.checks.trial import Trial
from pplreg.core.backends import backend_named
from pplreg.core.case import TwinKind
from pplreg.core.findings import Twin
from pplreg.core.runs import RunRequest

Way = tuple[str, str, RunRequest] | None  # what to call the case, what to call the twin, and its run

_MANY_THREADS = 5  # the same on every machine, and a count that divides few shapes evenly
_MOST_WORK_FOR_ONE_THREAD = 1e11  # about seven seconds


def _on_cpu(trial: Trial) -> Way:
    backend = trial.prepared.engine.backend
    wanted = backend != "cpu" and trial.cpu_twin
    return (backend, "the CPU", trial.prepared.request(backend="cpu")) if wanted else None


def _differs_alone(trial: Trial) -> bool:
    return trial.prepared.case.settings.kv_unified and trial.prepared.model.facts.may_fall_back_to_dense


def _whole_chunk(trial: Trial) -> Way:
    settings = trial.prepared.case.settings
    if not (settings.step or settings.stepwise) or (settings.spare_sequences and _differs_alone(trial)):
        return None
    size = settings.scored_at_once
    side = (
        "token by token" if size == 1 else f"decoding in batches of {'1 to ' if settings.ramp else ''}{size}"
    )
    return side, "the whole chunk at once", trial.prepared.request(settings.whole_chunk())


def _flash_attention(trial: Trial) -> Way:
    settings, is_on = trial.prepared.case.settings, trial.run.info.flash_attn
    by_design = trial.prepared.model.facts.may_fall_back_to_dense
    if is_on is None or settings.quantized_cache or by_design or settings.split_mode == "tensor":
        return None
    flipped = replace(settings, flash_attn="off" if is_on else "on")
    own = f"flash attention {'on' if is_on else 'off'}"
    return own, f"flash attention {flipped.flash_attn}", trial.prepared.request(flipped)


def _plain(trial: Trial) -> Way:
    settings = trial.prepared.case.settings
    if not settings.cache_op or _differs_alone(trial):
        return None
    return (
        f"the cache operation {settings.cache_op}",
        "plain decoding",
        trial.prepared.request(settings.plain()),
    )


def _alone(trial: Trial) -> Way:
    settings = trial.prepared.case.settings
    if (together := len(trial.prepared.batches[0])) < 2 or _differs_alone(trial):
        return None
    alone = replace(settings.plain(), batch_size=settings.ctx_size)
    return f"{together} sequences in a batch", "each sequence alone", trial.prepared.request(alone)


def _repack(trial: Trial) -> Way:
    if not trial.run.repacked:
        return None
    request = trial.prepared.request(replace(trial.prepared.case.settings, repack=False))
    return "repacking on", "repacking off", request


def _switched_off(what: str, name: str | None, trial: Trial) -> Way:
    engine, request = trial.prepared.engine, trial.prepared.request()
    if not name or name in trial.run.info.env or not engine.contents.holds(name):
        return None
    job = replace(request.job, env=tuple(sorted((*request.job.env, (name, "1")))))
    return f"{what} on", f"{what} off ({name}=1)", replace(request, job=job)


def _fusion(trial: Trial) -> Way:
    return _switched_off("fusion", backend_named(trial.prepared.engine.backend).fusion_switch, trial)


def _graphs(trial: Trial) -> Way:
    settings = trial.prepared.case.settings
    repeats = settings.ctx_size - settings.first_scored > 2 * settings.scored_at_once  # or none is replayed
    switch = backend_named(trial.prepared.engine.backend).graphs_switch
    return _switched_off("CUDA graphs", switch, trial) if repeats and not settings.ramp else None


def _threads(trial: Trial) -> Way:
    prepared, own = trial.prepared, trial.run.info.threads
    settings = replace(prepared.case.settings, threads=1 if own > 1 else _MANY_THREADS)
    if prepared.engine.backend != "cpu" or prepared.work(settings) > _MOST_WORK_FOR_ONE_THREAD:
        return None
    sides = [f"{count} threads" if count != 1 else "one thread" for count in (own, settings.threads)]
    return sides[0], sides[1], prepared.request(settings)


_WAYS: Mapping[TwinKind, Callable[[Trial], Way]] = {
    "cpu": _on_cpu,
    "whole-chunk": _whole_chunk,
    "flash-attn": _flash_attention,
    "plain": _plain,
    "alone": _alone,
    "repack": _repack,
    "fusion": _fusion,
    "graphs": _graphs,
    "threads": _threads,
}


def twin_of(trial: Trial, kind: TwinKind) -> tuple[Twin, RunRequest] | None:
    way = _WAYS[kind](trial)
    return (Twin(kind, way[0], way[1]), way[2]) if way else None
