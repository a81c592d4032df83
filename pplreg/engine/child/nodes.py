"""Access to graph nodes from ggml's evaluation callback."""

import ctypes as c
import re
from collections import Counter

import numpy as np

from pplreg.core.nodes import Node
from pplreg.core.runs import Nudge
from pplreg.core.trace import Array
from pplreg.engine.child.library import Library, TensorFacts
from pplreg.engine.protocol import backend_of

NO_WORK = frozenset({b"NONE", b"VIEW", b"RESHAPE", b"PERMUTE", b"TRANSPOSE"})
PLAIN_TYPES = {b"f32": np.float32, b"f16": np.float16, b"i32": np.int32, b"i64": np.int64, b"i8": np.int8}
# Scheduler copies are named "CUDA0#name#0", views "name (view)", and unnamed nodes by their index.
_DECORATION = re.compile(r"^[^#]*#|#\d+$| ?\([^)]*\)*|\b(?:node|leaf)_\d+")
_LAYER = re.compile(r"(?:-|_l)(\d+)(?:$| \(|#)|(?:^|#)blk\.(\d+)\.")


class Hook:
    """Base of all that listen to the callback. The engine synchronizes at each node that one wants."""

    sees_warm_up = False

    def __init__(self, library: Library) -> None:
        self.api = library.api
        self._occurrences: Counter[str] = Counter()
        self.call = self.asked = 0  # the latter counts the nodes of this call
        self._layer: int | None = None

    def begin_call(self, number: int) -> None:
        self.call, self.asked = number, 0
        self._occurrences.clear()
        self._layer = None

    def ask(self, tensor: int) -> bool:
        self.asked += 1
        return self.wants(tensor)

    def wants(self, tensor: int) -> bool:
        raise NotImplementedError

    def computed(self, tensor: int) -> None:
        """Called once a wanted node has its output."""

    def facts(self, tensor: int) -> TensorFacts:
        facts = TensorFacts()
        self.api.pr_describe(tensor, c.byref(facts))
        return facts

    def follow_layer(self, tensor: int) -> int | None:
        """A node with no layer in its name, or in those of its inputs, is in that of the node before."""
        name, *inputs = names = self.api.pr_names(tensor).decode(errors="replace").split("\n")
        if found := next(filter(None, map(_LAYER.search, names)), None):
            self._layer = int(found[1] or found[2])
        if name.startswith("result_") or any(".weight" in n and "blk." not in n for n in inputs):
            self._layer = None
        return self._layer

    def identify(self, tensor: int) -> Node | None:
        """Describe the next node, or return None for one that computes nothing. Call it once per node."""
        if self.api.pr_op(tensor) in NO_WORK:
            return None
        facts = self.facts(tensor)
        if 0 in facts.shape:
            return None
        sources = [self.facts(source) for source in facts.sources if source]
        name, *inputs = (_DECORATION.sub("", f.name.decode(errors="replace")) for f in (facts, *sources))
        weights = [
            (n, f.type.decode()) for n, f in zip(inputs, sources, strict=True) if n.endswith(".weight")
        ]
        op = facts.op.decode()
        # Backends reorder graphs and versions rename inputs, so a node is known by its steadiest traits.
        label = inputs[0] if inputs and (not name or op == "FLASH_ATTN_EXT") else name
        identity = f"{op} {label} {[weight for weight, _ in weights]} {facts.shape[:]}"
        self._occurrences[identity] += 1
        return Node(
            key=f"{self.call} {identity} {self._occurrences[identity]}",
            op=op,
            tensor=name or f"{op.lower()}({', '.join(filter(None, inputs))})",
            layer=self.follow_layer(tensor),
            weight_type=weights[0][1] if weights else None,
            shape=tuple(facts.shape),
            backend=backend_of(facts.buffer.decode()),
            layout=f"{op} {len(sources)} {bytes(facts.parameters).rstrip(bytes(1)).hex()}",
            position=(self.call, self.asked),
        )

    def read(self, tensor: int) -> Array:
        data = np.zeros(self.facts(tensor).bytes, np.uint8)
        self.api.pr_read(tensor, data.ctypes.data)
        return data

    def write(self, tensor: int, data: Array) -> None:
        self.api.pr_write(tensor, data.ctypes.data)

    def values(self, tensor: int, data: Array) -> Array | None:
        """Bytes laid out like the tensor's, as float rows; None for a type that cannot be converted."""
        facts = self.facts(tensor)
        if dtype := PLAIN_TYPES.get(facts.type):
            view: Array = np.ndarray(facts.shape[::-1], dtype, data, strides=facts.strides[::-1])
            return view.astype(np.float32, copy=False).reshape(-1, facts.shape[0])
        rows = int(np.prod(facts.shape[1:]))
        values = np.empty((rows, facts.shape[0]), np.float32)
        converted = rows * facts.strides[1] == data.size and self.api.pr_to_float(
            self.api.pr_tensor_type(facts.type), data.ctypes.data, values.ctypes.data, values.size
        )
        return values if converted else None


class Nudger(Hook):
    """Moves the input embeddings by about one rounding step, so that all later roundings fall anew."""

    def __init__(self, library: Library, nudge: Nudge) -> None:
        super().__init__(library)
        self._size = nudge.size
        self._random = np.random.RandomState(nudge.seed)  # its stream is the same in every numpy

    def wants(self, tensor: int) -> bool:
        if self.api.pr_op(tensor) != b"GET_ROWS":
            return False
        facts = self.facts(tensor)
        return facts.type == b"f32" and b"token_embd" in self.facts(facts.sources[0]).name

    def computed(self, tensor: int) -> None:
        values = self.read(tensor).view(np.float32)
        values *= self._random.uniform(1 - self._size, 1 + self._size, values.size)
        self.write(tensor, values)
