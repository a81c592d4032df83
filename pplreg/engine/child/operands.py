"""Reads an op's operands out of the engine, so that it can be computed again exactly."""

import math
from collections.abc import Mapping
from functools import cache, partial
from pathlib import Path

import numpy as np

from pplreg.core.models import StoredTensor
from pplreg.core.trace import Array
from pplreg.engine.child import log
from pplreg.engine.child.library import TensorFacts
from pplreg.engine.child.nodes import PLAIN_TYPES, Hook
from pplreg.exact.call import Call, Operand
from pplreg.exact.chain import Step, View

# These name their destination as a source. It is not read, and may be the whole cache.
_DESTINATION = {"SET_ROWS": 2, "CPY": 1}


class Unreadable(Exception):
    """The engine cannot give a tensor's values back."""


class Operands:
    def __init__(self, hook: Hook, weights: Mapping[str, StoredTensor]) -> None:
        self._hook, self._weights = hook, weights
        self._file = cache(lambda path: np.memmap(Path(path), np.uint8, "r"))

    def raw(self, tensor: int, facts: TensorFacts) -> Array:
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
        data = self.raw(tensor, facts)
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

    def _view(self, tensor: int, inside: Mapping[int, int]) -> View | None:
        facts = self._hook.facts(tensor)
        if (step := inside.get(facts.viewed or tensor)) is None:
            return None
        offset, *strides = (size // facts.block_bytes for size in (facts.offset, *facts.strides[::-1]))
        return View(step, offset, tuple(facts.shape[::-1]), tuple(strides))

    def step(self, tensor: int, inside: Mapping[int, int]) -> Step:
        """Before the op runs, as it may write over its inputs. `inside` numbers the chain's earlier nodes."""
        facts = self._hook.facts(tensor)
        op = facts.op.decode()
        read = {
            at: source for at, source in enumerate(facts.sources) if source and at != _DESTINATION.get(op)
        }
        views = {at: view for at, source in read.items() if (view := self._view(source, inside))}
        sources = tuple(
            self.operand(read[at]) if at in read and at not in views else None
            for at in range(len(facts.sources))
        )
        call = Call(op, sources, bytes(facts.parameters), tuple(facts.shape[::-1]), facts.type.decode())
        return Step(call, views, self._view(tensor, inside))
