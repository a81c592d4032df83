"""What the bytes of an engine's libraries tell: their identity, and the variables that they could read."""

import os
import re
import threading
from functools import cached_property

from pplreg.core.backends import BACKENDS, backend_named
from pplreg.engine.build.discovery import Build
from pplreg.store.files import digest_of, key_of

_RUNTIME_VARIABLES = ("GGML_", "LLAMA_", *(v for each in BACKENDS.values() for v in each.driver_variables))
_VARIABLE_NAME = re.compile(rb"\0([A-Z][A-Z0-9_]{4,63})(?=\0)")
_TURNS_OFF = re.compile(r"DISABLE|SERIALIZE_SUBMISSIONS")
# These turn something on, set a size or print. Any other variable is taken for a switch that 0 turns off.
_NO_SWITCH = re.compile(
    r"DEBUG|LOG|STATS|TRACE|CHECK|OUTPUT|PATH|DEVICE|FORCE|ENABLE|ALLOW|PREFER|_USE_|SIZE|_MAX|_MIN|TYPE|_US$|_OPT$"
)
# These print, take a name or a size, or compute something else by design. Any other may choose a path.
# Managed memory is left out too: it chooses no kernel, and asking a full GPU for it can hang that GPU.
_NO_PATH = re.compile(
    r"_(DEBUG|LOG|LOGGER|STATS|TRACE|CHECKS|CAPTURE|RANDOM|BACKEND_PATH|RESOURCES|MAX|MIN)(_|$)"
    r"|_(DEVICES?|SIZE|BYTES|THRESHOLD|TYPE|PREC|U?S|ALLREDUCE|OUTPUT_TENSOR|UNIFIED_MEMORY)$"
)
_LIKELIEST_SWITCHES = re.compile("FUSION|GRAPH|CONCURR|ASYNC|PDL")


class Contents:
    def __init__(self, build: Build) -> None:
        self._paths = [*build.all_libraries(), *build.shaders()]
        self._reading = threading.Lock()  # or each case's thread reads the libraries for itself

    @cached_property
    def fingerprint(self) -> str:
        return key_of([digest_of(path) for path in self._paths])

    @cached_property
    def _read_names(self) -> set[str]:
        return {name.decode() for path in self._paths for name in _VARIABLE_NAME.findall(path.read_bytes())}

    @property
    def _names(self) -> set[str]:
        with self._reading:
            return self._read_names

    def environment(self) -> dict[str, str]:
        """The variables that are set, and that this engine or its runtimes could read."""
        return {
            name: value
            for name, value in os.environ.items()
            if name.startswith(_RUNTIME_VARIABLES) or name in self._names
        }

    def holds(self, variable: str) -> bool:
        return variable in self._names

    def knows_architecture(self, name: str) -> bool:
        """The linker may store a name as the end of a longer one."""
        return any(f"{name}\0".encode() in path.read_bytes() for path in self._paths if "llama" in path.name)

    def may_read(self, variable: str) -> bool:
        """ggml composes some of its names at run time, so they all count."""
        return variable.startswith("GGML_") or self.holds(variable)

    def paths(self, backend: str) -> list[str]:
        """The variables that may lead this backend down another path when they are set to 1."""
        others = tuple({each.variables for each in BACKENDS.values()} - {backend_named(backend).variables})
        own = (name for name in self._names if name.startswith(("GGML_", "LLAMA_")))
        return sorted(name for name in own if not name.startswith(others) and not _NO_PATH.search(name))

    def optional_paths(self, backend: str) -> list[str]:
        """Those of the backend itself that do not turn something off."""
        own = backend_named(backend).variables
        return [name for name in self.paths(backend) if name.startswith(own) and not _TURNS_OFF.search(name)]

    def switches(self, backend: str) -> list[tuple[str, str]]:
        """The engine's own variables that turn an optimization of this backend off, each with that value."""
        own = backend_named(backend).variables
        switches = [
            (name, "1" if _TURNS_OFF.search(name) else "0")
            for name in self._names
            if (
                name.startswith((own, "LLAMA_"))
                if _TURNS_OFF.search(name)
                else name.startswith(own) and not _NO_SWITCH.search(name)
            )
        ]
        return sorted(switches, key=lambda each: (not _LIKELIEST_SWITCHES.search(each[0]), each))
