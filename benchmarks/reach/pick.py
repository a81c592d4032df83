"""Chooses among the candidates: first what must be covered, then whatever adds most for its cost."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from benchmarks.reach.candidates import DEFAULTS, Candidate
from benchmarks.reach.known_faults import Keys
from benchmarks.reach.measure import Measured

# A cost of 1 is that of opening a context. The budgets keep `default` quick, and the baselines small.
_WORK_OF_A_CONTEXT = 4e8
_GPU_SPEED = 1000  # in cores, for a case that no CPU runs
_USUAL_COST, _DEAREST_IN_DEFAULT = 2.3, 40
_DEFAULT_COST, _MOST_CASES = 800, 440
# What one of each is worth, beside a basic block of a CPU kernel.
_KERNEL, _PAIR = 15, 5
_HEADER = "# Written by `nox -s reach -- pick`, from what its candidates reach.\nformat = 1\n"


@dataclass(frozen=True)
class _Offer:
    candidate: Candidate
    cost: float
    needed: frozenset[str]  # kinds of op, kernel families, and what its family demands
    blocks: frozenset[str] = frozenset()
    kernels: frozenset[str] = frozenset()


def _offer(candidate: Candidate, measured: Sequence[Measured]) -> _Offer | None:
    reaches = {each.backend: each.cases[candidate.id] for each in measured if candidate.id in each.cases}
    if not reaches or any(reach.problem for reach in reaches.values()):
        return None
    needed, kernels = set(candidate.demanded), set()
    for each in (each for each in measured if each.backend in reaches):
        reach = reaches[each.backend]
        needed |= {f"{each.backend} {op}" for op in reach.ops}
        if each.families:
            needed |= {each.families[kernel] for kernel in reach.code}
            kernels |= set(reach.code)
    speed = _GPU_SPEED if candidate.keys.get("requires") == "gpu" else 1
    cost = 1 + max(reach.work for reach in reaches.values()) / speed / _WORK_OF_A_CONTEXT
    blocks = reaches["cpu"].code if "cpu" in reaches else ()
    return _Offer(candidate, cost, frozenset(needed), frozenset(blocks), frozenset(kernels))


class _Picker:
    def __init__(self) -> None:
        self.taken: list[_Offer] = []
        self._seen: set[str] = set()

    def _adds(self, offer: _Offer) -> float:
        blocks, kernels, pairs = (
            len(part - self._seen) for part in (offer.blocks, offer.kernels, offer.candidate.pairs)
        )
        return (blocks + _KERNEL * kernels + _PAIR * pairs) / offer.cost

    def take(self, offer: _Offer) -> None:
        self.taken.append(offer)
        self._seen |= offer.needed | offer.blocks | offer.kernels | offer.candidate.pairs

    def cover(self, offers: Sequence[_Offer]) -> None:
        while useful := {
            at: count for at, offer in enumerate(offers) if (count := len(offer.needed - self._seen))
        }:
            most = max(useful.values())
            self.take(max((offers[at] for at, count in useful.items() if count == most), key=self._adds))

    def fill(self, offers: Sequence[_Offer], has_room: Callable[[], bool]) -> None:
        while offers and has_room() and self._adds(best := max(offers, key=self._adds)):
            self.take(best)


def _where_it_has_run(candidate: Candidate, measured: Sequence[Measured], present: Keys | None) -> Candidate:
    """A case is kept off GPUs until it has been measured on one, so that it raises no alarm unseen."""
    on_a_gpu = any(candidate.id in each.cases for each in measured if each.backend != "cpu")
    if on_a_gpu or (present is not None and present.get("requires") != "cpu"):
        return candidate
    return replace(candidate, keys=candidate.keys | {"requires": "cpu"})


def pick(
    candidates: Sequence[Candidate], measured: Sequence[Measured], kept: Mapping[str, Mapping[str, Keys]]
) -> dict[str, list[Candidate]]:
    """`kept` has each suite's present cases. They stay, as users' baselines and commands name them."""
    offers = [offer for candidate in candidates if (offer := _offer(candidate, measured))]
    cheap = [o for o in offers if o.cost <= _DEAREST_IN_DEFAULT and not o.candidate.only_in_full]
    picker, by_id = _Picker(), {offer.candidate.id: offer for offer in offers}

    def keep(suite: str) -> None:
        for each in candidates:
            if each.id in kept[suite]:
                picker.take(by_id.get(each.id) or _Offer(each, _USUAL_COST, each.demanded))

    keep("default")
    picker.cover(cheap)
    picker.fill(cheap, lambda: sum(offer.cost for offer in picker.taken) < _DEFAULT_COST)
    default = {offer.candidate.id for offer in picker.taken}
    keep("full")
    picker.cover(offers)
    picker.fill(offers, lambda: len(picker.taken) < _MOST_CASES)
    full = {offer.candidate.id for offer in picker.taken} - default
    present = {**kept["default"], **kept["full"]}
    return {
        name: [
            _where_it_has_run(each, measured, present.get(each.id)) for each in candidates if each.id in ids
        ]
        for name, ids in (("default", default), ("full", full))
    }


def _table(title: str, keys: Keys) -> str:
    flat = {f"env.{name}": value for name, value in keys.get("env", {}).items()}
    flat = {key: value for key, value in keys.items() if key != "env"} | flat
    return f"\n{title}\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in flat.items())


def suite_text(chosen: Iterable[Candidate]) -> str:
    return (
        _HEADER + _table("[defaults]", DEFAULTS) + "".join(_table("[[case]]", each.keys) for each in chosen)
    )
