"""Loads one engine's libraries, and only that engine's."""

import ctypes as c
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

from pplreg.core.errors import PplregError, Unsupported
from pplreg.engine.build.discovery import library_name
from pplreg.engine.child import log
from pplreg.engine.protocol import Device, Inventory, Launch, backend_of

POINTER, TEXT, INT = c.c_void_p, c.c_char_p, c.c_int
MOST_DEVICES = 64
ON_TEXT = c.CFUNCTYPE(None, TEXT)
ON_NODE = c.CFUNCTYPE(c.c_bool, POINTER, c.c_bool, POINTER)


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class DeviceFacts(c.Structure):
    _fields_ = (*_fields(TEXT, "name description backend"), *_fields(INT, "is_gpu integrated"))


class Vocabulary(c.Structure):
    _fields_ = _fields(INT, "size bos eos adds_bos has_tokenizer")


class Importance(c.Structure):
    _fields_ = (("name", TEXT), ("data", POINTER), ("size", c.c_size_t))


class QuantizeOptions(c.Structure):
    _fields_ = (
        *_fields(INT, "file_type matrix_type exact_embedding pure threads"),
        ("importances", c.POINTER(Importance)),
    )


class Override(c.Structure):
    _fields_ = (("pattern", TEXT), ("buffer", POINTER))


class ModelOptions(c.Structure):
    _fields_ = (
        ("devices", c.POINTER(INT)),
        *_fields(INT, "device_count gpu_layers repack mmap vocab_only"),
        ("split_mode", TEXT),
        ("shares", c.POINTER(c.c_float)),
        ("overrides", c.POINTER(Override)),
        ("metadata", c.POINTER(TEXT)),
    )


class ContextOptions(c.Structure):
    _fields_ = (
        *_fields(INT, "n_ctx n_batch n_ubatch sequences threads flash_attn type_k type_v"),
        *_fields(INT, "kv_offload op_offload heartbeat timed kv_unified swa_full dirty"),
        *_fields(INT, "rollback yarn_orig_ctx"),
        *_fields(c.c_float, "rope_freq_base rope_freq_scale"),
        ("rope_scaling", TEXT),
        ("adapter", POINTER),
    )


class TensorFacts(c.Structure):
    _fields_ = (
        *_fields(TEXT, "op name type buffer"),
        ("shape", c.c_int64 * 4),
        ("strides", c.c_size_t * 4),
        *_fields(c.c_size_t, "bytes block_bytes row_bytes offset"),
        ("viewed", POINTER),
        ("sources", POINTER * 8),
        ("parameters", c.c_uint8 * 64),
    )


class Outline(c.Structure):
    _fields_ = (
        *_fields(TEXT, "op type matrix_type buffer"),
        ("kind", c.c_uint64),
        *_fields(c.c_int64, "tokens largest"),
        ("memory", POINTER),
        ("sources", POINTER * 8),
    )


class Figures(c.Structure):
    _fields_ = (
        *_fields(INT, "vocabulary top"),
        *_fields(POINTER, "targets nll entropy top_logprobs top_ids fingerprints saved divergence"),
    )


