"""The engines that the options name, each found or built when it is first needed."""

import os
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from pplreg.commands.options import Options
from pplreg.core.runs import Role
from pplreg.engine.build import building, discovery
from pplreg.engine.engine import Engine
from pplreg.engine.supervisor import DEFAULT_TIMEOUT


class Engines:
    def __init__(self, options: Options, say: Callable[[str], None]) -> None:
        self._options, self._say = options, say
        self._lock = threading.Lock()
        self._found: dict[Role, Engine] = {}
        self.tested_name = options.engine or os.environ.get("PPLREG_ENGINE") or discovery.BUNDLED

    def _build(self, role: Role) -> discovery.Build:
        options, name = self._options, self._options.against
        is_ref = name not in (None, discovery.BUNDLED) and not Path(str(name)).expanduser().is_dir()
        if role is Role.TESTED:
            # The ref goes first, so that the build folder is left with the objects that a trace needs.
            if name and is_ref and building.will_compile(self.tested_name, options.build):
                building.find_ref(name, self.tested_name, self._say)
            return building.find(self.tested_name, options.headers, options.build, self._say)
        if role is Role.BUNDLED:
            return building.find_reference(discovery.BUNDLED, options.headers, False, self._say)
        assert name is not None
        if not is_ref:
            return building.find_reference(name, options.headers, options.build, self._say)
        return building.find_ref(name, self.tested_name, self._say)

    def __call__(self, role: Role) -> Engine:
        with self._lock:
            if role not in self._found:
                options = self._options
                backend = "cpu" if role is Role.BUNDLED else options.backend
                engine = self._found[role] = Engine(
                    self._build(role), backend, options.timeout or DEFAULT_TIMEOUT, options.device
                )
                if role is not Role.BUNDLED:  # one to find the devices, and one to tokenize
                    engine.start_early(on_cpu=not engine.may_use_gpu)
                    engine.start_early(on_cpu=True)
            return self._found[role]

    def add_traced(self, build: discovery.Build, tracers: Sequence[Path]) -> Engine:
        options = self._options
        engine = Engine(build, options.backend, self.tested.timeout, options.device, tuple(tracers))
        self._found[Role.TRACED] = engine
        return engine

    @property
    def tested(self) -> Engine:
        return self(Role.TESTED)

    @property
    def against(self) -> Engine | None:
        return self(Role.AGAINST) if self._options.against else None

    @property
    def bundled(self) -> Engine:
        """It quantizes, so that the weights stay fixed while the engine varies."""
        return self(Role.BUNDLED)

    def close(self) -> None:
        for engine in self._found.values():
            engine.close()
