"""Reads the engine's log: some settings have no getter, and only the log tells what took effect."""

import os
import re
import sys
from pathlib import Path

from pplreg.core.errors import Lack, OutOfMemory, PplregError, Unsupported
from pplreg.core.settings import Settings
from pplreg.engine.protocol import SHARED, SHORT_OF_MEMORY, backend_of

_ERROR_LINE = re.compile(r"error|fail|invalid|unknown|cannot|not support|requires|must ", re.IGNORECASE)
_NO_SUCH_PATH = re.compile(r"not (support|compatible|divide)|unsupported|incompatible|requires", re.I)
_LACKS: dict[Lack, str] = {
    "setting": r"not support split buffers|SPLIT_MODE_\w+ not implemented",
    "architecture": "unknown model architecture",
    "type": "invalid (ggml )?type",
    "model": r"error loading model(?!.*(open|read|mmap|alloc|[mM]emory))",  # unless the machine is at fault
}
REPACKING = re.compile("REPACK|AMX|AARCH64|KLEIDIAI")  # buffers that lay weights out anew
_FAILED_BUFFER = re.compile(r"command buffer \d+ failed with status.*(\nerror: .*)?")


def mark() -> int:
    """The present end of the log, which the supervisor made this process's standard error."""
    return os.lseek(sys.stderr.fileno(), 0, os.SEEK_END)


def since(start: int) -> str:
    size = mark() - start
    return os.pread(sys.stderr.fileno(), size, start).decode(errors="replace") if size else ""


def reason(log: str) -> str:
    """The lines that best say why the engine refused something."""
    lines = log.strip().splitlines()
    telling = [line for line in lines[-12:] if _ERROR_LINE.search(line)] or lines[-2:]
    return "; ".join(line.strip() for line in telling[:2])


def failed_command_buffer(log: str) -> str | None:
    """Metal tells of one only here, and then fails the next graph, if there is a next."""
    found = _FAILED_BUFFER.search(log)
    return found and found[0].replace("\nerror:", ":")


def refuse_broken_shaders(log: str) -> None:
    """Metal compiles them as it starts. It goes on without them, and fails later for no given reason."""
    if found := re.search(r"failed to build '(\w+)' library: ([\s\S]*)", log):
        first = re.search(r"\d+:\d+: (?:fatal )?error: .*", found[2].replace("\\n", "\n"))
        said = first[0] if first else found[2].partition("\n")[0]
        raise PplregError(
            f"the Metal shader {found[1]}.metal does not compile: {said[:200]}. Mend it, and build again. "
            "The line's number counts the headers that are put in front of it."
        )


def metal_macros(log: str) -> tuple[str, ...]:
    """Those that this chip compiles its shaders with."""
    macros = {"bfloat": "GGML_METAL_HAS_BF16", "tensor": "GGML_METAL_HAS_TENSOR"}
    return tuple(macro for name, macro in macros.items() if re.search(rf"has {name} += true", log))


def pipelines(log: str) -> list[str]:
    return re.findall(r"compiling pipeline: base = '(\w+)'", log)


def error(said: str, cause: str, advice: str) -> PplregError:
    return (OutOfMemory if SHORT_OF_MEMORY.search(said) else PplregError)(f"{cause}. {advice}")


def refusal(log: str) -> PplregError:
    """Why a context could not be opened. Only the engine's own word makes it a path that does not exist."""
    said = reason(log)
    cause = f"the engine refused these settings: {said}"
    advice = "Change them, or use a smaller context or batch if memory is short."
    return Unsupported("setting", cause, advice) if _NO_SUCH_PATH.search(said) else error(said, cause, advice)


def mismatch(name: str, asked: object, got: object, optional_path: bool = False) -> PplregError:
    cause = f"{name} did not take effect: asked for {asked}, but the engine reports {got}"
    advice = "Choose a value that this engine and model support, or check that --headers match the build."
    return Unsupported("setting", cause, advice) if optional_path else PplregError(f"{cause}. {advice}")


