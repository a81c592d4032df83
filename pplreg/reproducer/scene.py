"""What every way to show a failure starts from, and what it gives."""

import os
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from pplreg.checks.trial import Trial
from pplreg.checks.twins import twins_of
from pplreg.core.backends import HIDE_GPUS
from pplreg.core.outcomes import Outcome
from pplreg.core.result import CaseResult
from pplreg.core.runs import Job, Role, Run, RunRequest
from pplreg.engine.engine import Engine
from pplreg.engine.native import SCRATCH_GUARD, compile_scratch_guard
from pplreg.runner.preparation import Preparer

MODEL, ADAPTER, TEXT = "model.gguf", "adapter.gguf", "text.txt"
BUILDS = {Role.TESTED: "faulty", Role.AGAINST: "sound"}
_GUARD = f"{SCRATCH_GUARD.stem}.so"
_COMPILE_GUARD = f"cc -shared -fPIC -I$SRC/ggml/include -I$SRC/include {SCRATCH_GUARD.name} -ldl -o {_GUARD}"


@dataclass(frozen=True)
class Ran:
    code: int | None  # None for a hang
    output: str

    @property
    def death(self) -> str | None:
        return "hangs" if self.code is None else "crashes" if self.code < 0 or self.code > 1 else None


@dataclass
class Scene:
    trial: Trial
    prepare: Preparer
    failure: Outcome
    record: CaseResult
    folder: Path
    requests: list[RunRequest] = field(init=False)  # the case's own run, and the twin that it failed with
    is_guarded: bool = field(init=False)  # every program runs behind the guard of the scratch space

    def __post_init__(self) -> None:
        trial, failure = self.trial, self.failure
        kinds = [kind for kind in trial.prepared.case.parity if kind == failure.twin]
        twins = twins_of(trial, kinds) if kinds and isinstance(trial.attempt, Run) else ()
        self.requests = [
            trial.prepared.request(),
            *(run for twin, run in twins if twin.subject == failure.subject),
        ]
        self.is_guarded = self._only_the_guard_shows_it()

    @property
    def roles(self) -> list[Role]:
        return [Role.TESTED, *([Role.AGAINST] if self.trial.against else [])]

    def _only_the_guard_shows_it(self) -> bool:
        is_crash = self.failure.signature and self.failure.signature.kind == "crash"
        if not is_crash or not compile_scratch_guard(self.engine(Role.TESTED).build):
            return False

        def dies(request: RunRequest, guarded: bool) -> bool:
            request = replace(request, job=replace(request.job, guarded=guarded))
            return not isinstance(self.trial.executor.apart(fresh=True).run(request), Run)

        return any(not dies(each, False) and dies(each, True) for each in self.requests)

    @property
    def preparation(self) -> list[str]:
        """The commands that come before any other."""
        return [_COMPILE_GUARD] * self.is_guarded

    def command(self, job: Job, *words: str) -> str:
        """As the page shows it."""
        env = [*job.env, *[("LD_PRELOAD", f"./{_GUARD}")] * self.is_guarded]
        return shlex.join([*["env"] * bool(env), *(f"{name}={value}" for name, value in env), *words])

    def engine(self, role: Role) -> Engine:
        return self.trial.executor.engines(role)

    def run(self, role: Role, job: Job, command: Sequence[str | Path], more: Mapping[str, str] = {}) -> Ran:
        env = {**os.environ, **dict(job.env), **(HIDE_GPUS if job.backend == "cpu" else {}), **more}
        # A git ref's libraries are copies, which would load each other from where they were built.
        own = str(self.engine(role).build.libraries[-1].parent)
        for name in ("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH"):
            env[name] = os.pathsep.join(filter(None, (own, env.get(name))))
        if self.is_guarded:
            env["LD_PRELOAD"] = str(compile_scratch_guard(self.engine(role).build))
        try:
            done = subprocess.run(
                command,
                cwd=self.folder,
                env={"GGML_NO_BACKTRACE": "1", **env},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                timeout=self.engine(role).timeout,
            )
        except subprocess.TimeoutExpired:
            return Ran(None, "")
        return Ran(done.returncode, done.stdout.decode(errors="replace"))
