"""Where things are kept, and writes that a kill or a full disk cannot leave half done."""

import fcntl
import hashlib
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

_BLOCK = 1 << 20
_LEAST_FREE_BYTES = 16 << 20  # a tool that failed has deleted its own partial output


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


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()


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


def refuse_full_disk(folder: Path, variable: str = "PPLREG_CACHE") -> None:
    """For after a failure: a compiler or a quantizer that cannot write seldom says just that."""
    if shutil.disk_usage(folder).free < _LEAST_FREE_BYTES:
        raise PplregError(f"the disk of {folder} is full. Free some space, or point {variable} at another.")


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def make_whole(path: Path, make: Callable[[Path], object]) -> None:
    """Call `make` on a scratch path, and put the outcome in place only if it succeeds."""
    scratch = path.with_name(path.name + ".partial")
    remove(scratch)
    try:
        make(scratch)
        if scratch.is_dir():
            remove(path)
        scratch.replace(path)
    except (PplregError, OSError):
        refuse_full_disk(path.parent)
        raise
    finally:
        remove(scratch)


def mark_as_used(path: Path) -> None:
    """The cache gives up what was used least recently."""
    with suppress(OSError):
        os.utime(path)


def made_once(path: Path, make: Callable[[Path], object]) -> Path:
    """Return a cache entry, making it if no process has yet."""
    mark_as_used(path)
    if not path.exists():
        with locked(path):
            if not path.exists():
                make_whole(path, make)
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
        data = bytearray()
        with path.open("rb") as file:  # in blocks, as one read would reserve the whole limit
            while max(path.stat().st_size, len(data)) <= limit and (block := file.read(_BLOCK)):
                data += block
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