# The result type, then the argument types.
_BRIDGE: dict[str, tuple[Any, ...]] = {
    "pr_layout_matches": (c.c_bool,),
    "pr_start": (None, TEXT, c.c_bool),
    "pr_each_library": (None, ON_TEXT),
    "pr_each_feature": (None, INT, ON_TEXT),
    "pr_device_count": (INT,),
    "pr_device": (None, INT, POINTER),
    "pr_device_memory_free": (c.c_int64, INT),
    "pr_lacks_for_cache": (TEXT, INT, INT, c.c_bool),
    "pr_takes_tensor_of": (c.c_bool, INT, c.c_int64),
    "pr_heartbeats": (c.c_long,),
    "pr_tensor_type": (INT, TEXT),
    "pr_file_type": (INT, TEXT),
    "pr_quantize": (INT, TEXT, TEXT, POINTER),
    "pr_buffer_type": (POINTER, TEXT, INT),
    "pr_load_adapter": (POINTER, POINTER, TEXT),
    "pr_load_model": (POINTER, TEXT, POINTER),
    "pr_if_no_decoder": (TEXT, POINTER),
    "pr_has_memory": (c.c_bool, POINTER),
    "pr_codes": (TEXT, POINTER, POINTER),
    "pr_time_node": (c.c_double, POINTER, INT, INT),
    "pr_free_model": (None, POINTER),
    "pr_vocabulary": (None, POINTER, POINTER),
    "pr_tokenize": (INT, POINTER, TEXT, INT, c.c_bool, POINTER, INT),
    "pr_token_text": (INT, POINTER, INT, POINTER, INT),
    "pr_open_context": (POINTER, POINTER, POINTER, POINTER),
    "pr_close_context": (None, POINTER),
    "pr_clear": (None, POINTER),
    "pr_decode": (INT, POINTER, POINTER, INT, INT),
    "pr_cache_can": (INT, POINTER),
    "pr_edit": (c.c_bool, POINTER, TEXT, INT, INT, INT, INT),
    "pr_save_state": (c.c_size_t, POINTER, INT, TEXT, POINTER, c.c_size_t),
    "pr_load_state": (c.c_size_t, POINTER, INT, TEXT, POINTER, c.c_size_t),
    "pr_state_file": (c.c_bool, POINTER, INT, TEXT, c.c_bool),
    "pr_logits": (POINTER, POINTER),
    "pr_op": (TEXT, POINTER),
    "pr_describe": (None, POINTER, POINTER),
    "pr_names": (TEXT, POINTER),
    "pr_census_clear": (None,),
    "pr_each_census_field": (None, ON_TEXT),
    "pr_each_shape": (None, ON_TEXT),
    "pr_outline": (None, POINTER, POINTER),
    "pr_synchronize": (None, POINTER),
    "pr_read": (None, POINTER, POINTER),
    "pr_write": (None, POINTER, POINTER),
    "pr_to_float": (c.c_bool, INT, POINTER, POINTER, c.c_int64),
}
_REDUCER: dict[str, tuple[Any, ...]] = {
    "pr_reduce": (None, POINTER, POINTER, POINTER, INT, INT),
}
_WRONG_HEADERS = "Rebuild the engine, or pass --headers with the headers that it was built from."


def _bind(path: Path, prototypes: dict[str, tuple[Any, ...]]) -> c.CDLL:
    library = c.CDLL(str(path), os.RTLD_NOW)
    for name, (result, *arguments) in prototypes.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def load_reducer(path: Path) -> c.CDLL:
    return _bind(path, _REDUCER)


def _collect(each: Callable[[Any], None]) -> list[str]:
    found: list[str] = []
    each(ON_TEXT(lambda text: found.append(os.fsdecode(text or b""))))
    return found


def _ggml_version() -> str | None:
    if not (version := getattr(c.CDLL(None), "ggml_version", None)):
        return None
    version.restype = c.c_char_p
    return str(version().decode())


