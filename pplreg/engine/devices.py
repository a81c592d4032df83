"""Which of an engine's GPUs a run uses."""

from collections.abc import Sequence

from pplreg.core.errors import PplregError, suggest
from pplreg.engine.protocol import Device


def _named(gpus: Sequence[Device], names: Sequence[str]) -> list[Device]:
    by_name = {gpu.name.lower(): gpu for gpu in gpus}
    for name in names:
        if name.lower() not in by_name:
            choices = suggest(name, [*(gpu.name for gpu in gpus), "none"])
            raise PplregError(f"--device {name} is no GPU of this engine; {choices}")
    chosen = [by_name[name] for name in dict.fromkeys(map(str.lower, names))]
    if len(backends := sorted({gpu.backend for gpu in chosen})) > 1:
        raise PplregError(f"--device mixes {' and '.join(backends)}. Name the devices of one backend.")
    return chosen


def choose_gpus(devices: Sequence[Device], backend: str, names: Sequence[str] = ()) -> list[Device]:
    """Those named or else, as in llama.cpp, the discrete ones before any that is integrated."""
    gpus = [device for device in devices if device.is_gpu and backend in ("auto", device.backend)]
    if names and backend != "cpu":
        return _named(gpus, names)
    preferred = [gpu for gpu in gpus if not gpu.integrated] or gpus
    return [gpu for gpu in preferred if gpu.backend == preferred[0].backend]
