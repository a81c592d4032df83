"""Compiles the small C files, once for each set of headers."""

import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from pplreg.core.errors import PplregError
from pplreg.engine.build.discovery import Build, library_name
from pplreg.engine.protocol import Launch
from pplreg.store.files import cache_dir, key_of
from pplreg.store.seals import made_and_sealed

_OPTIONAL_API = (
    "GGML_TENSOR_FLAG_COMPUTE",
    "LLAMA_LOAD_MODE_NONE",
    "LLAMA_SPLIT_MODE_TENSOR",
    "LLAMA_STATE_SEQ_FLAGS_ON_DEVICE",
    "flash_attn_type",
    "ggml_set_rows",
    "kv_unified",
    "llama_memory_clear",
    "llama_model_imatrix_data",
    "llama_model_is_diffusion",
    "llama_n_rs_seq",
    "llama_process",
    "llama_set_adapters_lora",
    "llama_state_seq_get_data_ext",
    "n_rs_seq",
    "op_offload",
    "swa_full",
    "tensor_buft_overrides",
    "use_extra_bufts",
)
_TRACERS = Path(__file__).with_name("tracers.c")
SCRATCH_GUARD = Path(__file__).with_name("scratch_guard.c")
_HEADERS = ("llama.h", "ggml.h", "ggml-backend.h", "ggml-cpu.h")


def compiler() -> list[str]:
    named = shlex.split(os.environ.get("CC", ""))
    for command in [named] if named else [["cc"], ["gcc"], ["clang"]]:
        if shutil.which(command[0]):
            return command
    raise PplregError(
        f"no C compiler was found{f' (CC is {named[0]})' if named else ''}, and one is needed to read the "
        "engine's struct layouts from its headers. Install gcc or clang, or name one in CC."
    )


def _compile(
    name: str,
    flags: list[str],
    includes: tuple[Path, ...] = (),
    headers: str = "",
    source: Path | None = None,
) -> Path:
    source = source or Path(__file__).with_name(f"{name}.c")

    def build(target: Path) -> None:
        command = [*compiler(), "-std=gnu11", "-shared", "-fPIC", "-w", *(f"-I{i}" for i in includes)]
        one_disk = {**os.environ, "TMPDIR": str(target.parent)}  # so that a full one is recognized
        done = subprocess.run(
            [*command, source, *flags, "-o", target, "-lm"], capture_output=True, text=True, env=one_disk
        )
        if done.returncode:
            errors = [line for line in done.stderr.splitlines() if "error" in line] or [done.stderr.strip()]
            advice = "Check --headers; if they are right, pplreg does not know this engine's API yet"
            raise PplregError(
                f"{source.name} does not compile: {' | '.join(errors[:3])}. "
                f"{advice if includes else 'Name another compiler in CC'}."
            )

    key = key_of(source.read_text(), flags, headers, sys.platform, platform.machine())
    return made_and_sealed(cache_dir("native") / f"{name}-{key}.so", build)


def compile_reducer(vectorized: bool = True) -> Path:
    cpu = Path("/proc/cpuinfo")
    wide = vectorized and platform.machine() == "x86_64" and cpu.exists() and " avx2" in cpu.read_text()
    return _compile("reduce", ["-O3", "-ffp-contract=off", *(["-mavx2"] if wide else [])])


def compile_marks(count: int, scratch: Path) -> Path:
    """The hooks of that many traced blocks."""
    marks = " ".join(f"MARK({number})" for number in range(count))
    (source := scratch / "marks.c").write_text(f"#define MARKS {count}\n{_TRACERS.read_text()}\n{marks}\n")
    return _compile("marks", ["-O1"], source=source)


def compile_vulkan_tracer() -> Path:
    return _compile("vulkan", ["-O2", "-DVULKAN", "-ldl"], source=_TRACERS)


def compile_fusion_tracer(library: Path, functions: Sequence[str]) -> Path:
    listed = " ".join(f"X({name})" for name in functions)
    flags = ["-O2", f"-DFUSED={listed}", f"-DLIBRARY={json.dumps(str(library), ensure_ascii=False)}", "-ldl"]
    return _compile("fused", flags, source=_TRACERS)


def compile_cuda_tracer(homes: Sequence[Path]) -> Path:
    includes = [home / "include" for home in homes if (home / "include").is_dir()]
    library = next((path for home in homes for path in sorted(home.glob("lib*/libcupti.so*"))), None)
    if not library or not any((folder / "cupti.h").is_file() for folder in includes):
        raise PplregError("CUPTI was not found, so no launch can be seen; install it, or set CUDA_HOME")
    flags = ["-O2", "-DCUDA", *(f"-I{folder}" for folder in includes), str(library)]
    return _compile("cuda", [*flags, f"-Wl,-rpath,{library.parent}"], source=_TRACERS)


def _pipeline_keeper(build: Build) -> Path | None:
    if sys.platform != "linux" or "ggml-vulkan" not in map(library_name, build.all_libraries()):
        return None
    folder = json.dumps(str(cache_dir("pipelines")), ensure_ascii=False)
    return _compile("pipelines", ["-O2", f"-DFOLDER={folder}", "-ldl"])


def _headers(build: Build) -> str:
    paths = [folder / name for folder in build.includes for name in _HEADERS if (folder / name).exists()]
    return "".join(path.read_text(encoding="utf-8", errors="replace") for path in paths)


def compile_scratch_guard(build: Build) -> Path | None:
    """On macOS, nothing can stand between two functions of one library."""
    if sys.platform != "linux":
        return None
    return _compile(SCRATCH_GUARD.stem, ["-O2", "-ldl"], build.includes, _headers(build))


def prepare(build: Build) -> Launch:
    headers = _headers(build)
    code = re.sub(r"//.*|/\*[\s\S]*?\*/", "", headers)
    features = [word for word in _OPTIONAL_API if re.search(rf"\b{word}\b", code)]
    file_types = dict.fromkeys(re.findall(r"\bLLAMA_FTYPE_MOSTLY_(\w+)", code))
    flags = [
        "-O1",
        "-DFILE_TYPES=" + " ".join(f"X({name})" for name in file_types),
        *(f"-DHAS_{word}" for word in features),
        # The bridge links to nothing: its symbols come from the libraries that the child loads first.
        *(["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else []),
    ]
    bridge = _compile("bridge", flags, build.includes, headers)
    helpers = (bridge, compile_reducer(), _pipeline_keeper(build), compile_scratch_guard(build))
    return Launch(build.libraries, build.backend_folder, *helpers, frozenset(features))
