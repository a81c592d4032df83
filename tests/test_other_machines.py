"""Macs, integrated GPUs and forks. What cannot be had here is laid out as llama.cpp's source says."""

import json
import os
import runpy
import shlex
import shutil
import sys
from contextlib import closing
from pathlib import Path

import pytest
from conftest import edit_suite, move_to_another_platform

from pplreg.core import backends
from pplreg.core.backends import GPU_BACKENDS
from pplreg.core.errors import PplregError, Unsupported
from pplreg.core.settings import Settings
from pplreg.engine.build import building, discovery
from pplreg.engine.build.contents import Contents
from pplreg.engine.child import log
from pplreg.engine.devices import choose_gpus
from pplreg.engine.engine import Engine
from pplreg.engine.machine import platform_name
from pplreg.engine.protocol import Device, Inventory
from pplreg.inputs.suite import load_suite
from pplreg.runner.options import Options

NAMES = ("ggml-base", "ggml-cpu", "ggml", "llama")


def as_cmake_does_for_macos(folder, name, content):
    (folder / f"lib{name}.1.2.3.dylib").write_bytes(content)
    (folder / f"lib{name}.1.dylib").symlink_to(f"lib{name}.1.2.3.dylib")
    (folder / f"lib{name}.dylib").symlink_to(f"lib{name}.1.dylib")


@pytest.fixture
def mac(cli, prefix):
    """A built checkout. No library can be found by its own name, so they load only in the right order."""
    if sys.platform != "linux":
        pytest.skip("it renames ELF libraries")
    root = Path("mac").absolute()
    shutil.copytree(prefix / "include", root / "include")
    for source in ("CMakeLists.txt", "ggml/src/ggml.c", "ggml/src/ggml-cpu/ops.cpp", "build/CMakeCache.txt"):
        (root / source).parent.mkdir(parents=True, exist_ok=True)
        (root / source).touch()
    (root / "build/bin").mkdir()
    for name in NAMES:
        as_cmake_does_for_macos(root / "build/bin", name, (prefix / f"lib/lib{name}.so").read_bytes())
    return root


@pytest.mark.parametrize("folder", [".", "build", "build/bin"])
def test_a_macs_build_is_found_and_loaded(cli, suite, mac, folder):
    build = building.find(str(mac / folder), None, False, print)
    assert [path.name for path in build.all_libraries()] == [f"lib{name}.dylib" for name in NAMES]
    assert cli("check", *suite, "-k", "whole", "--engine", mac / folder).verdicts == {"whole": "identical"}


def test_a_macs_stale_build_is_refused(cli, mac):
    (mac / "ggml/src/ggml-cpu/ops.cpp").write_text("// edited")
    assert "ops.cpp is newer than the libraries" in cli("doctor", "--engine", mac).out


def test_a_macs_backends_are_linked_or_loadable(mac):
    folder = mac / "build/bin"
    for name in ("ggml-metal", "ggml-blas"):
        as_cmake_does_for_macos(folder, name, b"")
    (folder / "libggml-cpu-apple_m2_m3.so").touch()
    (folder / "libggml.dylib").write_bytes(b"@rpath/libggml-base.1.dylib\0@rpath/libggml-metal.1.dylib\0")
    build = building.find(str(mac), None, False, print)
    assert list(map(discovery.library_name, build.libraries)) == ["ggml-base", "ggml-metal", "ggml", "llama"]
    assert build.all_libraries()[-1].name == "libggml-cpu-apple_m2_m3.so"


def test_shaders_beside_the_libraries_are_part_of_the_engine(mac):
    def fingerprint(shaders):
        (mac / "build/bin/default.metallib").write_bytes(shaders)
        return Contents(building.find(str(mac), None, False, print)).fingerprint

    assert fingerprint(b"before") != fingerprint(b"after")


