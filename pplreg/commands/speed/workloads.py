"""What to time where no model is named: generated layers of a real size that run the changed kernels."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from typing import NamedTuple

from pplreg.commands import coverage
from pplreg.commands.coverage.base import base_of
from pplreg.commands.coverage.probing import Prober
from pplreg.core.case import GENERATED, SAMPLE, Case
from pplreg.core.changes import ops_named_by
from pplreg.core.cover import greedy_cover
from pplreg.core.errors import UsageError, suggest
from pplreg.core.runs import RunFailed, RunFailure
from pplreg.core.speed import Regime
from pplreg.inputs.suite import load_suite, make_case
from pplreg.inputs.zoo.recipe import address_of, parse_address, recipe_of
from pplreg.runner.prepared import PreparedCase
from pplreg.runner.runner import Runner

REGIMES: tuple[Regime, ...] = ("prompt", "small batches", "generation")
_SMALL_BATCH = 4
_USUAL_TYPES = ("Q4_K_M", "Q8_0")
_MOST_MODELS = 3
# The layers of models of 1 and of 8 billion parameters.
_ON_CPU = {"width": 2048, "hidden": 8192, "heads": 32, "expert_hidden": 512, "state_heads": 32}
_ON_GPU = {"width": 4096, "hidden": 14336, "heads": 32, "expert_hidden": 768, "state_heads": 64}
_MOST_EXPERTS = 32
_CHOOSE_A_PATH = ("flash_attn", "cache_type_k", "cache_type_v", "repack")


class Workload(NamedTuple):
    case: Case
    regimes: Sequence[Regime] = REGIMES
    kernels: Collection[str] = ()  # the changed ones


def ops_to_time(runner: Runner, prepared: PreparedCase, kernels: Collection[str]) -> list[str]:
    """Those that --op or a changed kernel names. The matmuls would drown their time."""
    if not (asked := [name.upper() for name in runner.options.op]) and not kernels:
        return []
    run = runner.executor.run(replace(prepared.request(), batches=(range(1),), census=True))
    if isinstance(run, RunFailure):
        raise RunFailed(run)
    ops = sorted({op.partition("(")[0] for some in run.info.ops.values() for op in some})
    if absent := [name for name in asked if name not in ops]:
        raise UsageError(f"{prepared.case.id} does not run {absent[0]}; {suggest(absent[0], ops)}")
    return asked or sorted(op for op in ops_named_by(kernels, ops) if "MUL_MAT" not in op)


def tokens_of(case: Case, regime: Regime) -> int:
    settings = case.settings
    sizes = {"prompt": settings.ctx_size, "small batches": settings.step or _SMALL_BATCH, "generation": 1}
    return min(sizes[regime], settings.ctx_size, settings.batch_size)


def _of_real_size(runner: Runner, model: str, quantize: str | None, **path: object) -> Case:
    on_gpu, (name, _) = bool(runner.engines.tested.gpus), parse_address(model.removeprefix(GENERATED))
    usual, sizes = recipe_of(name).parameters, dict[str, object]()
    wanted = {**(_ON_GPU if on_gpu else _ON_CPU), "experts": min(usual["experts"], _MOST_EXPERTS)}
    wanted |= {"head_size": wanted["width"] // wanted["heads"], "kv_heads": 8} if name == "llama" else {}
    for key, value in wanted.items():
        with suppress(UsageError):  # the model lacks that parameter, or cannot have that value
            recipe_of(address_of(name, sizes | {key: value}))
            sizes[key] = value
    label = " ".join(
        [f"{name} layers, {quantize or 'F32'}", *(f"{key}={value}" for key, value in path.items())]
    )
    keys = {"model": GENERATED + address_of(name, sizes), "quantize": quantize, "corpus": SAMPLE, "chunks": 1}
    machine = {"ctx_size": 512 if on_gpu else 128, "threads": runner.options.threads}
    return make_case({"id": label, **keys, **machine, **path}, label)


def _plainest_cover(prober: Prober, cases: Sequence[Case]) -> Iterator[Case]:
    """Few cases that reach all that any does. Of equals, a plain model in a common type is taken."""
    by_id = {case.id: case for case in cases}

    def merit(name: str, adds: int) -> tuple[int, bool, bool]:
        plain = by_id[name].model.startswith((f"{GENERATED}llama?", f"{GENERATED}head128"))
        return adds, plain, by_id[name].quantize in _USUAL_TYPES

    return (by_id[name] for name in greedy_cover({name: prober.reached[name] for name in by_id}, merit))


def _reaching(runner: Runner, prober: Prober, kernels: Collection[str]) -> Iterator[Workload]:
    cases, _ = coverage.by_cost([case for case in load_suite("default").cases if runner.can_run(case)])
    prober.probe(cases, twins=False)
    tried = set[str]()
    for small in _plainest_cover(prober, cases):
        usual = Case(id="usual", model=small.model).settings
        path = {key: getattr(small.settings, key) for key in _CHOOSE_A_PATH}
        path = {key: value for key, value in path.items() if value not in (getattr(usual, key), "on")}
        # A type that people run is taken if it reaches as much of the change as the small case's own.
        for quantize in dict.fromkeys((_USUAL_TYPES[0], small.quantize)):
            case = _of_real_size(runner, small.model.replace("head128", "llama"), quantize, **path)
            if len(tried) == _MOST_MODELS or (quantize == small.quantize and case.id in tried):
                break
            reached = {each: prober.reach(_decoding(case, each)) for each in REGIMES}
            is_enough = quantize == small.quantize or prober.reached[small.id] <= set().union(
                *reached.values()
            )
            if is_enough and any(reached.values()) and case.id not in tried:
                tried.add(case.id)
                yield Workload(case, [each for each in REGIMES if reached[each]], kernels)
            if is_enough:
                break


def _decoding(case: Case, regime: Regime) -> Case:
    """A case that makes only the calls of this regime."""
    size = tokens_of(case, regime)
    settings = replace(case.settings, ctx_size=max(size, 16), batch_size=size, ubatch_size=size)
    return case.model_copy(update={"id": f"{case.id}, {regime}", "settings": settings})


def chosen(runner: Runner) -> list[Workload]:
    if base := base_of(runner, (), False):
        with coverage.changed_kernels(runner, base) as (search, _):
            if any(each.signs for each in search.sought):
                with closing(Prober(runner, search.traced, search.sought)) as prober:
                    if found := list(_reaching(runner, prober, [each.name for each in search.sought])):
                        runner.note(
                            "these models and batch sizes were chosen because they run the changed kernels"
                        )
                        return found
            if search.sought:
                runner.note(
                    "no generated layer was seen to run the changed kernels, so this may not time them"
                )
    return [Workload(_of_real_size(runner, f"{GENERATED}llama", quantize)) for quantize in _USUAL_TYPES]
