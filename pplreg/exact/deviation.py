"""Measures an output against the exact one: its size, its bias and its structure, beside sound rounding."""

import math
from dataclasses import dataclass

import numpy as np

from pplreg.core.audit import Deviation, ErrorPattern
from pplreg.core.trace import Array

_LOWEST = -1e37  # a kernel may write the lowest float in place of minus infinity
_WRONG = 1e12  # times the sound error, for a value that is not even finite
_TILE = 16
_CHANCE = 5  # standard errors
_FEW_VALUES = 32
_FAR = 30
_USUAL_SHARE = 0.5  # a sound kernel's usual error, as a share of the most that is sound
_IN_ONE_PART = 2  # a row or tile may err so much more: its error is harder to predict, or its kernel another


@dataclass(frozen=True)
class Expectation:
    exact: Array  # a NaN marks a value that is not defined, or was not sampled
    sound_error: Array | float  # of each value: the root mean square that no sound kernel exceeds
    sound_gain: float
    freedom: float = math.inf
    independent: float = math.inf  # the number of values whose errors the output's are made of


def row_sizes(exact: Array) -> Array:
    """What each value's error is relative to: its own size or its row's, with a floor for rows near zero."""
    finite = np.where(np.abs(exact) < -_LOWEST, exact, 0)
    sampled = np.maximum((~np.isnan(exact)).sum(-1, keepdims=True), 1)
    sizes = np.sqrt(np.square(finite).sum(-1, keepdims=True) / sampled)
    return np.asarray(np.maximum(np.maximum(sizes, 0.1 * sizes.mean()), np.abs(finite)))


def _limit(count: Array | int) -> Array:
    return np.asarray(_IN_ONE_PART * (1 + 4 / np.sqrt(np.maximum(count, 1))))


def _tiles(values: Array) -> Array:
    for axis in (0, 1):
        values = np.add.reduceat(values, np.arange(0, values.shape[axis], _TILE), axis, dtype=float)
    return values


def _is_a_part(found: Array, judged: Array) -> bool:
    """Few of them, or a stretch that leaves a good share out."""
    return bool(
        4 * len(found) <= judged.sum() or 4 * judged[found[0] : found[-1] + 1].sum() <= 3 * judged.sum()
    )


class Gap:
    """An output less the exact one, as [row, column], in units of the sound error."""

    def __init__(self, expectation: Expectation, output: Array) -> None:
        self._expectation, exact = expectation, expectation.exact
        self._unit = np.broadcast_to(np.maximum(expectation.sound_error, 1e-36), exact.shape)
        output = output.reshape(exact.shape)
        masked = (exact < _LOWEST) & (output < _LOWEST)
        self._judged = ~(np.isnan(exact) | masked | ~np.isfinite(self._unit)).reshape(-1, exact.shape[-1])
        self.count, self.any_masked = int(self._judged.sum()), bool(masked.any())
        self.values = self.scaled(np.where(exact == output, 0, output - exact))
        self._exact = self.scaled(exact)
        # A sparse output's gain rests on its few large values, however many others it has.
        squares = np.square(self._exact)
        weighty = 3 * squares.sum() ** 2 / max(float(np.vdot(squares, squares)), 1e-300)
        self._independent = max(1.0, min(self.count, weighty, expectation.independent))

    def scaled(self, values: Array) -> Array:
        scaled = (values / self._unit).reshape(self._judged.shape)
        if not abs(scaled.sum()) < _WRONG:
            scaled = np.nan_to_num(scaled, nan=_WRONG).clip(-_WRONG, _WRONG)
        return np.asarray(scaled * self._judged)

    def size(self, values: Array) -> float:
        return math.sqrt(float(np.vdot(values, values)) / max(self.count, 1))

    def without_row_offsets(self, values: Array) -> Array:
        offsets = values.sum(-1, keepdims=True) / np.maximum(self._judged.sum(-1, keepdims=True), _FEW_VALUES)
        return np.asarray(values - offsets * self._judged)

    @property
    def freedom(self) -> float:
        return max(1.0, min(self._expectation.freedom, self._independent))

    def _structure(self) -> dict[ErrorPattern, float]:
        squares, judged = np.square(self.values), self._judged
        parts: dict[ErrorPattern, tuple[Array, Array]] = {
            "row": (squares.sum(1), judged.sum(1)),
            "column": (squares.sum(0), judged.sum(0)),
            "tile": (_tiles(squares), _tiles(judged)),
        }
        # The values of one row share the rounding of that row's inputs, so they count as fewer.
        return {
            name: float((np.sqrt(sums / np.maximum(counts, 1)) / _limit(np.minimum(counts, 64))).max())
            for name, (sums, counts) in parts.items()
        }

    def deviation(self, unexplained: Array | None = None) -> Deviation:
        """The gain is taken from what a known way to round leaves `unexplained`, where it is clearer."""
        rest, exact_size = self.values if unexplained is None else unexplained, self.size(self._exact) or 1
        gain = float(np.vdot(rest, self._exact)) / max(self.count, 1) / exact_size**2
        scatter = math.sqrt(max((self.size(rest) / exact_size) ** 2 - gain**2, 0))
        if self._independent < _FEW_VALUES:  # they may scatter little by chance
            scatter = max(scatter, _USUAL_SHARE / exact_size / math.sqrt(self._independent))
        # Coarse rounding flushes small values to zero, which shrinks a row by the square of its error.
        sound_gain = self._expectation.sound_gain + 2 * scatter**2 + _CHANCE * scatter / self.freedom**0.5
        size, magnitudes = self.size(self.values), np.abs(self.values)
        excess: dict[ErrorPattern, float] = {
            "gain": abs(gain) / max(sound_gain, 1e-12),
            "size": size / (1 + _CHANCE / math.sqrt(2 * self.freedom)),
        }
        if (peak := float(magnitudes.max())) > _IN_ONE_PART:
            excess |= self._structure() | {"value": peak / float(_limit(1))}
        symptom = max(excess, key=excess.__getitem__)
        spans: tuple[tuple[int, int] | None, ...] = (None, None)
        if excess[symptom] > 1:
            symptom, spans = self._described(self._standing_out(magnitudes), abs(gain) > scatter, symptom)
        return Deviation(size / exact_size, gain, max(excess.values()), symptom, spans[0], spans[1])

    def _standing_out(self, magnitudes: Array) -> Array:
        """The largest errors, and all that are both beyond rounding and far beyond the usual one."""
        beyond = max(float(_limit(1)), _FAR * float(np.median(magnitudes[self._judged])))
        return np.asarray(magnitudes > min(magnitudes.max() / 4, beyond))

    def _described(
        self, large: Array, scaling: bool, symptom: ErrorPattern
    ) -> tuple[ErrorPattern, tuple[tuple[int, int], tuple[int, int]]]:
        """What a reader would call it, which need not be the measure that it exceeds most."""
        rows, columns = np.flatnonzero(large.any(1)), np.flatnonzero(large.any(0))
        few_rows, few_columns = (
            _is_a_part(found, self._judged.any(axis)) for found, axis in ((rows, 1), (columns, 0))
        )
        if scaling:
            symptom = "gain"
        elif few_rows and few_columns:
            symptom = "value" if large.sum() < _TILE else "tile"
        elif few_rows or few_columns:
            symptom = "row" if few_rows else "column"
        elif symptom != "gain":
            symptom = "size"
        return symptom, ((int(rows[0]), int(rows[-1])), (int(columns[0]), int(columns[-1])))
