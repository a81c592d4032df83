"""What every workflow is told, and how it reports progress."""

import shlex
from dataclasses import dataclass, replace
from pathlib import Path

from pplreg.core.errors import UsageError, suggest
from pplreg.engine.machine import slug
from pplreg.inputs.suite import Case, Suite

BACKENDS = ("auto", "cpu", "cuda", "metal", "vulkan", "rocm", "sycl", "musa", "opencl", "cann", "webgpu")


class Progress:
    """Silent. The terminal overrides it."""

    def step(self, text: str) -> None:
        """What is being done now."""

    def tick(self, text: str) -> None:
        """Like `step`, but too frequent for a log."""

    def note(self, text: str) -> None:
        """Something that the user should see at once."""


@dataclass(frozen=True)
class Options:
    select: tuple[str, ...] = ()
    shard: tuple[int, int] | None = None
    corpus: str | None = None  # in place of the suite's
    threads: int | None = None  # for cases that name none
    engine: str | None = None
    headers: Path | None = None
    build: bool = False
    against: str | None = None
    baselines: Path = Path("baselines")
    backend: str = "auto"
    timeout: float | None = None
    strict: bool = False
    exact: bool = False
    fail_fast: bool = False
    calibrate: bool = False
    suite_arguments: tuple[str, ...] = ()  # how the command line named the suite

    def __post_init__(self) -> None:
        if self.backend not in BACKENDS:
            raise UsageError(f"there is no backend {self.backend!r}; {suggest(slug(self.backend), BACKENDS)}")
        if self.timeout is not None and not 0 < self.timeout <= 1e6:
            raise UsageError(
                f"--timeout is {self.timeout:g}, but must be over 0 and at most a million seconds"
            )
        if self.threads is not None and not 1 <= self.threads <= 512:
            raise UsageError(f"--threads is {self.threads}, but must be from 1 to 512")

    def cases(self, suite: Suite) -> list[Case]:
        cases = suite.select(self.select, self.shard)
        if self.corpus:
            cases = [
                case.model_copy(update={"corpus": self.corpus, "offline_corpus": None}) for case in cases
            ]
        return [
            case.model_copy(
                update={"settings": replace(case.settings, threads=case.settings.threads or self.threads)}
            )
            for case in cases
        ]

    def command(self, name: str, case_id: str, *extra: str) -> str:
        """The command line that runs `name` on one case, with the same suite and engine."""
        compares = name in ("check", "locate")
        flags = {
            "-f": self.corpus,
            "-t": self.threads,
            "--engine": self.engine,
            "--headers": self.headers,
            "--against": self.against if compares else None,
            "--baselines": self.baselines
            if name != "variance" and self.baselines != Options.baselines
            else None,
            "--backend": self.backend if self.backend != "auto" else None,
        }
        words = [str(word) for flag, value in flags.items() if value for word in (flag, value)]
        build = ["--build"] if self.build else []
        return shlex.join(["pplreg", name, *self.suite_arguments, "-k", case_id, *words, *build, *extra])
