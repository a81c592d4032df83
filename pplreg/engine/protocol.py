"""The plain values that pass between the supervisor and its child."""

import re
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

from pplreg.core.backends import BACKENDS, Rounds, backend_named
from pplreg.core.nodes import Node, Patch
from pplreg.core.runs import Reach, RunInfo, Usage
from pplreg.core.trace import Array

SHORT_OF_MEMORY = re.compile(r"out of (\w+ )?memory|OutOf\w*Memory|to allocate|bad_alloc", re.I)  # in a log
Message = Literal["alive", "opened", "batch", "result", "error", "fault"]


@dataclass(frozen=True)
class Launch:
    libraries: tuple[Path, ...]  # in the order to load them
    backend_folder: Path  # where loadable backends are
    bridge: Path
    reducer: Path
    pipeline_keeper: Path | None  # for Vulkan
    scratch_guard: Path | None
    features: frozenset[str]  # the optional parts of the API that the headers have
    tracers: tuple[Path, ...] | None = None  # of a traced engine; Metal needs none, as its log tells
    wrapper: tuple[str, ...] = ()  # a command that the process runs under
    timed: bool = False  # its threads wait for each other as they would in llama.cpp's own programs


@dataclass(frozen=True)
class Device:
    index: int
    name: str
    description: str
    backend: str  # cpu, blas, cuda, metal, vulkan, ...
    is_gpu: bool
    integrated: bool = False
    features: tuple[str, ...] = ()  # as its backend lists them, for all its devices together


@dataclass(frozen=True)
class Inventory:
    devices: tuple[Device, ...]
    cpu_features: tuple[str, ...]
    libraries: tuple[str, ...] = ()  # those of the engine that are loaded, as ggml-base
    ggml: str | None = None  # its version, which ggml before July 2025 does not tell

    def rounds(self, backend: str) -> Rounds:
        features = {name for device in self.devices if device.backend == backend for name in device.features}
        return backend_named(backend).rounds_with(features)


class Ran(NamedTuple):
    info: RunInfo
    usage: Usage
    repacked: bool
    reach: Reach


@dataclass(frozen=True)
class Watch:
    """What to do at the nodes of one pass."""

    keys: frozenset[str] | None = None  # the nodes to stop at; None for all
    list_nodes: bool = False
    find_nonfinite: bool = False
    expected: dict[str, int] | None = None  # the digest of each output in an earlier pass
    capture: str | None = None  # the node whose output to return; by default the first that varied
    marker: Path | None = None  # a file that holds the last node started, and survives a crash


@dataclass
class Sighting:
    """What a watched pass saw."""

    nodes: list[Node] = field(default_factory=list)
    digests: dict[str, int] = field(default_factory=dict)
    varied: Node | None = None
    output: Array | None = None
    nonfinite: tuple[Node, Patch | None] | None = None


SHARED = "meta"  # the buffers of a split by tensor, whose names do not tell their devices


@cache
def backend_of(name: str) -> str:
    """The backend behind a registry, device or buffer name, such as MTL0_Private or CUDA_Host."""
    if name.startswith("Meta("):
        return SHARED
    name = name.lower()
    if not name or name.startswith(("cpu", "amx")) or name.endswith("host"):
        return "cpu"
    base = name.split("_")[0].rstrip("0123456789")
    return next((own for own, backend in BACKENDS.items() if backend.registry == base), base)
