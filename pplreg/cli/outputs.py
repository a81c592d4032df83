"""The report files that a command line names. An earlier run's must never be taken for this one's."""

import argparse
import io
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path

from pplreg.cli.parser import REPORTS, make_parser
from pplreg.core.errors import UsageError


def _flag(kind: str) -> str:
    return f"--{kind.replace('_', '-')}"


def _real(path: str | Path) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))  # noqa: PTH111 (Path's own raises for an unknown user)


def report_paths(arguments: argparse.Namespace) -> dict[str, Path]:
    """What is wrong with them is found out now, not after minutes of scoring."""
    paths = {kind: path for kind in REPORTS if (path := getattr(arguments, kind))}
    named = (getattr(arguments, name, None) for name in ("suite", "model", "model_flag", "corpus"))
    taken = {_real(name): "an input" for name in named if name}
    for kind, path in paths.items():
        if (
            path.is_dir()
            or not next(parent for parent in path.absolute().parents if parent.exists()).is_dir()
        ):
            raise UsageError(f"{_flag(kind)} {path} cannot be a file. Name another.")
        if not _is_stream(path) and (owner := taken.setdefault(_real(path), _flag(kind))) != _flag(kind):
            raise UsageError(f"{_flag(kind)} {path} would overwrite the file of {owner}. Name another.")
    return paths


def _is_stream(path: Path) -> bool:
    return str(path).startswith(("/dev/std", "/dev/fd/", "/proc/")) or (path.exists() and not path.is_file())


def _shows_help(words: Sequence[str]) -> bool:
    """Beside an unknown flag, or as a value, --help does not."""
    try:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            make_parser().parse_args(words)
    except SystemExit as stop:
        return not stop.code
    return False


def _named_reports(words: Sequence[str]) -> set[Path]:
    """Read leniently, since the command line may be a wrong one."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for kind in REPORTS:
        parser.add_argument(_flag(kind), dest="paths", action="append", nargs="?", default=[])
    found, others = parser.parse_known_args(words)
    if {"-h", "--help"} & set(others) and _shows_help(words):
        return set()
    inputs = {_real(part) for word in others for part in (word, word.partition("=")[2]) if part}
    return {_real(name) for name in found.paths if name and not _is_stream(Path(name))} - inputs


@contextmanager
def old_reports_set_aside(words: Sequence[str]) -> Iterator[None]:
    """Each is renamed to NAME.stale, and deleted only once a new one stands in its place."""
    stale: dict[Path, Path] = {}
    with suppress(OSError, argparse.ArgumentError):
        for path in _named_reports(words):
            with suppress(OSError, ValueError):  # the new one cannot be written either, and that is reported
                if path.is_file() and path.stat().st_size:
                    stale[path] = path.replace(f"{path}.stale")
                elif not path.exists():
                    stale[path] = Path(f"{path}.stale")  # an earlier run may have left one
    try:
        yield
    finally:
        for path, old in stale.items():
            with suppress(OSError):
                if path.exists():
                    old.unlink(missing_ok=True)
