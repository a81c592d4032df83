"""A git checkout that stands for llama.cpp's, around the real engine's libraries."""

import shutil
import subprocess
from pathlib import Path

FAULTY_KERNELS = Path(__file__).with_name("faulty_kernels.c")

# A checkout that builds in a second: its source wraps the kernels of ready-made libraries.
CMAKE_LISTS = """
cmake_minimum_required(VERSION 3.14)
set(CMAKE_C_COMPILER_FORCED ON)  # testing the compiler takes most of a configure
project(llama.cpp C)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
file(GLOB sources ggml/src/*.c)
add_library(ggml-base SHARED ${{sources}})
target_include_directories(ggml-base PRIVATE include)
target_link_libraries(ggml-base {libraries}/libggml-base.so.1 dl)
set_target_properties(ggml-base PROPERTIES NO_SONAME ON LIBRARY_OUTPUT_DIRECTORY bin
                      BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH $ORIGIN)
file(GLOB ready {libraries}/*.so.1 {libraries}/libllama.so {libraries}/libggml.so {libraries}/libggml-cpu.so)
add_custom_target(llama COMMAND cp ${{ready}} bin DEPENDS ggml-base)
"""


def git(*arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    return subprocess.run(
        ["git", *identity, *arguments], check=True, capture_output=True, text=True
    ).stdout.strip()


def set_kernels(fault):
    Path("checkout/ggml/src/ggml.c").write_text(f"#define FAULT {fault}\n{FAULTY_KERNELS.read_text()}")


def commit(fault, message):
    set_kernels(fault)
    return commit_all(message)


def commit_all(message="more"):
    git("-C", "checkout", "add", "--all")
    git("-C", "checkout", "commit", "--allow-empty", "-m", message)
    return git("-C", "checkout", "rev-parse", "HEAD")


def create(faulty):
    Path("checkout/ggml/src").mkdir(parents=True)
    shutil.copytree(faulty / "include", "checkout/include")
    Path("checkout/CMakeLists.txt").write_text(CMAKE_LISTS.format(libraries=faulty / "lib"))
    Path("checkout/.gitignore").write_text("/build*\n")
    git("init", "-b", "master", "checkout")
    return commit('""', "good")


def write(path, text):
    (file := Path("checkout", path)).parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)


def edit(old, new, path="ggml/src/ggml.c"):
    text = Path("checkout", path).read_text()
    assert text.count(old) == 1
    write(path, text.replace(old, new))


def build_in_tree(*options):
    subprocess.run(
        ["cmake", "-S", "checkout", "-B", "checkout/build", *options], check=True, capture_output=True
    )
    subprocess.run(["cmake", "--build", "checkout/build", "-t", "llama"], check=True, capture_output=True)
