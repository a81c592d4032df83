"""Has a ready build tell which of its GPU kernels run, or on a CPU which of its fused ones."""

import re
import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from pplreg.core.backends import backend_named
from pplreg.engine import native
from pplreg.engine.build.discovery import cuda_homes, library_name
from pplreg.engine.coverage.compiled import shader_names
from pplreg.engine.coverage.sought import Traced, demangled
from pplreg.engine.engine import Engine

_FUSED = re.compile(rb"\0(ggml_compute_forward_\w*fused\w*)(?=\0)")


def _loaded(engine: Engine, start: str) -> Path:
    names = [name for name in engine.inventory.libraries if name.startswith(start)]
    return next(path for path in engine.build.all_libraries() if library_name(path) in names)


@dataclass(frozen=True)
class KernelTracer:
    traced: Traced
    shaders: Mapping[str, str] = field(default_factory=dict)  # by their signs

    @staticmethod
    def of(engine: Engine) -> "KernelTracer | None":
        """None where the backend cannot tell."""
        build, on_linux = engine.build, sys.platform == "linux"
        match backend_named(engine.backend).tracer:
            case "cupti":
                return KernelTracer(Traced(build, [native.compile_cuda_tracer(cuda_homes(build))]))
            case "pipeline-log":
                return KernelTracer(Traced(build))
            case "vulkan-loader" if on_linux:
                tracer = native.compile_vulkan_tracer()
                return KernelTracer(
                    Traced(build, [tracer]), shader_names(_loaded(engine, "ggml-vulkan"), tracer)
                )
            case None if on_linux and not engine.gpus:
                library = _loaded(engine, "ggml-cpu")
                names = sorted({name.decode() for name in _FUSED.findall(library.read_bytes())})
                return KernelTracer(Traced(build, [native.compile_fusion_tracer(library, names)]))
        return None

    def names(self, signs: Collection[str]) -> set[str]:
        return set(demangled(self.shaders.get(sign, sign) for sign in signs).values())
