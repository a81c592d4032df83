"""Judges ops that ran with no stop between them, and so may have been fused, by what they leave behind."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
from numpy.lib.stride_tricks import as_strided

from pplreg.core.audit import Deviation, Rounding
from pplreg.core.backends import Rounds
from pplreg.core.trace import Array
from pplreg.exact import products, rounding
from pplreg.exact.call import Call, Operand
from pplreg.exact.deviation import Expectation, Gap, row_sizes
from pplreg.exact.table import DEFINITIONS

_EXPLAINED = 0.1  # no other method is tried once so small a share of the error is left
_WELL_WITHIN, _NEAR = 0.3, 0.6  # an excess over these calls for a closer, dearer estimate of the sound error
# How far earlier steps are perturbed, in sound errors. The largest reaches a clamp that is some way off.
_SHAKES = (1, 1, 1, 3)
_NEAR_TIE = 4e-6
_UNROUNDED, _HALF_SUMS = "unrounded", "16-bit sums"

# What becomes of a step's exact output before later steps read it.
Alter = Callable[[int, Call, Array], Array]


class Undecidable(Exception):
    """The chain takes a choice that rounding could have tipped."""


@dataclass(frozen=True)
class View:
    """Part of an earlier step's output. The offset and the strides count values."""

    step: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def of(self, output: Array) -> Array:
        strides = [output.itemsize * stride for stride in self.strides]
        return as_strided(output.ravel()[self.offset :], self.shape, strides)


@dataclass(frozen=True)
class Step:
    call: Call  # with None for the sources that are views
    views: Mapping[int, View]
    written: View | None = None  # where it works in place, on an earlier step's output


def _order(call: Call) -> Array:
    """An argsort's indices, with a NaN where neighbours are too near to tell apart."""
    values = call[0] * (-1 if call.integers[0] else 1)
    order = np.argsort(values, kind="stable")
    ranked = np.take_along_axis(values, order, -1)
    tied = ~(np.diff(ranked) > _NEAR_TIE * np.abs(ranked[..., 1:]))
    edge = np.zeros((*tied.shape[:-1], 1), bool)
    return np.where(np.concatenate([tied, edge], -1) | np.concatenate([edge, tied], -1), np.nan, order)


class _Evaluation:
    """The chain in float64: each step's call, and its reference."""

    def __init__(self, steps: Sequence[Step], alter: Alter | None = None) -> None:
        self.calls: list[Call] = []
        self.exact: list[Array] = []
        self._memory: dict[int, Array] = {}
        self._read: dict[int, Array] = {}  # of an argsort, the indices that later steps read
        self._copied: dict[int, Array] = {}  # of a scan, the states that go on to the cache
        needed = {view.step for step in steps for view in (*step.views.values(), step.written) if view}
        for at, step in enumerate(steps):
            self.calls.append(call := self._call(step))
            if "exact" not in call.kept:
                call.kept["exact"] = DEFINITIONS[call.op].reference(call)
            exact = call.kept["exact"]
            self.exact.append(exact := alter(at, call, exact) if alter else exact)
            if step.written and step.written.step in needed:
                self.write(call, exact, step.written.of(self._memory[step.written.step]))
            elif at in needed:
                self._memory[at] = self.laid_out(call, exact)
        for at, read in self._read.items():  # a fused kernel writes no others
            self.exact[at] = np.where(read, self.exact[at], np.nan)
        for at, copied in self._copied.items():  # a fused kernel writes them only there
            self.exact[at] = np.where(copied.reshape(self.exact[at].shape), np.nan, self.exact[at])

    def _call(self, step: Step) -> Call:
        sources = list(step.call.sources)
        for place, view in step.views.items():
            values, origin = view.of(self._memory[view.step]), self.calls[view.step]
            if origin.op == "ARGSORT":
                view.of(self._read.setdefault(view.step, np.zeros(origin.shape, bool)))[...] = True
            if step.call.op == "CPY" and DEFINITIONS[origin.op].is_scan:
                view.of(self._copied.setdefault(view.step, np.zeros(origin.shape, bool)))[...] = True
            if origin.type == "i32" and np.isnan(values).any():
                raise Undecidable
            sources[place] = Operand.of(values.astype(int) if origin.type == "i32" else values, origin.type)
        return replace(step.call, sources=tuple(sources)) if step.views else step.call

    @staticmethod
    def laid_out(call: Call, exact: Array) -> Array:
        if call.op == "ARGSORT":
            return _order(call)
        output = np.full(call.shape, np.nan)
        if DEFINITIONS[call.op].is_product:
            output[..., products.Product.of(call).rows] = exact
        else:
            output[...] = exact.reshape(call.shape)
        return output

    @staticmethod
    def write(call: Call, exact: Array, target: Array) -> None:
        if call.op == "SET_ROWS":
            planes, matrices, _ = np.indices((*target.shape[:2], 1), sparse=True)
            target[planes, matrices, call[1][0]] = call[0]
        else:
            target[...] = exact.reshape(target.shape)


