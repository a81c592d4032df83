"""Keeps the cache within its limit. The least recently used goes first, and never what a run is using."""

import fcntl
import math
import os
import re
import stat
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from pplreg.core.errors import PplregError, UsageError
from pplreg.store.files import cache_dir, cache_root, locked, remove

# All of these can be made again. Nothing else in the cache's folder is ever deleted.
KINDS = {
    "models": "generated, converted and quantized models",
    "builds": "builds of checkouts, and copies of their sources",
    "refs": "builds and sources of git refs",
    "references": "runs of --against engines",
    "coverage": "which code changed, and which cases run it",
    "identities": "hashes of models",
    "pipelines": "Vulkan's compiled shaders",
    "native": "compiled helpers",
    "scratch": "what runs need only while they last",
}
_DEFAULT_LIMIT = "20"
_COMPANION = re.compile(r"\.(seal|lock|log)$")


@dataclass(frozen=True)
class Entry:
    kind: str
    paths: list[Path]  # with its seal, its lock and its log
    size: int
    used: float

    @property
    def is_temporary(self) -> bool:
        return self.kind == "scratch" or any(path.suffix == ".partial" for path in self.paths)


def limit(gigabytes: str | None = None) -> float:
    """In bytes."""
    text = gigabytes or os.environ.get("PPLREG_CACHE_LIMIT") or _DEFAULT_LIMIT
    with suppress(ValueError):
        if (number := float(text)) >= 0:
            return 1e9 * number
    name = "--limit" if gigabytes else "PPLREG_CACHE_LIMIT"
    raise UsageError(f"{name} is {text!r}, but must be a number of gigabytes, such as {_DEFAULT_LIMIT}")


def size_of(path: Path | str) -> int:
    try:
        if not stat.S_ISDIR((found := os.lstat(path)).st_mode):
            return found.st_size
        with os.scandir(path) as inside:
            return sum(size_of(each.path) for each in inside)
    except OSError:  # a run may be deleting it
        return 0


def entries() -> Iterator[Entry]:
    for kind in KINDS:
        together = defaultdict(list)
        for path in (cache_root() / kind).glob("*"):
            together[_COMPANION.sub("", path.name)].append(path)
        for paths in together.values():
            with suppress(OSError):
                yield Entry(kind, paths, sum(map(size_of, paths)), _last_use(paths))


def _last_use(paths: list[Path]) -> float:
    return max(path.lstat().st_mtime for path in paths)


def _living_runs() -> Iterator[float]:
    """When each began. A run holds a lock on its mark, which the system takes away however it ends."""
    for mark in cache_dir("runs").glob("run-*"):
        with suppress(FileNotFoundError), mark.open("a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                yield mark.stat().st_mtime
            else:
                mark.unlink()


def prune(most_bytes: float) -> list[Entry]:
    """Delete what killed runs have left, and what is over the limit. Returns what is gone."""
    with locked(cache_dir("runs") / "all"):  # no run begins meanwhile
        in_use_since, gone = min(_living_runs(), default=math.inf), []
        found = sorted(entries(), key=lambda entry: (not entry.is_temporary, entry.used))
        total = sum(entry.size for entry in found)
        for entry in found:
            with suppress(OSError):
                if (entry.is_temporary or total > most_bytes) and _last_use(entry.paths) < in_use_since:
                    for path in entry.paths:
                        remove(path)
                    total -= entry.size
                    gone.append(entry)
    return gone


def _needs_pruning(since: float) -> bool:
    """Measuring the cache takes a moment, so only if something was added, or a run has left something."""
    folders = [folder for kind in KINDS if kind != "scratch" and (folder := cache_root() / kind).exists()]
    grew = any(folder.stat().st_mtime >= since for folder in folders)
    return grew or any(any(cache_root().glob(each)) for each in ("scratch/*", "*/*.partial"))


@contextmanager
def in_use() -> Iterator[None]:
    """For the time of a run. At its end, the cache is brought within its limit."""
    most_bytes, mark = limit(), None
    with ExitStack() as stack:
        # A cache that cannot be written is reported by whatever needs to write it.
        with suppress(PplregError, OSError), locked(cache_dir("runs") / "all"):
            mark = stack.enter_context(tempfile.NamedTemporaryFile(prefix="run-", dir=cache_dir("runs")))
            fcntl.flock(mark, fcntl.LOCK_EX)
        yield
        with suppress(PplregError, OSError):
            if mark and _needs_pruning(os.fstat(mark.fileno()).st_mtime):
                prune(most_bytes)
