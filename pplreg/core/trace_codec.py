"""Traces as safetensors: plain arrays, with the same bytes for the same trace, that can hold no code."""

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from pplreg.core.trace import LIKELY_TOKENS, TOP_TOKENS, Trace

_BASELINE_ARRAYS = ("nll", "entropy", "top_ids", "top_logprobs")
_PER_TOKEN = {"nll": np.float32, "entropy": np.float32, "fingerprints": np.uint64}
_PER_TOP_TOKEN = {
    "top_ids": np.int32,
    "top_logprobs": np.float32,
    "probe_ids": np.int32,
    "probe_logprobs": np.float32,
}


def encode(trace: Trace, for_baseline: bool = False) -> bytes:
    arrays = {k: array for k, array in trace.arrays().items() if not for_baseline or k in _BASELINE_ARRAYS}
    for name in ("top_ids", "probe_ids"):
        if name in arrays and arrays[name].max() < 1 << 16:
            arrays[name] = arrays[name].astype(np.uint16)
    arrays["digests"] = np.array([int(digest, 16) for digest in trace.digests], np.uint64)
    arrays["first_position"] = np.array([trace.first_position], np.int64)
    return safetensors.numpy.save({name: np.ascontiguousarray(array) for name, array in arrays.items()})


def decode(data: bytes, likely: bool = False) -> Trace:
    """Raises ValueError unless the arrays make a whole trace. `likely` is for a fresh run's probes."""
    try:
        arrays = safetensors.numpy.load(data)
        digests = tuple(f"{int(digest):016x}" for digest in arrays.pop("digests"))
        first_position = int(arrays.pop("first_position")[0])
        shape = (len(digests), arrays["nll"].shape[1])
        arrays = {name: array for name, array in arrays.items() if name in _PER_TOKEN | _PER_TOP_TOKEN}
        probes = LIKELY_TOKENS if likely else TOP_TOKENS
        for name, array in arrays.items():
            width = () if name in _PER_TOKEN else (probes if name.startswith("probe") else TOP_TOKENS,)
            if 0 in shape or array.shape != (*shape, *width):
                raise ValueError(f"{name} has the shape {array.shape}")
            arrays[name] = array.astype((_PER_TOKEN | _PER_TOP_TOKEN)[name])
        if ("probe_ids" in arrays) != ("probe_logprobs" in arrays):
            raise ValueError("half of the probes are missing")
        return Trace(first_position, digests, **arrays)
    except (SafetensorError, KeyError, IndexError, TypeError) as error:
        raise ValueError(f"its arrays are not a trace ({error})") from error