def test_compiled_shaders_that_are_older_than_their_source_are_refused(cli, mac):
    (source := mac / "ggml/src/ggml-metal/kernels/rope.metal").parent.mkdir(parents=True)
    (shaders := mac / "build/bin/default.metallib").touch()
    source.touch()
    for seconds, path in enumerate((shaders, source), 1):  # the libraries were linked after both
        os.utime(path, (seconds, seconds))
    assert "rope.metal is newer than the libraries" in cli("doctor", "--engine", mac).out


def test_a_shader_that_does_not_compile_is_named(cli, suite, with_fault):
    said = "compile_all: failed to build 'rope' library: Code=3 program_source:812:5: error: expected ';'"
    starts = f"""
    void llama_backend_init(void) {{
        write(2, "{said}\\n", {len(said) + 1});
        ((__typeof__(llama_backend_init) *)api(__func__))();
    }}"""
    done = cli("check", *suite, "--engine", with_fault(more=starts))
    assert done.code == 125 and "rope.metal does not compile: 812:5: error: expected ';'" in done.out


REFUSES_THE_CACHE = """
bool ggml_backend_dev_supports_op(ggml_backend_dev_t device, const struct ggml_tensor *op) {
    if (op->op == GGML_OP_SET_ROWS && op->type == GGML_TYPE_Q8_0) return false;
    return ((__typeof__(ggml_backend_dev_supports_op) *)base(__func__))(device, op);
}"""


def test_a_cache_that_the_device_cannot_write_is_skipped_unless_it_once_could(cli, suite, with_fault):
    edit_suite('id = "whole"', 'id = "whole"\ncache_type_k = "q8_0"')
    assert cli("refresh", *suite, "-k", "whole").code == 0
    options = [*suite, "--engine", with_fault(more=REFUSES_THE_CACHE)]
    lost = cli("check", *options)
    assert lost.code == 1 and "an ability was lost" in lost.out
    move_to_another_platform()
    done = cli("check", *options)
    assert (done.code, done.verdicts["whole"]) == (0, "skipped")
    reason = "needs another device, as CPU does not support SET_ROWS into a cache of the type q8_0"
    assert done.case("whole")["evidence"] == [reason]


# Blackwell's tensor cores take the activations as 4-bit floats, with a power of two for each 32 of them.
FOUR_BIT_ACTIVATIONS = """
void quantize_row_q8_0(const float *values, void *blocks, int64_t count) {
    float rounded[count];
    for (int64_t block = 0; block < count; block += 32) {
        float largest = 1e-30f;
        for (int i = 0; i < 32; i++) largest = fmaxf(largest, fabsf(values[block + i]));
        float unit = exp2f(roundf(log2f(largest)) - 2);
        for (int i = 0; i < 32; i++) {
            float value = values[block + i] / unit, step = fabsf(value) < 2 ? 0.5f : fabsf(value) < 4 ? 1 : 2;
            rounded[block + i] = unit * step * roundf(value / step);
        }
    }
    ((__typeof__(quantize_row_q8_0) *)kernel(__func__))(rounded, blocks, count);
}"""


def test_the_limits_follow_a_device_with_4_bit_activations(cli, suite, with_fault, monkeypatch, no_search):
    # The audit has tests of its own for this rounding, and cannot be told of it here.
    edit_suite('id = "whole"', 'id = "whole"\nquantize = "MXFP4_MOE"\nrepack = false\ntolerance.ops = 1000')
    assert cli("refresh", *suite, "-k", "whole").code == 0
    move_to_another_platform()
    options = [*suite, "-k", "whole", "--engine", with_fault(more=FOUR_BIT_ACTIVATIONS)]
    assert cli("check", *options).code != 0
    coarse = backends.backend_named("cpu")._replace(rounds=backends.Rounds.FP4_ACTIVATIONS)
    monkeypatch.setitem(backends.CPUS, backends.architecture(), coarse)
    assert cli("check", *options).verdicts == {"whole": "equivalent"}