def _buffer_backends(log: str, kind: str) -> set[str]:
    return {backend_of(name) for name in re.findall(rf"(?<!\S)(\S+) +{kind} buffer size", log)}


def load_refusal(log: str, path: Path) -> PplregError:
    said = reason(log)
    lack = next((lack for lack, pattern in _LACKS.items() if re.search(pattern, said)), None)
    if lack == "setting":
        return Unsupported(lack, f"the engine has no such split: {said}", "Choose another split_mode.")
    cause = f"the engine cannot load {path}: {said}"
    advice = "Check that this engine knows the model, and that memory suffices."
    return Unsupported(lack, cause, advice) if lack else error(said, cause, advice)


def repacked(log: str) -> bool:
    return bool(re.search(rf"({REPACKING.pattern}) +model buffer", log))


def confirm_load(log: str, settings: Settings, backend: str) -> tuple[int, int]:
    """Return the layers offloaded and the layers in all, the output layer included."""
    if not settings.repack and repacked(log):
        raise mismatch("repack", "false", "repacked weights")
    for key, _, _ in settings.metadata:
        if not re.search(rf"Using metadata override .*'{re.escape(key)}'", log):
            raise PplregError(f"the engine did not use the override of {key}. Check its name and its type.")
    if not settings.mmap and "CPU_Mapped" in log:
        raise mismatch("mmap", "false", "a mapped file")
    if backend == "cpu":
        if strangers := _buffer_backends(log, "model") - {"cpu", "blas"}:
            raise mismatch("backend", "cpu", ", ".join(sorted(strangers)))
        layers = re.search(r"n_layer += (\d+)", log)
        return 0, int(layers[1]) + 1 if layers else 0
    found = re.search(r"offloaded (\d+)/(\d+) layers", log)
    if not found:
        raise mismatch("gpu_layers", settings.gpu_layers, "no offloading")
    offloaded, total = int(found[1]), int(found[2])
    expected = total if settings.gpu_layers < 0 else min(settings.gpu_layers, total)
    if offloaded != expected:
        raise mismatch("gpu_layers", expected, offloaded)
    if offloaded and not {backend, SHARED} & _buffer_backends(log, "model"):
        raise mismatch("backend", backend, "all weights on the CPU")
    if settings.split_mode == "tensor" and "creating a Meta device" not in log:
        raise mismatch("split_mode", "tensor", "another split")
    return offloaded, total


def confirm_context(log: str, settings: Settings) -> bool | None:
    """Return whether flash attention is on, or None if the model has no attention or the log is silent."""
    caches = re.findall(r"K \((\w+)\).*V \((\w+)\)", log)
    asked = (settings.cache_type_k, settings.cache_type_v)
    if not caches and re.search(r"R \(\w+\).*S \(\w+\)", log):
        return None
    if (caches[0] if caches else ("f16", "f16")) != asked:
        raise mismatch("the cache type", "/".join(asked), "/".join(caches[0]) if caches else "none")
    if not settings.kv_offload and _buffer_backends(log, "KV") - {"cpu"}:
        raise mismatch("kv_offload", "false", "a cache on the GPU")
    if settings.kv_unified and not re.search(r"kv_unified += true", log):
        raise mismatch("kv_unified", "true", "false", optional_path=True)
    if settings.swa_full and "SWA KV cache" in log and "full-size SWA" not in log:
        raise mismatch("swa_full", "true", "false", optional_path=True)
    # "Flash Attention over K/V rows" is a further path, whose refusal leaves flash attention on.
    states = re.findall(r"(?:flash_attn += |Flash Attention(?! over).*?)(enabled|disabled|\b[01]\b)", log)
    flash_attn = states[-1] in ("enabled", "1") if states else None
    if settings.flash_attn != "auto" and flash_attn != (settings.flash_attn == "on"):
        raise mismatch(
            "flash_attn", settings.flash_attn, states[-1] if states else "nothing", optional_path=True
        )
    return flash_attn