def ancestors(steps: Sequence[Step], last: int) -> list[int]:
    """The steps that lead to one, with itself."""
    found = {last}
    for at in range(last, -1, -1):
        written = steps[at].written
        if at in found or (written and written.step in found):
            found |= {at, *(view.step for view in steps[at].views.values())}
    return sorted(found)


def _own_error(call: Call, exact: Array) -> Array:
    return np.asarray(DEFINITIONS[call.op].sound.error(call, exact) + rounding.storing(exact, call.type))


def _explained(gap: Gap, call: Call) -> tuple[Array, Rounding | None]:
    """What is left of a product's error beside the known way to round that fits it best."""
    best, method, usual, whole = gap.values, _UNROUNDED, 0.0, gap.size(gap.values)
    for name, error in products.method_errors(call):
        change = gap.scaled(error)
        usual = usual or gap.size(change)
        if gap.size(rest := gap.values - change) < gap.size(best):
            best, method = rest, name
        if gap.size(best) < _EXPLAINED * max(whole, usual / 4):
            break
    if not usual or usual > 1e3:
        return best, None
    left = gap.size(best)
    if left < _EXPLAINED * usual / 4 and whole < usual / 4:
        method = _UNROUNDED
    if Rounds.HALF_SUMS in call.rounds and left < gap.size(gap.scaled(products.half_sums_error(call))):
        method, left = (_HALF_SUMS if left > whole / 2 > usual / 8 else method), 0
    if call.operand(0).type in rounding.WITH_ROUNDED_SUMS:
        best = gap.without_row_offsets(best)
    return best, Rounding(whole / usual, left / usual, method, gap.freedom)


