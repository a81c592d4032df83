"""Looks at the outputs of graph nodes, for `locate`. No more than a few tensors are held at a time."""

import mmap
import pickle
from collections.abc import Callable
from contextlib import ExitStack
from typing import Self

import numpy as np
import xxhash

from pplreg.core.nodes import Node, patch_of
from pplreg.core.trace import Array
from pplreg.engine.child.library import Library
from pplreg.engine.child.nodes import Hook
from pplreg.engine.protocol import Sighting, Watch

# Masks are made of minus infinities. The first two ops place them, and the last two must leave none.
_MASKING_OPS, _ATTENTION = ("FILL", "DIAG_MASK_INF"), ("SOFT_MAX", "FLASH_ATTN_EXT")


class Watcher(Hook):
    def __init__(self, library: Library, beat: Callable[[], None]) -> None:
        super().__init__(library)
        self._beat = beat
        self._watch = Watch()
        self._node: Node | None = None
        self._marker: mmap.mmap | None = None
        self._resources = ExitStack()
        self.sighting = Sighting()

    def start(self, watch: Watch) -> Self:
        self._watch, self.sighting = watch, Sighting()
        self._marker, self.sees_warm_up = None, bool(watch.marker)
        if watch.marker:
            with watch.marker.open("r+b") as file:
                self._marker = self._resources.enter_context(mmap.mmap(file.fileno(), 0))
        return self

    def close(self) -> None:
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
        self._mark(node)
        return True

    def _mark(self, node: Node | None) -> None:
        if self._marker:
            self._marker.seek(0)
            self._marker.write(pickle.dumps(node))

    def computed(self, tensor: int) -> None:
        self._beat()
        node = self._node
        assert node is not None
        data = self.read(tensor)
        self._mark(None)  # a death between two nodes is the fault of neither
        if self._watch.find_nonfinite and self.sighting.nonfinite is None:
            self._look_for_nonfinite(node, tensor, self.values(tensor, data))
        if self._watch.expected is not None:
            self._compare_with_earlier_runs(node, tensor, data)

    def _takes_a_mask(self, tensor: int) -> bool:
        """Told by the values of its inputs, as many masks have no name."""
        inputs = (self.values(source, self.read(source)) for source in self.facts(tensor).sources if source)
        return any(values is not None and np.isneginf(values).any() for values in inputs)

    def _look_for_nonfinite(self, node: Node, tensor: int, values: Array | None) -> None:
        if values is None or np.isfinite(values).all():
            return
        masking = node.op in _MASKING_OPS or (node.op not in _ATTENTION and self._takes_a_mask(tensor))
        bad = np.isnan(values) | (values == np.inf) if masking else ~np.isfinite(values)
        if bad.any():
            self.sighting.nonfinite = (node, patch_of(bad))

    def _compare_with_earlier_runs(self, node: Node, tensor: int, data: Array) -> None:
        assert self._watch.expected is not None
        digest = self.sighting.digests[node.key] = xxhash.xxh3_64_intdigest(data.data)
        varied = self.sighting.varied is None and self._watch.expected.get(node.key, digest) != digest
        if varied:
            self.sighting.varied = node
        if self._watch.capture == node.key or (varied and self._watch.capture is None):
            values = self.values(tensor, data)
            self.sighting.output = data[None] if values is None else values
