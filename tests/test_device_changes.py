"""Changed kernels of GPUs: CUDA's by their code, Vulkan's on a real driver, Metal's from the source."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from pplreg.core.errors import PplregError
from pplreg.engine import native
from pplreg.engine.child import log
from pplreg.engine.coverage import callers, compiled, diff

METAL = """
static inline float widen(half x) {
    return x;
}

template <typename T>
kernel void kernel_rope(device T * x) {
    x[0] = widen(x[0]);
}

template [[host_name("kernel_rope_f16")]] kernel rope_t kernel_rope<half>;
#define TYPED(name, T) \\
    template [[host_name("kernel_rope_" name)]] kernel rope_t kernel_rope<T>;

kernel void kernel_pool(device float * x) {
    x[0] = 1;
}
"""
CUDA_HEADER = """
enum ggml_type { GGML_TYPE_Q4_0 = 2, GGML_TYPE_Q4_K = 12 };

template <ggml_type type>
static __device__ float unit() {
    return type == GGML_TYPE_Q4_K ? 2.0f : 3.0f;
}
"""
CUDA = """
#include "common.cuh"

template <ggml_type type>
__launch_bounds__(32, 1)
static __global__ void mul_mat_vec_q(float * x) {
    x[0] *= unit<type>();
}

static __global__ void conv2d_kernel(float * x) {
    x[0] = 1;
}

void launch(float * x) {
    mul_mat_vec_q<GGML_TYPE_Q4_0><<<1, 1>>>(x);
    mul_mat_vec_q<GGML_TYPE_Q4_K><<<1, 1>>>(x);
    conv2d_kernel<<<1, 1>>>(x);
}
"""


def trees(folder, files, old, new):
    for side in ("base", "tested"):
        for name, text in {"include/ggml.h": CUDA_HEADER, **files}.items():
            (path := folder / side / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text.replace(old, new) if side == "tested" and name in files else text)
    return folder / "base", folder / "tested"


def test_a_metal_helper_leads_to_the_pipelines_that_use_it(tmp_path):
    base, tested = trees(
        tmp_path, {"ggml/src/ggml-metal/kernels/a.metal": METAL}, "return x;", "return x + 0;"
    )
    (kernel,) = callers.metal_kernels(tested, diff.edits(base, tested), ())
    assert (kernel.name, kernel.signs) == ("kernel_rope", {"kernel_rope_f16", "kernel_rope_*"})
    line = "ggml_metal_library_compile_pipeline: compiling pipeline: "
    line += "base = 'kernel_rope_f16', name = 'kernel_rope_f16_n=4'"
    assert log.pipelines(line) == ["kernel_rope_f16"]


TWO_WAYS = """
static inline float unit() { return 1; }

#ifdef GGML_METAL_HAS_TENSOR
kernel void kernel_mm(device float * x) {
    x[0] = 2;
}
#else
kernel void kernel_mm(device float * x) {
    x[0] = 3 * unit();
}
#endif

template <typename T>
kernel void kernel_first(device T * x) {
    x[0] = 4;
}

template <typename T>
kernel void kernel_second(device T * x) {
    x[0] = 5;
}

typedef decltype(kernel_first<float>) shared_t;
typedef decltype(kernel_second<float>) second_t;

template [[host_name("kernel_first_f32" )]] kernel shared_t kernel_first<float>;
template [[host_name("kernel_second_f32")]] kernel shared_t kernel_second<float>;
"""
SAME_HELPER = """
static inline float unit() { return 9; }

