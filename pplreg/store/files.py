"""Where things are kept, and writes that a kill or a full disk cannot leave half done."""

import fcntl
import io
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import xxhash
from filelock import FileLock
from platformdirs import user_cache_path

from pplreg.core.errors import PplregError


def cache_root() -> Path:
    return Path(os.environ.get("PPLREG_CACHE") or user_cache_path("pplreg")).expanduser().absolute()


def cache_dir(kind: str) -> Path:
    path = cache_root() / kind
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise PplregError(
            f"cannot create the cache {path}: {error.strerror}. Point PPLREG_CACHE at a writable folder."
        ) from error
    return path


def shipped(name: str) -> Path:
    """A folder that is inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / name if (package / name).is_dir() else package.parent / name


def key_of(*parts: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(parts, sort_keys=True, default=str).encode())


def stamp(paths: Iterable[Path]) -> str:
    """A key that changes whenever one of the files does, without reading them."""
    stats = [(path.resolve(), path.stat()) for path in paths]
    return key_of([(path, s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino) for path, s in stats])


@contextmanager
def locked(path: Path) -> Iterator[None]:
    with FileLock(path.with_name(path.name + ".lock")):
        yield


@contextmanager
def locked_folder(path: Path) -> Iterator[None]:
    """It leaves no file in the folder, and holds between runs that have different caches."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDONLY)
    except OSError as error:
        raise PplregError(f"cannot write {path}: {error.strerror}. Choose another place.") from error
    try:
        with suppress(OSError):  # NFS locks no folder
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def made_once(path: Path, make: Callable[[Path], object]) -> Path:
    """Return a cache entry, calling `make` on a scratch path if no process has made it yet."""
    if path.exists():
        return path
    with locked(path):
        if not path.exists():
            scratch = path.with_name(path.name + ".partial")
            _remove(scratch)
            try:
                make(scratch)
                scratch.replace(path)
            finally:
                _remove(scratch)
    return path


def write_together(contents: dict[Path, bytes]) -> None:
    """Write every file in full before the first is put in place, then rename them in order."""
    staged: dict[Path, Path] = {}
    try:
        for path, data in contents.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.is_char_device() or path.is_fifo():  # a rename would replace /dev/stdout itself
                path.write_bytes(data)
                continue
            path = path.resolve() if path.is_symlink() else path
            staged[path] = path.with_name(f".{path.name}.{os.getpid()}.partial")
            with staged[path].open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
        for path, scratch in staged.items():
            scratch.replace(path)
    except OSError as error:
        raise PplregError(
            f"cannot write {path}: {error.strerror}. Free some space or choose another place."
        ) from error
    finally:
        for scratch in staged.values():
            with suppress(OSError):
                scratch.unlink()


def read_text(path: Path, what: str, limit: int, error: type[PplregError] = PplregError) -> str:
    """Read UTF-8 as editors save it: a byte-order mark is dropped and every line ends in LF."""
    try:
        with path.open("rb") as file:
            data = b"" if path.stat().st_size > limit else file.read(limit + 1)
        if max(path.stat().st_size, len(data)) > limit:
            raise error(f"{what} {path} is over the limit of {limit >> 20} MiB. Use a smaller file.")
        text = data.decode("utf-8-sig")
    except OSError as problem:
        raise error(f"cannot read {what} {path}: {problem.strerror}. Check the path.") from problem
    except UnicodeDecodeError as problem:
        raise error(f"{what} {path} is not UTF-8 (see byte {problem.start}). Save it as UTF-8.") from problem
    if "\0" in text:
        raise error(f"{what} {path} holds NUL bytes, so it is binary or UTF-16. Save it as UTF-8.")
    return io.StringIO(text, newline=None).read()
