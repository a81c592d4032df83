"""Copies a stretch of the graph that an audit found wrong, with its real inputs."""

import ctypes as c
from collections.abc import Sequence

import numpy as np

from pplreg.core.audit import Sample
from pplreg.core.capture import Capture, Tensor
from pplreg.core.nodes import Node
from pplreg.engine.child.auditing import Auditor, Judge, Lister, wrong
from pplreg.engine.child.nodes import NO_WORK
from pplreg.exact.chain import Chain

_PLAINLY = 3  # an error within this factor of the largest serves as well


class _Copier(Judge):
    def __init__(self, auditor: Auditor, lister: Lister, span: range, output: Node) -> None:
        super().__init__(auditor, lister, [span])
        self._weights, self._output = auditor.weights, output
        self._tensors: list[Tensor] = []
        self._indices: dict[int, int] = {}
        self.capture: Capture | None = None

    def _copy(self, tensor: int, computes: bool = False) -> int:
        if tensor in self._indices:
            return self._indices[tensor]
        facts, codes = self.facts(tensor), (c.c_int * 2)()
        op, name = self.api.pr_codes(tensor, codes).decode(), facts.name.decode(errors="replace")
        plain = (name, facts.type.decode(), tuple(facts.shape), tuple(facts.strides), (codes[0], codes[1]))
        if not computes and not facts.viewed:
            buffer = facts.buffer.decode() if name in self._weights else None
            copy = Tensor(*plain, data=self._operands.raw(tensor, facts).tobytes(), weights_buffer=buffer)
        else:
            # What an earlier op wrote in place is only looked at here.
            is_own = computes or self.api.pr_op(tensor) in NO_WORK - {b"NONE"}
            sources = tuple(
                each and self._copy(each) for each in (facts.sources if is_own else [facts.viewed])
            )
            copy = Tensor(
                *plain,
                op=op if is_own else "VIEW",
                parameters=tuple(np.frombuffer(bytes(facts.parameters), np.int32).tolist()) * is_own,
                sources=sources,
                viewed=facts.viewed and self._copy(facts.viewed),
                offset=facts.offset,
            )
        self._tensors.append(copy)
        return self._indices.setdefault(tensor, len(self._tensors) - 1)

    def _gather(self, tensor: int, at: int, span: range) -> None:
        super()._gather(tensor, at, span)
        self._copy(tensor, computes=True)

    def _judge(self, span: range) -> None:
        wanted = (self._output.op, self._output.tensor, self._output.shape)
        step = max(at for at, (_, n) in enumerate(self._nodes) if (n.op, n.tensor, n.shape) == wanted)
        nodes = [self._indices[tensor] for tensor, _ in self._nodes]
        if expected := Chain(self._steps).in_memory(step):
            buffer = self.facts(self._nodes[step][0]).buffer.decode()
            self.capture = Capture(self._tensors, nodes, nodes[step], buffer, *expected)


def capture(auditor: Auditor, sample: Sample) -> Capture | None:
    """Of the smallest stretch that is plainly wrong."""
    lister, readings, _ = auditor.survey(sample)
    if not (found := wrong(readings)):
        return None
    worst = max(reading.deviation.excess for _, reading in found)
    plain = [each for each in found if each[1].deviation.excess * _PLAINLY >= worst]
    span, reading = min(plain, key=lambda each: _size(lister, each[0]))
    auditor.decode(copier := _Copier(auditor, lister, span, reading.nodes[-1]), lister.graph[span.start].call)
    return copier.capture


def _size(lister: Lister, span: Sequence[int]) -> int:
    return sum(lister.graph[at].largest for at in span)
