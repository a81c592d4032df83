"""One record for each of ggml's backends. Standard library only: the noxfile reads it before any install."""

import platform
from collections.abc import Collection, Mapping
from enum import Flag, auto
from functools import reduce
from operator import or_
from typing import Literal, NamedTuple


class Rounds(Flag):
    """The ways to round that only some backends have. exact/rounding.py gives the error of each."""

    HALF_SUMS = auto()  # a dot product is added up in half precision
    HALF_SCANS = auto()  # a recurrent layer is computed by matmuls in half precision
    HALF_DECODING = auto()  # a quantized value is worked out in half precision
    OFFSET_SUMS = auto()  # the offset of a block of weights is multiplied by the unrounded activations' sum
    BFLOAT_ON_REQUEST = auto()  # a matmul runs in bfloat16 where the model permits it
    TF32 = auto()  # tensor cores cut float32 off after 10 bits
    FP8_ACTIVATIONS = auto()  # tensor cores take activations as 8-bit floats, beside F8_E4M3 weights
    FP4_ACTIVATIONS = auto()  # tensor cores take activations as 4-bit floats, beside MXFP4 or NVFP4 weights
    ROUGH_FUNCTIONS = auto()  # exp, sin and the like come from fast hardware units


NO_WAYS = Rounds(0)
_ANY_GPU = ~(Rounds.TF32 | Rounds.FP8_ACTIVATIONS | Rounds.FP4_ACTIVATIONS)


class Backend(NamedTuple):
    library: str  # as in libggml-cuda
    sources: str  # as in ggml/src/ggml-cuda
    variables: str  # how the names of its run-time switches begin
    rounds: Rounds = _ANY_GPU  # on every device
    # Further ways, each under the feature that the engine lists when its device and its build both have it.
    rounds_by_feature: Mapping[str, Rounds] = {}
    # The upper end of healthy noise floors in nats, by kind of model: the shipped baselines', rounded up.
    floors: Mapping[str, float] | None = None
    registry: str | None = None  # ggml's name for it, in lower case, where that is not pplreg's
    driver_variables: tuple[str, ...] = ()  # how the names of those that its driver or libraries read begin
    hidden_by: Mapping[str, str] = {}  # the variables that keep a process off its devices
    emulated_by: str | None = None  # the variable that makes one device pass for several
    fusion_switch: str | None = None  # the variable that turns fusion off
    graphs_switch: str | None = None  # the variable that turns the replay of recorded graphs off
    tracer: Literal["cupti", "vulkan-loader", "pipeline-log"] | None = None  # tells which kernels ran
    sanitizer: str | None = None  # the program that watches its kernels for races and stray accesses
    kernel_suffixes: tuple[str, ...] = ()  # of the files in which the callers of an edit are sought
    slow_to_compile: bool = False

    @property
    def cmake_option(self) -> str:
        return f"-DGGML_{self.library.upper()}=ON"

    def rounds_with(self, features: Collection[str]) -> Rounds:
        further = (ways for feature, ways in self.rounds_by_feature.items() if feature in features)
        return reduce(or_, further, self.rounds)


_FROM_CUDA_SOURCES = Backend(
    *("cuda", "cuda", "GGML_CUDA_"),
    emulated_by="GGML_CUDA_DEVICES",
    fusion_switch="GGML_CUDA_DISABLE_FUSION",
    graphs_switch="GGML_CUDA_DISABLE_GRAPHS",
    slow_to_compile=True,
)
GPU_BACKENDS = {
    "cuda": _FROM_CUDA_SOURCES._replace(
        rounds=_ANY_GPU | Rounds.TF32,
        rounds_by_feature={
            "NATIVE_FP8": Rounds.FP8_ACTIVATIONS,
            "BLACKWELL_NATIVE_FP4": Rounds.FP4_ACTIVATIONS,
        },
        floors={"float": 0.04, "bf16": 0.2, "quantized": 0.25},
        driver_variables=("CUDA_", "CUBLAS_", "NVIDIA_TF32"),
        hidden_by={"CUDA_VISIBLE_DEVICES": "-1"},
        tracer="cupti",
        sanitizer="compute-sanitizer",
        kernel_suffixes=(".cu", ".cuh"),
    ),
    "metal": Backend(
        *("metal", "metal", "GGML_METAL_"),
        registry="mtl",
        hidden_by={"GGML_METAL_DEVICES": "0"},
        fusion_switch="GGML_METAL_FUSION_DISABLE",
        tracer="pipeline-log",
        kernel_suffixes=(".metal", ".h"),
    ),
    "vulkan": Backend(
        *("vulkan", "vulkan", "GGML_VK_"),
        hidden_by={"GGML_VK_VISIBLE_DEVICES": "", "GGML_DISABLE_VULKAN": "1"},
        fusion_switch="GGML_VK_DISABLE_FUSION",
        tracer="vulkan-loader",
    ),
    "rocm": _FROM_CUDA_SOURCES._replace(
        library="hip", registry="hip", driver_variables=("HIP_",), hidden_by={"HIP_VISIBLE_DEVICES": "-1"}
    ),
    "sycl": Backend("sycl", "sycl", "GGML_SYCL_", slow_to_compile=True),
    "musa": _FROM_CUDA_SOURCES._replace(library="musa"),
    "opencl": Backend("opencl", "opencl", "GGML_OPENCL_", fusion_switch="GGML_OPENCL_DISABLE_FUSION"),
    "cann": Backend("cann", "cann", "GGML_CANN_"),
    "webgpu": Backend("webgpu", "webgpu", "GGML_WEBGPU_"),
}
_OTHER_CPU = Backend(
    "cpu", "cpu", "GGML_CPU_", driver_variables=("OMP_",), fusion_switch="GGML_CPU_DISABLE_FUSION"
)
CPUS = {
    "x86_64": _OTHER_CPU._replace(rounds=NO_WAYS, floors={"float": 0.005, "bf16": 0.04, "quantized": 0.25}),
    "arm64": _OTHER_CPU._replace(rounds=Rounds.HALF_SUMS),
}
_BLAS = Backend("blas", "blas", "GGML_BLAS_", NO_WAYS, driver_variables=("MKL_", "OPENBLAS_"))
BACKENDS = {"cpu": _OTHER_CPU, "blas": _BLAS, **GPU_BACKENDS}
HIDE_GPUS = {name: value for each in GPU_BACKENDS.values() for name, value in each.hidden_by.items()}


def architecture() -> str:
    return {"aarch64": "arm64", "amd64": "x86_64"}.get(platform.machine().lower(), platform.machine().lower())


def backend_named(name: str, cpu: str | None = None) -> Backend:
    """`cpu` is an architecture, by default this machine's. An unknown backend may round as most GPUs do."""
    if name == "cpu":
        return CPUS.get(cpu or architecture(), _OTHER_CPU)
    unknown = Backend(name, name, f"GGML_{name.upper()}_", _ANY_GPU | Rounds.FP8_ACTIVATIONS)
    return BACKENDS.get(name, unknown)