class Library:
    def __init__(self, launch: Launch) -> None:
        self._tracers = [c.CDLL(str(path), c.RTLD_GLOBAL) for path in launch.tracers or ()]
        if launch.pipeline_keeper:
            c.CDLL(str(launch.pipeline_keeper), c.RTLD_GLOBAL)
        self._scratch_guard = launch.scratch_guard and c.CDLL(str(launch.scratch_guard), c.RTLD_GLOBAL)
        self.set_guard("each_node_alone", False)
        self.is_traced = launch.tracers is not None
        # Loading by full path, dependencies first, leaves the loader nothing to search for elsewhere.
        for path in launch.libraries:
            try:
                c.CDLL(str(path), c.RTLD_GLOBAL)
            except OSError as error:
                raise PplregError(
                    f"the engine does not load: {error}. Rebuild it, "
                    "or put what it needs on the library path."
                ) from error
        try:
            self.api = _bind(launch.bridge, _BRIDGE)
        except OSError as error:
            raise PplregError(f"the headers do not match the libraries: {error}. {_WRONG_HEADERS}") from error
        if not self.api.pr_layout_matches():
            raise PplregError(f"the headers lay out structs unlike the libraries. {_WRONG_HEADERS}")
        self.api.pr_start(os.fsencode(launch.backend_folder), self.is_traced)
        self._refuse_strangers(launch)
        log.refuse_broken_shaders(log.since(0))
        self.reducer = load_reducer(launch.reducer)
        self.features = launch.features
        devices = tuple(self._device(index) for index in range(self.api.pr_device_count()))
        if not (cpu := next((device for device in devices if device.name == "CPU"), None)):
            raise PplregError(
                f"the engine found no CPU backend in {launch.backend_folder}. Build its `llama` target again."
            )
        loaded = (library_name(Path(path)) for path in _collect(self.api.pr_each_library))
        own = tuple(name for name in loaded if name.startswith(("llama", "ggml")))
        self.inventory = Inventory(devices, cpu.features, own, _ggml_version())

    def set_guard(self, switch: Literal["guarding", "each_node_alone"], on: bool) -> None:
        """The switches are those of scratch_guard.c."""
        if self._scratch_guard:
            c.c_bool.in_dll(self._scratch_guard, switch).value = on

    def signs(self) -> set[str]:
        """Of the traced code that ran since the last call."""
        return {sign for tracer in self._tracers for sign in _collect(tracer.pr_each_sign)}

    def shapes(self) -> frozenset[str]:
        """Of the nodes in a traced engine's census."""
        return frozenset(_collect(self.api.pr_each_shape))

    def require(self, feature: str, setting: str) -> None:
        if feature not in self.features:
            raise Unsupported(
                "setting",
                f"this engine lacks the setting {setting} (its llama.h has no {feature})",
                "Use a newer engine.",
            )

    def require_tensor_of(self, size: int, gpus: Sequence[Device]) -> None:
        """Or the scheduler would leave its ops to the CPU, and a cache of that size could not be made."""
        for gpu in gpus if size else ():
            if not self.api.pr_takes_tensor_of(gpu.index, size):
                cause = f"{gpu.name} does not support a tensor of {size / 2**30:g} GiB"
                raise Unsupported("op", cause, "Use a smaller batch or cache.")

    def limit_loading_threads(self, threads: int) -> None:
        """Repacking weights for AMX takes OpenMP's default of all cores, and would stall every other run."""
        if limit := getattr(c.CDLL(None), "omp_set_num_threads", None):
            limit(threads)

    def census(self) -> dict[str, list[str]]:
        """The ops that ran since it was cleared, by backend."""
        fields = _collect(self.api.pr_each_census_field)
        ops: dict[str, set[str]] = {}
        for op, kind, buffer in zip(fields[::3], fields[1::3], fields[2::3], strict=True):
            ops.setdefault(backend_of(buffer), set()).add(f"{op}({kind})" if kind else op)
        return {backend: sorted(ops[backend]) for backend in sorted(ops)}

    def free_memory(self, devices: Sequence[Device]) -> int:
        return sum(self.api.pr_device_memory_free(device.index) for device in devices)

    def _refuse_strangers(self, launch: Launch) -> None:
        own = {path.resolve().parent for path in launch.libraries} | {launch.backend_folder.resolve()}
        for path in map(Path, _collect(self.api.pr_each_library)):
            if path.name.startswith(("libllama", "libggml")) and path.resolve().parent not in own:
                raise PplregError(
                    f"{path} was loaded, but is not part of the engine in {launch.libraries[-1].parent}. "
                    "Complete that build, and take the other out of LD_LIBRARY_PATH and LD_PRELOAD."
                )

    def _device(self, index: int) -> Device:
        facts = DeviceFacts()
        self.api.pr_device(index, c.byref(facts))
        name, description, backend = (
            text.decode(errors="replace").strip() for text in (facts.name, facts.description, facts.backend)
        )
        features = tuple(_collect(lambda report: self.api.pr_each_feature(index, report)))
        features += log.metal_macros(log.since(0)) if backend_of(backend) == "metal" else ()
        is_gpu, integrated = bool(facts.is_gpu), bool(facts.integrated)
        return Device(index, name, description, backend_of(backend), is_gpu, integrated, features)
