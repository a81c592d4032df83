"""The noise floor: what harmless perturbations do to a case, and how much is too much."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from pplreg.core.backends import GPU_BACKENDS, Rounds, backend_named
from pplreg.core.records import NoiseFloor
from pplreg.core.runs import Nudge
from pplreg.core.settings import Settings
from pplreg.core.trace import Array, Trace
from pplreg.judge.differences import differences

# Half a step of half precision: no larger than a rounding that backends apply all the time.
HALF_PRECISION_STEP = 2.0**-11
# bfloat16, 8-bit floats and caches of under 8 bits need a larger nudge before their values round otherwise.
_COARSE_STEP = 2.0**-8
# Where rounding can pick another expert, calibration must be rough enough to see that happen.
_ROUTER_STEP = 2.0**-7
_CALIBRATION_RUNS = 2
# A few chunks cannot show that the correlation within one is small, so at least this much is assumed.
LEAST_CORRELATION = 0.02
_TINY = 1e-7

_FAR_ABOVE = 5
# Another backend may round its activations a little more coarsely, and add up in half precision besides.
# In the shipped baselines, the H100's floors are at most 1.1 times the CPU's, plus 0.035 nats in quadrature.
_COARSER_GRID, _HALF_PRECISION_SUMS = 1.25, 0.04
_SIZES = ("scatter", "window_peak", "token_peak", "nll", "entropy")


def coarsening(rounds: Rounds, tensor_types: Iterable[str]) -> float:
    """How many times larger a step of the device's activations is than one of the usual 8 bits."""
    return 2.0 ** (8 - 4) if Rounds.FP4_ACTIVATIONS in rounds and {"mxfp4", "nvfp4"} & {*tensor_types} else 1


def nudges(rounds: Rounds, tensor_types: Iterable[str], settings: Settings, heavy_tails: bool) -> list[Nudge]:
    types, caches = set(tensor_types), {settings.cache_type_k, settings.cache_type_v}
    # The errors of cutting float32 off all point toward zero, so they add up like a coarser rounding.
    truncated = Rounds.TF32 in rounds and types - {"i32"} == {"f32"}
    coarse = truncated or {"bf16", "f8_e4m3"} & types or caches - {"f32", "f16", "q8_0"}
    step = _COARSE_STEP if coarse or coarsening(rounds, types) > 1 else HALF_PRECISION_STEP
    size = _ROUTER_STEP if heavy_tails else step
    return [Nudge(size, seed) for seed in range(_CALIBRATION_RUNS)]


def _size(values: Array) -> float:
    return max(float(np.sqrt(np.square(values).mean())), _TINY)


def _correlation(changes: Array) -> float:
    """The share of the variance that all tokens of a chunk have in common."""
    tokens = changes.shape[1]
    excess = (_size(changes.mean(axis=1)) / _size(changes)) ** 2 * tokens - 1
    return float(np.clip(excess / max(tokens - 1, 1), LEAST_CORRELATION, 1))


def measure_floor(trace: Trace, perturbed: Sequence[Trace], heavy_tails: bool = False) -> NoiseFloor | None:
    """None if no perturbation changed a bit, for then nothing was measured."""
    runs = [differences(trace, other) for other in perturbed if other.digests != trace.digests]
    if not runs:
        return None
    distance, nll, entropy, windows = (
        np.concatenate([getattr(run, name) for run in runs])
        for name in ("distance", "nll", "entropy", "windows")
    )
    scatter = max(float(distance.mean()), _TINY)
    figures = {
        "scatter": scatter,
        "spread": max(float(distance.std()) / scatter, _TINY),
        "window_peak": max(float(windows.max()), _TINY),
        "token_peak": max(float(distance.max()), _TINY),
        "nll": _size(nll),
        "entropy": _size(entropy),
        "nll_correlation": _correlation(nll),
        "entropy_correlation": _correlation(entropy),
    }
    rounded = {name: float(f"{value:.4g}") for name, value in figures.items()}
    return NoiseFloor(**rounded, samples=distance.size, heavy_tails=heavy_tails)


def widest(first: NoiseFloor, second: NoiseFloor) -> NoiseFloor:
    """Two sides that each have their own noise differ by no more than the noisier does from itself."""
    figures = {name: max(value, getattr(second, name)) for name, value in first}
    return NoiseFloor.model_validate(figures | {"samples": min(first.samples, second.samples)})


def highest_beside(trusted: NoiseFloor | None) -> float:
    """The highest floor that sound kernels show, where trusted ones showed this one."""
    return math.hypot(_COARSER_GRID * trusted.scatter if trusted else 0, _HALF_PRECISION_SUMS)


def bounded(measured: NoiseFloor, highest: float, trusted: NoiseFloor | None) -> NoiseFloor:
    """Caps each figure at the trusted floor's, scaled to the scatter `highest`. A fault may inflate any."""
    shape = trusted or measured
    scale = highest / shape.scatter
    return shape.model_copy(
        update={name: min(getattr(measured, name), scale * getattr(shape, name)) for name in _SIZES}
    )


def _usual_on(platform: str | None) -> Mapping[str, float] | None:
    """A platform's name begins with its backend and, for a CPU, its architecture."""
    backend, _, rest = (platform or "").partition("-")
    return backend_named(backend, rest.partition("-")[0]).floors


def usual(platform: str | None, tensor_types: Iterable[str], settings: Settings, heavy_tails: bool) -> float:
    """The upper end of healthy floors. A platform that has none on record is given the highest on record."""
    types = {*tensor_types, settings.cache_type_k, settings.cache_type_v} - {"f32", "f16"}
    kind = "quantized" if types - {"bf16"} else "bf16" if types else "float"
    rougher = _ROUTER_STEP / HALF_PRECISION_STEP if heavy_tails and kind == "float" else 1
    highest = max(backend.floors[kind] for backend in GPU_BACKENDS.values() if backend.floors)
    return (_usual_on(platform) or {kind: highest})[kind] * rougher


def ceiling(
    platform: str, tensor_types: Iterable[str], settings: Settings, heavy_tails: bool
) -> tuple[float, bool]:
    """The floor above which a fault is likelier than rounding, and whether this backend's is known."""
    return _FAR_ABOVE * usual(platform, tensor_types, settings, heavy_tails), _usual_on(platform) is not None
