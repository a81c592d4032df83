"""Importance matrices, which the smallest weight types need: read from llama-imatrix's file, or made up."""

import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from pplreg.core.errors import PplregError
from pplreg.core.trace import Array
from pplreg.inputs.gguf_header import Header, read_header
from pplreg.inputs.zoo.weights import Weights

Importances = dict[str, Array]  # for each matrix, one weight for each column of each expert


def generated(headers: list[Header]) -> Importances:
    """It gives the kernels valid blocks to run on. It says nothing of what a real model needs."""
    weights = Weights(0)
    tensors = (tensor for header in headers for tensor in header.tensors if len(tensor.shape) > 1)
    return {t.name: 0.25 + np.abs(weights.noise(t.shape[0] * (*t.shape, 1)[2])) for t in tensors}


def _entries_of_gguf(path: Path) -> Iterator[tuple[str, Array, Array]]:
    tensors = {tensor.name: tensor for tensor in read_header(path).tensors}
    for name in (name.removesuffix(".in_sum2") for name in tensors if name.endswith(".in_sum2")):
        sums, counts = (tensors[f"{name}.{part}"] for part in ("in_sum2", "counts"))
        yield name, *(np.fromfile(path, "<f4", t.size // 4, offset=t.start) for t in (sums, counts))  # type: ignore[misc]


def _entries_of_dat(path: Path) -> Iterator[tuple[str, Array, Array]]:
    data, at = path.read_bytes(), 4
    for _ in range(struct.unpack_from("<I", data)[0]):
        (length,) = struct.unpack_from("<I", data, at)
        name, calls, size = struct.unpack_from(f"<{length}sII", data, at + 4)
        yield name.decode(), np.frombuffer(data, "<f4", size, at + length + 12), np.array([calls], np.float32)
        at += length + 12 + 4 * size


def read(path: Path) -> Importances:
    advice = "Name a file that llama-imatrix wrote."
    importances = {}
    try:
        with path.open("rb") as file:
            entries = _entries_of_gguf if file.read(4) == b"GGUF" else _entries_of_dat
        for name, sums, counts in entries(path):
            rows = sums.reshape(counts.size, -1)
            seen = counts[:, None] > 0  # an expert that never ran has no data
            importances[name] = np.divide(rows, counts[:, None], out=np.ones_like(rows), where=seen).ravel()
    except (struct.error, ValueError, KeyError) as error:
        raise PplregError(f"{path} is not an importance matrix. {advice}") from error
    if not importances:
        raise PplregError(f"{path} holds no importance matrix. {advice}")
    return importances
