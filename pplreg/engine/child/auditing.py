"""Reads an op's operands out of the engine, so that it can be computed again exactly."""

import math
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import numpy as np

from pplreg.core.nodes import Node
from pplreg.core.trace import Array
from pplreg.engine.child import log
from pplreg.engine.child.library import TensorFacts
from pplreg.engine.child.nodes import PLAIN_TYPES, Hook
from pplreg.engine.protocol import Audit, Sighting, StoredTensor
from pplreg.exact.audit import audit, is_defined
from pplreg.exact.call import Call, Operand

# These name their destination as a source. It is not read, and may be the whole cache.
_DESTINATION = {"SET_ROWS": 2, "CPY": 1}


class Unreadable(Exception):
    """The engine cannot give a tensor's values back."""


class Operands:
    def __init__(self, hook: Hook, weights: Mapping[str, StoredTensor]) -> None:
        self._hook, self._weights = hook, weights
        self._file = cache(lambda path: np.memmap(Path(path), np.uint8, "r"))

    def _bytes(self, tensor: int, facts: TensorFacts) -> Array:
        """Weights come from the model's file, so a fault in repacking or uploading them shows too."""
        whole = self._hook.facts(facts.viewed) if facts.viewed else facts
        parts = whole.name.decode(errors="replace").split("#")  # a copy is named "CUDA0#name#0"
        stored = self._weights.get(parts[len(parts) // 2])
        if stored and stored.size == whole.bytes:
            return np.asarray(self._file(stored.path)[stored.start + facts.offset :][: facts.bytes])
        if log.REPACKING.search(facts.buffer.decode()):
            raise Unreadable
        return self._hook.read(tensor)

    def _dequantized(self, code: int, width: int, blocks: Array) -> Array:
        blocks, values = np.ascontiguousarray(blocks), np.empty((*blocks.shape[:-1], width), np.float32)
        if not self._hook.api.pr_to_float(code, blocks.ctypes.data, values.ctypes.data, values.size):
            raise Unreadable
        return values.astype(np.float64)

    def operand(self, tensor: int) -> Operand:
        facts = self._hook.facts(tensor)
        name, shape, strides = facts.type.decode(), tuple(facts.shape[::-1]), facts.strides[::-1]
        if not math.prod(shape):
            return Operand.of(np.zeros(shape), name)
        data = self._bytes(tensor, facts)
        if dtype := PLAIN_TYPES.get(facts.type):
            return Operand(name, shape, np.ndarray(shape, dtype, data, strides=strides))
        if name == "bf16":  # it need not lie in whole rows
            halves: Array = np.ndarray(shape, np.uint16, data, strides=strides)
            return Operand(
                name, shape, halves, lambda x: (x.astype(np.uint32) << 16).view(np.float32).astype(float)
            )
        if shape[3] > 1 and facts.strides[0] != facts.block_bytes:
            raise Unreadable
        rows: Array = np.ndarray((*shape[:3], facts.row_bytes), np.uint8, data, strides=(*strides[:3], 1))
        code = self._hook.api.pr_tensor_type(facts.type)
        return Operand(name, shape, rows, partial(self._dequantized, code, shape[3]))

    def call(self, tensor: int) -> Call:
        """Before the op runs, as it may write over its inputs."""
        facts = self._hook.facts(tensor)
        op = facts.op.decode()
        sources = tuple(
            self.operand(source) if source and at != _DESTINATION.get(op) else None
            for at, source in enumerate(facts.sources)
        )
        return Call(op, sources, bytes(facts.parameters), tuple(facts.shape[::-1]), facts.type.decode())


class Auditor:
    def __init__(self, hook: Hook, task: Audit, sighting: Sighting) -> None:
        self._hook, self._keys, self._sighting = hook, task.keys, sighting
        self._operands = Operands(hook, task.weights)
        self._deadline = time.monotonic() + task.seconds
        self._kinds: set[object] = set()
        self._call: Call | None = None

    def before(self, node: Node, tensor: int) -> None:
        self._call, kind = None, (node.op, node.input_types, node.shape)
        if node.key not in self._keys or (kind in self._kinds and time.monotonic() > self._deadline):
            return
        self._kinds.add(kind)
        if is_defined(node.op, self._hook.facts(tensor).type.decode()):
            with suppress(Unreadable):
                self._call = self._operands.call(tensor)

    def after(self, node: Node, tensor: int) -> None:
        if self._call:
            with suppress(Unreadable):
                error, self._sighting.allowed[node.key] = audit(self._call, self._operands.operand(tensor))
                self._sighting.errors += [(node, error)] if error else []
