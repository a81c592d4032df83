"""Looks at the outputs of graph nodes, for `locate`. No more than a few tensors are held at a time."""

import mmap
import pickle
from collections.abc import Callable
from contextlib import ExitStack
from typing import IO, Self

import numpy as np
import xxhash

from pplreg.core.errors import PplregError
from pplreg.core.nodes import Node
from pplreg.core.trace import Array
from pplreg.engine.child.library import Library
from pplreg.engine.child.nodes import Hook
from pplreg.engine.protocol import Sighting, Watch
from pplreg.exact.error import measure_error

_READ_AHEAD_BYTES = 1 << 30
# These place or move the minus infinities that masks are made of.
_MASKING_OPS = frozenset(
    {"FILL", "DIAG_MASK_INF", "SET_ROWS", "CPY", "CONT", "CAST", "PAD", "CONCAT", "GET_ROWS"}
)


class Watcher(Hook):
    def __init__(self, library: Library, beat: Callable[[], None]) -> None:
        super().__init__(library)
        self._beat = beat
        self._watch, self._masked_state = Watch(), False
        self._node: Node | None = None
        self._stream: IO[bytes] | None = None
        self._marker: mmap.mmap | None = None
        self._ahead: dict[str, Array] = {}
        self._resources = ExitStack()
        self.sighting = Sighting()

    def start(self, watch: Watch) -> Self:
        self._watch, self.sighting, self._masked_state = watch, Sighting(), False
        self._stream = self._marker = None
        if pipe := watch.send_to or watch.receive_from:
            self._stream = self._resources.enter_context(pipe.open("wb" if watch.send_to else "rb"))
        if watch.marker:
            with watch.marker.open("r+b") as file:
                self._marker = self._resources.enter_context(mmap.mmap(file.fileno(), 0))
        return self

    def close(self) -> None:
        self._ahead.clear()
        self._resources.close()

    def wants(self, tensor: int) -> bool:
        watch, node = self._watch, self.identify(tensor)
        if node is None:
            return False
        if watch.list_nodes:
            self.sighting.nodes.append(node)
        if watch.keys is not None and node.key not in watch.keys:
            return False
        self._node = node
        if self._marker:
            self._marker.seek(0)
            self._marker.write(pickle.dumps(node))
        return True

    def computed(self, tensor: int) -> None:
        self._beat()
        node = self._node
        assert node is not None
        data = self.read(tensor)
        if self._watch.find_nonfinite and self.sighting.nonfinite is None:
            self._look_for_nonfinite(node, self.values(tensor, data))
        if self._watch.send_to and self._stream:
            pickle.dump((node.key, data), self._stream, protocol=5)
        elif self._watch.receive_from:
            self._follow_reference(node, tensor, data)
        elif self._watch.expected is not None:
            self._compare_with_earlier_runs(node, tensor, data)

    def _look_for_nonfinite(self, node: Node, values: Array | None) -> None:
        if values is None or np.isfinite(values).all():
            return
        # A state that starts as minus infinity is a mask too, in the sums and copies that it passes through.
        self._masked_state |= node.op == "GET_ROWS"
        masking = node.op in _MASKING_OPS or node.masks or self._masked_state
        bad = np.isnan(values) | (values == np.inf) if masking else ~np.isfinite(values)
        if bad.any():
            self.sighting.nonfinite = (node, measure_error(np.zeros_like(values), bad.astype(np.float32)))

    def _comparable(self, tensor: int, data: Array) -> Array:
        values = self.values(tensor, data)
        return data.astype(np.float32)[None] if values is None else values

    def _follow_reference(self, node: Node, tensor: int, data: Array) -> None:
        """Measure the node's own error, then hand later nodes the reference's output in its place."""
        assert self._stream is not None
        while node.key not in self._ahead:
            try:
                key, sent = pickle.load(self._stream)
            except (EOFError, pickle.UnpicklingError) as error:
                raise PplregError("the reference stopped sending tensors. Run `check` on it.") from error
            self._ahead[key] = sent
            if len(self._ahead) > 1 and sum(a.size for a in self._ahead.values()) > _READ_AHEAD_BYTES:
                raise PplregError("the two graphs are ordered too differently. Use a smaller ubatch_size.")
        reference = self._ahead.pop(node.key)
        if reference.size == data.size and not np.array_equal(reference, data):
            if difference := measure_error(
                self._comparable(tensor, reference), self._comparable(tensor, data)
            ):
                self.sighting.errors.append((node, difference))
            self.write(tensor, reference)

    def _compare_with_earlier_runs(self, node: Node, tensor: int, data: Array) -> None:
        assert self._watch.expected is not None
        digest = self.sighting.digests[node.key] = xxhash.xxh3_64_intdigest(data.data)
        varied = self.sighting.varied is None and self._watch.expected.get(node.key, digest) != digest
        if varied:
            self.sighting.varied = node
        if self._watch.capture == node.key or (varied and self._watch.capture is None):
            self.sighting.output = self._comparable(tensor, data)