kernel void kernel_elsewhere(device float * x) {
    x[0] = unit();
}
"""
TENSOR = ["GGML_METAL_HAS_TENSOR"]


@pytest.mark.parametrize(
    ("old", "macros", "credited"),
    [
        ("= 4;", [], {"kernel_first": {"kernel_first_f32"}}),
        ("= 2;", TENSOR, {"kernel_mm": {"kernel_mm"}}),
        ("= 2;", [], {"kernel_mm": "this chip does not take #ifdef GGML_METAL_HAS_TENSOR"}),
        ("= 3 *", TENSOR, {"kernel_mm": "this chip does not take the #else of #ifdef GGML_METAL_HAS_TENSOR"}),
        ("return 1;", [], {"kernel_mm": {"kernel_mm"}}),
        ("return 1;", TENSOR, {}),
    ],
)
def test_a_metal_edit_is_credited_only_to_what_it_changes_on_this_chip(tmp_path, old, macros, credited):
    folder = "ggml/src/ggml-metal/kernels"
    base, tested = trees(
        tmp_path, {f"{folder}/a.metal": TWO_WAYS, f"{folder}/b.metal": SAME_HELPER}, old, f"{old} ;"
    )
    found = callers.metal_kernels(tested, diff.edits(base, tested), macros)
    assert {each.name: each.signs or each.remark for each in found} == credited


def test_the_chips_macros_are_read_from_metals_log():
    said = "device_init: has bfloat            = true\ndevice_init: has tensor            = false"
    assert log.metal_macros(said) == ("GGML_METAL_HAS_BF16",)


@pytest.fixture
def cuda_trees(tmp_path):
    files = {"ggml/src/ggml-cuda/common.cuh": CUDA_HEADER, "ggml/src/ggml-cuda/mmvq.cu": CUDA}
    return trees(tmp_path, files, "? 2.0f", "? 2.5f")


def test_a_cuda_header_leads_to_its_kernels_in_the_source(cuda_trees):
    assert [each.name for each in callers.cuda_kernels(cuda_trees[1], diff.edits(*cuda_trees))] == [
        "mul_mat_vec_q"
    ]


def test_compiled_cuda_code_tells_which_instance_changed(cuda_trees):
    if not (shutil.which("nvcc") and (cuobjdump := shutil.which("cuobjdump"))):
        pytest.skip("it needs nvcc and cuobjdump on PATH")
    for tree in cuda_trees:
        source = tree / "ggml/src/ggml-cuda/mmvq.cu"
        subprocess.run(
            ["nvcc", "-shared", "-Xcompiler", "-fPIC", "-cudart", "none", source, "-o", tree / "cuda.so"],
            check=True,
        )
    old, new = (tree / "cuda.so" for tree in cuda_trees)
    (kernel,) = compiled.changed_cuda_kernels(old, new, Path(cuobjdump), cuda_trees[1])
    assert kernel.name == "mul_mat_vec_q<Q4_K>"


@pytest.mark.skipif(sys.platform != "linux", reason="Vulkan is traced only on Linux")
def test_shaders_are_found_in_a_library_that_hides_its_symbols(tmp_path):
    def library(name, last_word, *flags):
        source = f"const int kept_data[] = {{0x07230203, 1}}, edited_data[] = {{0x07230203, {last_word}}};"
        command = ["cc", "-shared", "-fvisibility=hidden", *flags, "-xc", "-", "-o", tmp_path / name]
        subprocess.run(command, input=source, text=True, check=True)
        return tmp_path / name

    old, tracer = library("old.so", 2), native.compile_vulkan_tracer()
    assert [each.name for each in compiled.changed_shaders(old, library("new.so", 3), tracer)] == ["edited"]
    with pytest.raises(PplregError, match="without stripping"):
        compiled.changed_shaders(old, library("stripped.so", 3, "-s"), tracer)


@pytest.mark.slow
def test_changed_vulkan_shaders_are_held_against_those_that_ran(cli, tmp_path, monkeypatch):
    """A ready build stands for two: one word of the header of two shaders tells them apart."""
    prefixes = map(Path, filter(None, os.environ.get("PPLREG_TEST_ENGINES", "").split(os.pathsep)))
    if not (library := next((path for each in prefixes for path in each.glob("*/libggml-vulkan.so")), None)):
        pytest.skip("PPLREG_TEST_ENGINES names no Vulkan build")
    monkeypatch.setenv("GGML_VK_VISIBLE_DEVICES", "0")
    shader, prefix = (
        {"ggml/src/ggml-vulkan/vulkan-shaders/a.comp": "void main() {\n    one();\n}\n"},
        library.parents[1],
    )
    for tree in trees(tmp_path, shader, "one", "two"):
        (tree / "CMakeLists.txt").touch()
        for header in (*prefix.glob("include/llama*.h"), *prefix.glob("include/gg*.h")):
            shutil.copy(header, tree / "include")
        (tree / "bin").mkdir()
        for path in (*prefix.glob("*/libggml*"), *prefix.glob("lib/libllama.so*")):
            shutil.copy(path, tree / "bin", follow_symlinks=False)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(prefix / "lib"))
    copy = (tmp_path / "tested/bin" / library.name).resolve()
    content, shaders = copy.read_bytes(), compiled._shaders(copy)
    for name in ("swiglu_f32", "pool2d_f32"):
        content = content.replace(shaders[name], shaders[name][:8] + b"\x01" + shaders[name][9:])
    copy.write_bytes(content)
    options = ["-f", "sample", "-c", 16, "-b", 16, "--chunks", 1, "--backend", "vulkan", "--timeout", 600]
    done = cli("check", "generated://tiny?layers=1", *options, "--engine", "tested", "--against", "base")
    states = {kernel["name"]: kernel["state"] for kernel in done.json["changes"]["kernels"]}
    assert states == {"swiglu_f32": "ran", "pool2d_f32": "not-run"}
