"""The GPU backends. It imports nothing of pplreg's, as the noxfile reads it before any install."""

from typing import NamedTuple


class Backend(NamedTuple):
    library: str  # as in libggml-cuda
    sources: str  # as in ggml/src/ggml-cuda
    variables: str  # how the names of its run-time switches begin
    slow_to_compile: bool = False

    @property
    def cmake_option(self) -> str:
        return f"-DGGML_{self.library.upper()}=ON"


GPU_BACKENDS = {
    "cuda": Backend("cuda", "cuda", "GGML_CUDA_", slow_to_compile=True),
    "metal": Backend("metal", "metal", "GGML_METAL_"),
    "vulkan": Backend("vulkan", "vulkan", "GGML_VK_"),
    "rocm": Backend("hip", "cuda", "GGML_CUDA_", slow_to_compile=True),
    "sycl": Backend("sycl", "sycl", "GGML_SYCL_", slow_to_compile=True),
    "musa": Backend("musa", "cuda", "GGML_CUDA_", slow_to_compile=True),
    "opencl": Backend("opencl", "opencl", "GGML_OPENCL_"),
    "cann": Backend("cann", "cann", "GGML_CANN_"),
    "webgpu": Backend("webgpu", "webgpu", "GGML_WEBGPU_"),
}
