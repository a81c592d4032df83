"""The other ways to compute a case. Each gives None where the case has no such twin."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

from pplreg.checks.trial import Trial
from pplreg.core.backends import backend_named
from pplreg.core.case import TwinKind
from pplreg.core.findings import Twin
from pplreg.core.runs import RunRequest
from pplreg.core.settings import Settings

Way = tuple[str, str, RunRequest] | None  # what to call the case, what to call the twin, and its run

_MANY_THREADS = 5  # the same on every machine, and a count that divides few shapes evenly
_MOST_WORK_FOR_ONE_THREAD = 1e11  # about seven seconds


def on_cpu(trial: Trial) -> Way:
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
    if settings == settings.plain() or _differs_alone(trial):
        return None
    side = f"the cache operation {settings.cache_op}" if settings.cache_op else "a cache with room to spare"
    return side, "plain decoding", trial.prepared.request(settings.plain())


def _ubatches(trial: Trial) -> Way:
    settings, usual = trial.prepared.case.settings, Settings.ubatch_size
    if (size := min(settings.ubatch_size, settings.call_size)) <= usual:
        return None
    request = trial.prepared.request(replace(settings, ubatch_size=usual))
    return f"ubatches of {size}", f"ubatches of {usual}", request


def _dirty(trial: Trial) -> Way:
    return ("clean memory", "dirty memory", trial.second_pass(trial.run, True)) if trial.gets_dirty else None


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


def _with_variable(trial: Trial, name: str | None) -> RunRequest | None:
    """None where the engine does not read it, or the user has set it."""
    request = trial.prepared.request()
    if not name or name in trial.run.info.env or not trial.prepared.engine.contents.holds(name):
        return None
    return replace(request, job=replace(request.job, env=tuple(sorted((*request.job.env, (name, "1"))))))


def _switched_off(what: str, name: str | None, trial: Trial) -> Way:
    request = _with_variable(trial, name)
    return (f"{what} on", f"{what} off ({name}=1)", request) if request else None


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
    "cpu": on_cpu,
    "whole-chunk": _whole_chunk,
    "flash-attn": _flash_attention,
    "plain": _plain,
    "alone": _alone,
    "repack": _repack,
    "fusion": _fusion,
    "graphs": _graphs,
    "threads": _threads,
    "ubatches": _ubatches,
    "dirty": _dirty,
}


def _switches(trial: Trial, names: Iterable[str]) -> Iterator[tuple[Twin, RunRequest]]:
    for name in dict.fromkeys(names):
        if request := _with_variable(trial, name):
            yield Twin("switches", f"{name} unset", f"{name}=1", name), request


def twins_of(trial: Trial, kinds: Iterable[TwinKind]) -> Iterator[tuple[Twin, RunRequest]]:
    """A switch that the branch adds is tried on every case, as it is not known which reach its path."""
    engine, switches = trial.prepared.engine, list[str]()
    for kind in dict.fromkeys(kinds):
        if kind == "switches":
            switches += engine.contents.optional_paths(engine.backend)
        elif way := _WAYS[kind](trial):
            yield Twin(kind, way[0], way[1]), way[2]
    yield from _switches(trial, [*switches, *trial.added_switches])


def same_twin(trial: Trial, twin: Twin) -> tuple[Twin, RunRequest] | None:
    """Of another engine's trial."""
    found = _switches(trial, [twin.switch]) if twin.switch else twins_of(trial, [twin.kind])
    return next((each for each in found if each[0].subject == twin.subject), None)