class Chain:
    def __init__(self, steps: Sequence[Step]) -> None:
        self._steps = steps
        with np.errstate(all="ignore"):
            self._plain = _Evaluation(steps)

    def _carried_error(self, at: int, steps: Collection[int], thorough: bool = False) -> Array:
        """What sound rounding in those steps does to this one, found by trying it."""

        def moved(seed: int, size: int) -> Array:
            random = np.random.default_rng(seed)

            def shake(step: int, call: Call, exact: Array) -> Array:
                if step not in steps:
                    return exact
                error = size * np.nan_to_num(_own_error(call, exact), posinf=0)
                return np.asarray(exact + error * random.choice([-1, 1], exact.shape))

            shaken = _Evaluation(self._steps[: at + 1], shake).exact[at]
            return np.asarray((shaken - self._plain.exact[at]) / size)

        both_ways = [(seed, sign * size) for seed, size in enumerate(_SHAKES) for sign in (1, -1)]
        tries = both_ways if thorough else both_ways[:1]
        try:
            squares = sum(np.square(moved(*each)) for each in tries)
        except Undecidable:
            return np.asarray(np.inf)
        return row_sizes(np.sqrt(squares / len(tries)))

    def _grown_gain(self, at: int, step: int) -> float:
        """What later steps add to the gain that is sound for this one. A square doubles it."""
        call, plain = self._plain.calls[step], self._plain.exact[at]
        gain = DEFINITIONS[call.op].sound.gain(call)
        try:
            scaled = _Evaluation(self._steps[: at + 1], lambda i, _, exact: exact * (1 + gain * (i == step)))
        except Undecidable:
            return 0
        along = np.nansum((scaled.exact[at] - plain) * plain) / max(np.nansum(np.square(plain)), 1e-300)
        return max(float(abs(along)) - gain, 0)

    def _values_passed_on(self, at: int) -> dict[int, int]:
        """For each step, the most of its values that can reach this one. A view may take only a few."""
        passed: dict[int, int] = {}
        for step in reversed(ancestors(self._steps, at)):
            size = self._plain.exact[step].size
            passed[step] = min(passed.get(step, size), size)
            for view in self._steps[step].views.values():
                passed[view.step] = passed.get(view.step, 0) + min(math.prod(view.shape), passed[step])
        return passed

    def _independent_values(self, at: int, carried: Mapping[int, Array], whole: Array) -> float:
        """How many independent errors the output has, by Satterthwaite's rule. One gate's may scale a row."""
        shares = {step: np.nan_to_num(np.square(error / whole)).mean() for step, error in carried.items()}
        passed = self._values_passed_on(at)
        return float(1 / np.sum([share**2 / passed[step] for step, share in shares.items()]))

    def _deviation(self, at: int, output: Operand) -> Deviation | None:
        calls, exact, chain = self._plain.calls, self._plain.exact[at], ancestors(self._steps, at)
        call, definitions = calls[at], [DEFINITIONS[calls[step].op] for step in chain]
        observed = rounding.without_overflow(definitions[-1].observed(call, output), exact, call.type)
        multiplies = any(definition.is_product for definition in definitions)
        sound_gain = rounding.storing_gain(exact, call.type) + sum(
            definition.sound.gain(calls[step]) for step, definition in zip(chain, definitions, strict=True)
        )
        freedom = min(DEFINITIONS[calls[step].op].sound.freedom(calls[step]) for step in chain)

        def judged(sound_error: Array, independent: float = math.inf, gain: float = 0) -> Deviation | None:
            gap = Gap(Expectation(exact, sound_error, sound_gain + gain, freedom, independent), observed)
            if not gap.count:
                return Deviation(0, 0, 0, "size") if gap.any_masked else None
            unexplained, found = _explained(gap, call) if multiplies and len(chain) == 1 else (None, None)
            return replace(gap.deviation(unexplained), rounding=found)

        own = _own_error(call, exact)
        # Most chains are within their last op's rounding alone.
        deviation = judged(own) if len(chain) == 1 or not multiplies else None
        rough = [s for s in chain[:-1] if calls[s].type != "i32" and not DEFINITIONS[calls[s].op].moves]
        if len(chain) > 1 and (deviation is None or deviation.excess > _WELL_WITHIN):
            deviation = judged(np.hypot(own, self._carried_error(at, rough)))
        if rough and deviation and deviation.excess > _NEAR:  # in a single try, errors may have cancelled
            carried = {step: self._carried_error(at, [step], thorough=True) for step in rough}
            whole = reduce(np.hypot, carried.values(), own)
            multiplying = (step for step in chain if DEFINITIONS[calls[step].op].is_product)
            gain = sum(products.rounding_gain(calls[s]) + self._grown_gain(at, s) for s in multiplying)
            deviation = judged(whole, self._independent_values(at, carried, whole), gain)
        if deviation and deviation.columns and definitions[-1].is_product:
            first, last = products.Product.of(call).rows[list(deviation.columns)]
            return replace(deviation, columns=(int(first), int(last)))
        return deviation

    def in_memory(self, at: int) -> tuple[Array, float] | None:
        """One step's exact output as its tensor holds it, and the normalized square of its sound error."""
        call, exact = self._plain.calls[at], self._plain.exact[at]
        if call.op == "TOP_K":  # its indices come in any order
            return None
        with np.errstate(all="ignore"):
            rough = [
                step for step in ancestors(self._steps, at)[:-1] if self._plain.calls[step].type != "i32"
            ]
            error = np.hypot(_own_error(call, exact), self._carried_error(at, rough) if rough else 0)
            known = np.isfinite(exact) & np.isfinite(error)
            nmse = float(np.square(error[known]).sum() / max(np.square(exact[known]).sum(), 1e-300))
        if call.op == "SET_ROWS":
            _Evaluation.write(call, exact, laid_out := np.full(call.shape, np.nan))
            return laid_out, nmse
        return _Evaluation.laid_out(call, exact), nmse

    def deviation(self, at: int, output: Operand) -> Deviation | None:
        """Of one step's output. None where no value of it is defined."""
        with np.errstate(all="ignore"):
            return self._deviation(at, output)
