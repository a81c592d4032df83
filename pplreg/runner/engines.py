"""The engines that the options name, each found or built when it is first needed."""

import os
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

from pplreg.core.errors import UsageError
from pplreg.core.runs import Role
from pplreg.engine.build import discovery, trees
from pplreg.engine.build.building import Origin
from pplreg.engine.coverage import diff
from pplreg.engine.coverage.host import compiled_meanwhile
from pplreg.engine.coverage.sought import Traced
from pplreg.engine.engine import Engine
from pplreg.engine.supervisor import DEFAULT_TIMEOUT
from pplreg.runner.options import Options


class Engines:
    def __init__(self, options: Options, say: Callable[[str], None], note: Callable[[str], None]) -> None:
        """`say` tells of progress, and `note` what the result must keep."""
        self._options, self._say, self._note = options, say, note
        self._lock = threading.RLock()
        self._found: dict[Role, Engine] = {}
        self.timed = False  # `speed` sets it before it asks for any
        self.tested_name = options.engine or os.environ.get("PPLREG_ENGINE") or discovery.BUNDLED
        name = options.against
        self._ref = None if name == discovery.BUNDLED or Path(name or ".").expanduser().is_dir() else name

    @cached_property
    def _origin(self) -> Origin:
        origin = Origin(self.tested_name, self._say, self._ref, self._options.merge_base)
        if origin.base != origin.tip:
            self._note(
                f"compared with {str(origin.base)[:10]}, the merge base of {self._ref} and HEAD; "
                f"--no-merge-base takes {self._ref} itself"
            )
        return origin

    def _build_tested(self) -> discovery.Build:
        options, origin = self._options, self._origin
        with ExitStack() as meanwhile:
            if origin.sources and origin.base and origin.will_compile(options.build):
                # First, so that the objects that are left are those that a trace needs.
                origin.build_ref(options.build)
                if options.quick:
                    base = trees.exported(origin.sources.checkout, origin.base)
                    meanwhile.enter_context(
                        compiled_meanwhile(origin.last_build(), base, origin.sources.tree)
                    )
            return origin.build(options.headers, options.build)

    def _build(self, role: Role) -> discovery.Build:
        options = self._options
        if role is Role.TESTED:
            return self._build_tested()
        if role is Role.AGAINST and self._ref:
            return self._origin.build_ref(options.build)
        name = discovery.BUNDLED if role is Role.BUNDLED else str(options.against)
        return Origin(name, self._say).build_as_reference(options.headers, options.build)

    def _note_sameness(self, tested: Engine, against: Engine) -> None:
        ours, theirs = tested.build.sources, against.build.sources
        other = theirs.tree if theirs else None
        if ours and self._origin.base:
            other = trees.exported(ours.checkout, self._origin.base)
        if tested.contents.fingerprint == against.contents.fingerprint:
            self._note("a build was compared with itself: both sides have the same libraries")
        elif ours and other and not diff.edits(other, ours.tree):
            self._note("the engine was compared with itself: both sides have the same sources, built apart")

    def refuse_one_engine_twice(self) -> None:
        """A slip that could only pass. `bundled` and --calibrate ask for a run without baselines."""
        options = self._options
        if options.against in (None, discovery.BUNDLED) or self._ref or options.calibrate:
            return
        if len({self(role).build.libraries[-1].resolve() for role in (Role.TESTED, Role.AGAINST)}) == 1:
            raise UsageError(
                f"--against {options.against} is the engine under test, and a build compared with itself "
                "shows no regression. Name another build, or a git ref."
            )

    def __call__(self, role: Role) -> Engine:
        with self._lock:
            if role not in self._found:
                options = self._options
                backend = "cpu" if role is Role.BUNDLED else options.backend
                engine = self._found[role] = Engine(
                    self._build(role),
                    backend,
                    options.timeout or DEFAULT_TIMEOUT,
                    options.device,
                    timed=self.timed,
                )
                if role is not Role.BUNDLED:  # one to find the devices, and one to tokenize
                    engine.start_early(on_cpu=not engine.may_use_gpu)
                    engine.start_early(on_cpu=True)
                if role is Role.AGAINST:
                    self._note_sameness(self.tested, engine)
            return self._found[role]

    def add_traced(self, traced: Traced) -> Engine:
        options, tracers = self._options, tuple(traced.tracers)
        engine = Engine(traced.build, options.backend, self.tested.timeout, options.device, tracers)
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

    @cached_property
    def added_switches(self) -> list[str]:
        """The variables that only the tested engine reads. The pinned one's never count as new."""
        if not (against := self.against) or against.backend != self.tested.backend:
            return []
        new = [
            name
            for name in self.tested.contents.paths(self.tested.backend)
            if not against.contents.holds(name)
        ]
        return [name for name in new if not self.bundled.contents.holds(name)]

    def close(self) -> None:
        for engine in self._found.values():
            engine.close()