def test_a_first_run_gives_the_command_that_leads_to_a_strict_pass(cli, suite, faulty, no_search):
    move_to_another_platform()
    options = [*suite, "--engine", faulty]
    first = cli("check", *options, fault="late-decode")
    assert first.code == 1 and "may be the unchanged engine's own on this machine" in first.out
    command = shlex.split(first.json["notes"][-1].partition("records them: ")[2])
    assert cli(*command[1:], fault="late-decode").code == 0
    assert cli("check", *options, "--strict", fault="late-decode").code == 0
    other = cli("check", *options, "--strict", fault="late-decode scale")
    assert other.code == 1 and "--accept-failures" not in other.out


def test_a_version_is_no_part_of_a_librarys_name():
    files = ["libggml-base.so.1.2", "libggml-base.1.2.dylib", "libggml-cpu-armv8.2_1.so"]
    assert [discovery.library_name(Path(name)) for name in files] == [
        *["ggml-base"] * 2,
        "ggml-cpu-armv8.2_1",
    ]


@pytest.mark.parametrize("when", ["at-synchronize", "at-logits"])
@pytest.mark.parametrize(
    ("cause", "code", "words"),
    [("page-fault", 1, "failed with status 5"), ("no-memory", 125, "out of memory")],
)
def test_a_failed_command_buffer_in_the_last_call_is_not_scored(cli, tiny, faulty, when, cause, code, words):
    flags = ["-f", "sample", "-c", 64, "-b", 64, "-t", 1, "--chunks", 1]
    done = cli("score", tiny, *flags, "--engine", faulty, fault=f"{when} {cause}")
    assert done.code == code and words in done.text and "Final estimate" not in done.out


DEVICES = (
    Device(0, "Vulkan0", "built in", "vulkan", is_gpu=True, integrated=True),
    Device(1, "SYCL0", "built in", "sycl", is_gpu=True, integrated=True),
    Device(2, "CUDA0", "a card", "cuda", is_gpu=True),
    Device(3, "Vulkan1", "a card", "vulkan", is_gpu=True),
    Device(4, "Vulkan2", "another card", "vulkan", is_gpu=True),
    Device(5, "CPU", "", "cpu", is_gpu=False),
)


@pytest.mark.parametrize(
    ("devices", "backend", "names", "chosen"),
    [
        (DEVICES, "auto", (), ["CUDA0"]),
        (DEVICES, "vulkan", (), ["Vulkan1", "Vulkan2"]),
        (DEVICES, "sycl", (), ["SYCL0"]),
        (DEVICES[:2], "auto", (), ["Vulkan0"]),
        (DEVICES, "auto", ("vulkan2", "Vulkan0", "Vulkan2"), ["Vulkan2", "Vulkan0"]),
        (DEVICES, "cpu", ("CUDA0",), []),  # the CPU twin of a case on a named GPU
    ],
)
def test_an_integrated_gpu_serves_only_alone_or_when_named(devices, backend, names, chosen):
    assert [gpu.name for gpu in choose_gpus(devices, backend, names)] == chosen


@pytest.mark.parametrize(("names", "words"), [(["CUDA1"], "mean 'CUDA0'"), (["CUDA0", "SYCL0"], "mixes")])
def test_wrong_devices_are_refused(names, words):
    with pytest.raises(PplregError, match=words):
        choose_gpus(DEVICES, "auto", names)


def test_device_on_the_command_line(cli, tiny, small):
    assert cli("score", tiny, *small, "-dev", "none", "--backend", "auto").json["platform"].startswith("cpu-")
    absent = cli("score", tiny, *small, "--device", "Other9", "--backend", "auto")
    assert absent.code == 125 and "--device Other9 is no GPU of this engine" in absent.text
    assert cli("score", tiny, *small, "--device", "CUDA0", "--backend", "cpu").code == 2
    assert Options.of(device="CUDA1, CUDA0").command("locate", "x").endswith("--device CUDA1,CUDA0")


