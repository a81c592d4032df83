"""Reads a GGUF header. gguf.GGUFReader takes seconds over a vocabulary, and rejects tensor types
that are newer than it, which are just the ones that a kernel developer adds."""

import math
import mmap
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pplreg.core.errors import PplregError

_SCALARS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_MOST_ENTRIES = 1 << 24
_LONGEST = 1 << 30  # ggml's own limit for a string, and for an array
# Later types go by their number. A model's identity holds these names, so it must not follow gguf's version.
_LAST_NAMED_TYPE = 41


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    type: str
    start: int
    size: int


@dataclass(frozen=True)
class Header:
    values: dict[str, Any]  # None for arrays
    encoded: dict[str, bytes]
    tensors: list[Tensor]


class _Cursor:
    def __init__(self, data: mmap.mmap) -> None:
        self.data, self.at = data, 4

    def numbers(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from("<" + layout, self.data, self.at)
        self.at += struct.calcsize("<" + layout)
        return values

    def count(self, layout: str = "Q", most: int = _MOST_ENTRIES) -> int:
        count: int = self.numbers(layout)[0]
        if count > most:
            raise ValueError(f"a count of {count}")
        return count

    def string(self) -> str:
        return str(self.numbers(f"{self.count(most=_LONGEST)}s")[0], errors="replace")

    def value(self, kind: int) -> Any:
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY:
            return self.numbers(_SCALARS[kind])[0]
        kind, count = self.numbers("I")[0], self.count(most=_LONGEST)
        if kind == _STRING:
            for _ in range(count):
                self.at += 8 + struct.unpack_from("<Q", self.data, self.at)[0]
        else:
            self.at += count * struct.calcsize(_SCALARS[kind])
        return None


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(64).removeprefix(b"\xef\xbb\xbf").startswith(b"version https://git-lfs"):
            raise PplregError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")


def _parse(cursor: _Cursor) -> Header:
    from gguf.constants import GGML_QUANT_SIZES

    known = {
        int(kind): (kind.name.lower(), *sizes)
        for kind, sizes in GGML_QUANT_SIZES.items()
        if kind <= _LAST_NAMED_TYPE
    }
    if (version := cursor.numbers("I")[0]) not in (2, 3):
        raise ValueError(f"version {version}")
    tensor_count, value_count = cursor.count(), cursor.count()
    values, encoded = {}, {}
    for _ in range(value_count):
        key, start = cursor.string(), cursor.at
        values[key] = cursor.value(cursor.numbers("I")[0])
        encoded[key] = cursor.data[start : cursor.at]
    entries: list[Any] = [
        (cursor.string(), cursor.numbers(f"{cursor.count('I')}Q"), *cursor.numbers("IQ"))
        for _ in range(tensor_count)
    ]
    entries.sort(key=lambda entry: entry[3])
    base = cursor.at + -cursor.at % values.get("general.alignment", 32)
    ends = [entry[3] for entry in entries[1:]] + [len(cursor.data) - base]
    tensors = []
    for (name, shape, code, offset), end in zip(entries, ends, strict=False):
        kind, block, block_bytes = known.get(code, (f"type{code}", 0, 0))
        size = math.prod(shape) // block * block_bytes if block else max(end - offset, 1)
        tensors.append(Tensor(name, shape, kind, base + offset, size))
    return Header(values, encoded, tensors)


def read_header(path: Path) -> Header:
    refuse_lfs_pointer(path)
    with path.open("rb") as file:
        if (magic := file.read(4)) != b"GGUF":
            raise PplregError(
                f"{path} is not a GGUF file: it {f'starts with {magic!r}' if magic else 'is empty'}. "
                "Name a .gguf file, or the folder or hub repository of a safetensors model."
            )
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            length = len(data)
            try:
                header = _parse(_Cursor(data))
            except (struct.error, ValueError, KeyError, TypeError, ArithmeticError) as error:
                raise PplregError(
                    f"{path} is truncated or corrupt: its GGUF header cannot be read. "
                    "Fetch or convert it again."
                ) from error
    if (needed := max((tensor.start + tensor.size for tensor in header.tensors), default=0)) > length:
        raise PplregError(f"{path} is truncated: it has {length:,} of {needed:,} bytes. Fetch it again.")
    return header
