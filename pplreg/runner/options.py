"""What every command is told. The command line and the Python API are validated alike, here."""

import os
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, field_validator

from pplreg.core.backends import GPU_BACKENDS
from pplreg.core.case import Case
from pplreg.core.errors import UsageError, suggest
from pplreg.core.records import first_problem
from pplreg.core.result import Narrowing
from pplreg.engine.machine import slug
from pplreg.inputs.suite import Suite

BACKENDS = ("auto", "cpu", *GPU_BACKENDS)
_MOST_JOBS = 512


def _path_as_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


Name = Annotated[str, BeforeValidator(_path_as_text)]


def flag_words(flag: str, value: object) -> list[str]:
    """A value that starts with a dash would be read as another flag."""
    return [f"{flag}={value}"] if str(value).startswith("-") else [flag, str(value)]


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    select: tuple[str, ...] = ()
    skip: tuple[str, ...] = ()
    op: tuple[str, ...] = ()
    quick: bool = False
    shard: tuple[int, int] | None = None
    corpus: Name | None = None  # in place of the suite's
    threads: int | None = None  # for cases that name none
    jobs: int | None = None
    engine: Name | None = None
    headers: Path | None = None
    build: bool = False
    against: Name | None = None
    merge_base: bool = True  # of HEAD and a git ref in `against`, in place of the ref itself
    baselines: Path = Path("baselines")
    backend: str = "auto"
    device: tuple[str, ...] = ()
    timeout: float | None = None
    strict: bool = False
    exact: bool = False
    fail_fast: bool = False
    sanitize: bool = False
    calibrate: bool = False
    accept_failures: bool = False
    allow_untested: bool = False
    require_coverage: bool = False
    suite_arguments: tuple[str, ...] = ()  # how the command line named the suite

    @field_validator("headers", "baselines")
    @classmethod
    def _in_home(cls, path: Path | None) -> Path | None:
        return path and Path(os.path.expanduser(path))  # noqa: PTH111 (Path's own raises for an unknown user)

    @staticmethod
    def of(**given: Any) -> "Options":
        """None stands for the default."""
        given = {name: value for name, value in given.items() if value is not None}
        for name, value in given.items():
            if isinstance(value, str) and not value:  # as from an unset shell variable
                raise UsageError(
                    f"--{'file' if name == 'corpus' else name} is empty. Give it a value, or drop it."
                )
        given |= {
            name: (given[name],) for name in ("select", "skip", "op") if isinstance(given.get(name), str)
        }
        if isinstance(given.get("backend"), str):
            given["backend"] = given["backend"].lower()
        if isinstance(given.get("device"), str):
            given["device"] = tuple(name.strip() for name in given["device"].split(","))
        if given.get("device") == ("none",) and given.get("backend", "auto") in ("auto", "cpu"):
            given |= {"device": (), "backend": "cpu"}
        if given.get("quick"):
            given["fail_fast"] = True
        try:
            options = Options(**given)
        except ValidationError as error:
            raise UsageError(first_problem(error)) from error
        options._refuse_nonsense()
        return options

    def _refuse_nonsense(self) -> None:
        if self.backend not in BACKENDS:
            raise UsageError(f"there is no backend {self.backend!r}; {suggest(slug(self.backend), BACKENDS)}")
        if self.device and (self.backend == "cpu" or "none" in self.device):
            raise UsageError("--device and --backend ask for both a GPU and the CPU alone. Drop one.")
        if self.allow_untested and self.require_coverage:
            raise UsageError("--allow-untested and --require-coverage ask for opposite things. Drop one.")
        if self.timeout is not None and not 0 < self.timeout <= 1e6:
            raise UsageError(
                f"--timeout is {self.timeout:g}, but must be over 0 and at most a million seconds"
            )
        for name, most in (("threads", 512), ("jobs", _MOST_JOBS)):
            if (count := getattr(self, name)) is not None and not 1 <= count <= most:
                raise UsageError(f"--{name} is {count}, but must be from 1 to {most}")
        if self.shard and self.narrowings:
            raise UsageError(
                f"{self.narrowings[0]} chooses its own cases, which shards cannot share. Drop one."
            )
        if self.shard and not 1 <= self.shard[0] <= self.shard[1]:
            raise UsageError("--shard is {}/{}, but must be I/N, with I from 1 to N".format(*self.shard))

    @property
    def narrowings(self) -> list[Narrowing]:
        """The flags that drop cases once the engine has run."""
        given: dict[Narrowing, object] = {"--quick": self.quick, "--op": self.op}
        return [flag for flag, value in given.items() if value]

    def cases(self, suite: Suite) -> list[Case]:
        return [
            case.model_copy(
                update={"settings": replace(case.settings, threads=case.settings.threads or self.threads)}
            )
            for case in suite.select(self.select, self.shard, self.skip)
        ]

    def whole_command(self, name: str, *more: str) -> str:
        """The command line that repeats this run."""
        listed = {"-k": self.select, "--skip": self.skip, "--op": self.op}
        words = [
            word for flag, values in listed.items() for each in values for word in flag_words(flag, each)
        ]
        switches = ("quick", "strict", "exact", "allow_untested", "require_coverage")
        words += [f"--{each.replace('_', '-')}" for each in switches if getattr(self, each)]
        return f"{self.command(name)} {shlex.join([*words, *more])}".strip()

    def command(self, name: str, case_id: str | None = None) -> str:
        """The command line that runs `name` on one case or on all, with the same suite and engine."""
        compares = name in ("check", "locate", "speed")
        other_folder = name != "variance" and self.baselines != Options().baselines
        flags = {
            "-k": case_id,
            "-f": self.corpus,
            "-t": self.threads,
            "--engine": self.engine,
            "--headers": self.headers,
            "--against": self.against if compares else None,
            "--baselines": self.baselines if other_folder else None,
            "--backend": self.backend if self.backend != "auto" else None,
            "--device": ",".join(self.device),
        }
        words = [word for flag, value in flags.items() if value for word in flag_words(flag, value)]
        words += ["--sanitize"] * (self.sanitize and name == "check")
        words += ["--build"] * self.build + ["--no-merge-base"] * (compares and not self.merge_base)
        return shlex.join(["pplreg", name, *self.suite_arguments, *words])
