"""The functions by which the tables draw tensors. They use exact arithmetic alone, and no libm."""

import math
from collections.abc import Iterator

import numpy as np

from pplreg.core.errors import OutOfMemory
from pplreg.core.trace import Array

# A mixture's router reads only these first lanes of the residual stream, which no layer writes. Rounding then
# never picks another expert, so the noise floor is as low as a dense model's. They fill a quantization block.
LANES = 32
_LANE_SIZE = 4
_HALF_RANGE = 4096  # of each of the three integers that add up to a weight
_BYTES_OF_A_WEIGHT = 6  # four, and its share of the copies that are made on the way
_WORDS_AT_ONCE = 1 << 15  # they stay in the processor's cache


def _banned(experts: int) -> Array:
    return np.asarray(np.arange(experts) % 4 == 1)


def refuse_too_many(weights: int, free_bytes: float) -> None:
    if (needed := _BYTES_OF_A_WEIGHT * weights) > free_bytes:
        raise OutOfMemory(
            f"generating this model takes {needed / 1e9:,.1f} GB of memory or more, and "
            f"{free_bytes / 1e9:.1f} GB are free. Lower its parameters."
        )


class Weights:
    def __init__(self, seed: int, reserves_lanes: bool = False, free_bytes: float = math.inf) -> None:
        self._free_bytes, self._drawn = free_bytes, 0
        self._random = np.random.RandomState(seed)  # its integers are the same in every numpy
        self._lanes = LANES if reserves_lanes else 0

    def noise(self, *shape: int, size: float = 1.0) -> Array:
        """Bell-shaped, with a standard deviation of about `size`."""
        self._drawn += math.prod(shape)
        refuse_too_many(self._drawn, self._free_bytes)
        sums = np.full(math.prod(shape), -3 * _HALF_RANGE, np.int16)
        done = 0
        for draws in self._draws(3 * sums.size):
            while draws.size:
                part = sums[done % sums.size :][: draws.size]
                part += draws[: part.size]
                draws, done = draws[part.size :], done + part.size
        return np.multiply(sums.reshape(shape), np.float32(size / _HALF_RANGE), dtype=np.float32)

    def _draws(self, count: int) -> Iterator[Array]:
        """Those of `randint(0, 8193, count, np.int16)`, several times as fast. No word is drawn in vain."""
        while count:
            words = self._random.randint(0, 1 << 32, min((count + 1) // 2, _WORDS_AT_ONCE), dtype=np.uint32)
            halves = words.view(np.int16) & (4 * _HALF_RANGE - 1)
            yield (draws := halves.compress(halves <= 2 * _HALF_RANGE)[:count])
            count -= draws.size

    def matrix(self, *shape: int, gain: float = 1.0) -> Array:
        return self.noise(*shape, size=gain / math.sqrt(shape[-1]))

    def norm(self, *shape: int) -> Array:
        return 1 + self.noise(*shape, size=0.1)

    def bias(self, *shape: int) -> Array:
        return self.noise(*shape, size=0.25)

    def decay(self, *shape: int) -> Array:
        return -0.1 - np.abs(self.noise(*shape, size=0.5))

    def ramp(self, count: int, first: float, last: float) -> Array:
        return (first + (last - first) * np.arange(count) / count).astype(np.float32)

    def unit_scores(self, norm: Array) -> Array:
        """The norm of a query, where attention has no scale of its own."""
        return norm * np.float32(1.5 / math.sqrt(norm.size))

    def spiked(self, matrix: Array, magnitude: float) -> Array:
        """Large activations, with a few channels far above the rest, as in real models."""
        if magnitude > 1:
            matrix[5::61] *= 4
        return matrix * np.float32(magnitude)

    def writer(self, tensor: Array, axis: int = -2) -> Array:
        """Of a tensor that writes to the residual stream."""
        np.moveaxis(tensor, axis, 0)[: self._lanes] = 0
        return tensor

    def unscaled_lanes(self, norm: Array) -> Array:
        norm[: self._lanes] = 1
        return norm

    def embedding(self, vocabulary: int, width: int, size: float) -> Array:
        """In a mixture, each token sets the one lane that names its route."""
        table = self.writer(self.noise(vocabulary, width, size=size), axis=-1)
        if self._lanes:
            table[np.arange(vocabulary), np.arange(vocabulary) % LANES] = _LANE_SIZE * size
        return table

    def _route(self, experts: int, used: int, groups: int, groups_used: int, biased: bool) -> list[int]:
        """The experts by falling score. The choice follows their order alone, so no norm's scale moves it."""
        order = self._random.permutation(experts).tolist()
        allowed = [expert for expert in order if not (biased and _banned(experts)[expert])]
        size = experts // groups
        chosen = self._random.permutation(groups)[:groups_used].tolist() if groups > 1 else [0]
        # A router that forgets its bias takes this one, and one that forgets its groups takes an outsider.
        ranked = [expert for expert in order if expert not in allowed and expert // size in chosen][:1]
        if groups > 1:
            for group in chosen:
                ranked += [expert for expert in allowed if expert // size == group][:2]
            ranked += [expert for expert in allowed if expert // size not in chosen][:1]
            ranked += [expert for expert in allowed if expert // size in chosen]
        return list(dict.fromkeys([*ranked, *allowed, *order]))

    def router(
        self, experts: int, width: int, used: int, groups: int, groups_used: int, biased: bool
    ) -> Array:
        if not self._lanes:
            return self.matrix(experts, width)
        rank = np.arange(experts)
        scores = (2 - 3 * np.minimum(rank, used + 3) / (used + 3) - rank / experts) / _LANE_SIZE
        table = np.zeros((experts, width), np.float32)
        for lane in range(LANES):
            table[self._route(experts, used, groups, groups_used, biased), lane] = scores
        return table

    def bans(self, experts: int) -> Array:
        """A selection bias that rules every fourth expert out."""
        return np.where(_banned(experts), -16, 0.25).astype(np.float32)

    def choices(self, vocabulary: int, experts: int, used: int) -> Array:
        return np.array([self._random.permutation(experts)[:used] for _ in range(vocabulary)], np.int32)

    def ranking_router(self, experts: int, width: int) -> Array:
        table = np.zeros((experts, width), np.float32)
        table[np.arange(experts), self._random.permutation(experts)] = 1
        return table

    def ranked_embedding(self, vocabulary: int, width: int, experts: int) -> Array:
        table = self.writer(self.noise(vocabulary, width), axis=-1)
        for row in table:
            row[:experts] = (self._random.permutation(experts) - experts / 2) / 2
        return table
