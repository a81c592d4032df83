"""Cache entries that results depend on. Each has a seal, and one that does not match it is made again."""

from collections.abc import Callable
from pathlib import Path

from pplreg.store.files import digest_of, key_of, locked, make_whole, mark_as_used, stamp, write_together


def _files(path: Path) -> list[Path]:
    return [file for file in (sorted(path.rglob("*")) if path.is_dir() else [path]) if file.is_file()]


def _content(path: Path) -> str:
    return key_of([digest_of(file) for file in _files(path)])


def made_and_sealed(path: Path, make: Callable[[Path], object]) -> Path:
    """As `made_once`. The entry is read through only when its files' sizes or times have changed."""
    seal = path.with_name(f"{path.name}.seal")

    def sealed_with(key: str) -> bool:
        return seal.exists() and key.encode() in seal.read_bytes().split()

    mark_as_used(seal)
    if sealed_with(stamp(_files(path))):
        return path
    with locked(path):
        if not sealed_with(content := _content(path)):
            make_whole(path, make)
            content = _content(path)
        write_together({seal: f"{content} {stamp(_files(path))}\n".encode()})
    return path