@pytest.mark.parametrize("flags", [[], ["--build"], ["--against", "bundled"]])
def test_a_fork_without_devices_is_refused_before_any_build(cli, suite, mac, flags, monkeypatch):
    (mac / "include/ggml-backend.h").write_text("size_t ggml_backend_reg_get_count(void);\n")
    for path in mac.glob("build/bin/libggml-*"):
        path.unlink()
    monkeypatch.setattr(building, "_run", pytest.fail)
    done = cli("check", *suite, "--engine", mac, *flags)
    assert done.code == 125 and "ik_llama.cpp" in done.out and "--build" not in json.dumps(done.case())


@pytest.fixture(scope="module")
def cmake_arguments():
    return runpy.run_path(str(Path(__file__).parents[1] / "noxfile.py"))["cmake_arguments"]


def test_nox_compiles_for_the_gpus_that_are_there(cmake_arguments, tmp_path, monkeypatch):
    (program := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 9.0; echo 12.0; echo 9.0\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "-DCMAKE_CUDA_ARCHITECTURES=120-real;90-real" in cmake_arguments("cuda")


def test_nox_builds_the_backend_that_the_advice_names(cmake_arguments, monkeypatch):
    monkeypatch.setattr(
        shutil, "which", lambda name, which=shutil.which: name != "nvidia-smi" and which(name)
    )
    added = {name: set(cmake_arguments(name)) - set(cmake_arguments("cpu")) for name in GPU_BACKENDS}
    assert added["rocm"] == {"-DGGML_HIP=ON"} and all(len(options) == 1 for options in added.values())
    with closing(Engine(discovery.bundled(), "sycl", 60)) as engine, pytest.raises(PplregError) as refusal:
        _ = engine.backend
    assert f"with {added['sycl'].pop()} (`nox -s perplexity -- --backend sycl` does)" in str(refusal.value)


def test_a_lone_gpu_stands_in_for_two_under_its_own_name(monkeypatch):
    real, emulated = (Device(0, "CUDA0", f"A Card{end}", "cuda", is_gpu=True) for end in ("", " (dev p0/v0)"))
    assert {platform_name(Inventory((), ()), gpu) for gpu in (real, emulated)} == {"cuda-a-card"}
    with closing(Engine(discovery.bundled(), "auto", 60)) as engine:
        engine.gpus = [real]
        assert engine.emulation == ()  # this engine does not read the variable
        monkeypatch.setattr(Contents, "holds", lambda *_: True)
        assert engine.emulation == (("GGML_CUDA_DEVICES", "2"),)
        engine.gpus = [real, real]
        assert engine.emulation == ()


def test_flash_attention_stays_on_when_only_its_path_over_rows_is_refused():
    said = "flash_attn = enabled\nresolve_fused_ops: Flash Attention{} not supported, set to disabled"
    assert log.confirm_context(said.format(" over K/V rows"), Settings(flash_attn="on")) is True
    with pytest.raises(Unsupported, match="flash_attn did not take effect"):
        log.confirm_context(said.format(""), Settings(flash_attn="on"))


def test_a_split_is_confirmed_and_one_that_the_engine_lacks_is_no_error():
    loaded, split = "offloaded 3/3 layers to GPU\n{} model buffer size = 1 MiB", Settings(split_mode="tensor")
    assert log.confirm_load("creating a Meta device\n" + loaded.format("Meta()"), split, "cuda") == (3, 3)
    with pytest.raises(PplregError, match="split_mode did not take effect"):
        log.confirm_load(loaded.format("CUDA0"), split, "cuda")
    refusal = log.load_refusal("error loading model: device CUDA0 does not support split buffers", Path("m"))
    assert isinstance(refusal, Unsupported)
    assert all(case.optional for case in load_suite("full").cases if case.requires == "multi-gpu")
