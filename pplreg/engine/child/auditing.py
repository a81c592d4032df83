"""Audits a batch: one pass lists its nodes, and the next stops around some, to compute them again exactly."""

import ctypes as c
import platform
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from pplreg.core.audit import Audit, Reading, Sample
from pplreg.core.models import StoredTensor
from pplreg.core.nodes import Node
from pplreg.core.script import script
from pplreg.core.settings import SMALL_BATCH
from pplreg.core.trace import Array
from pplreg.engine.child.context import Context
from pplreg.engine.child.library import Library, Outline
from pplreg.engine.child.nodes import Hook
from pplreg.engine.child.operands import Operands, Unreadable
from pplreg.engine.child.scoring import decode_only
from pplreg.engine.protocol import backend_of
from pplreg.exact import sampling
from pplreg.exact.chain import Chain, Step, Undecidable, ancestors
from pplreg.exact.table import DEFINITIONS

_X86 = platform.machine().lower() in ("x86_64", "amd64")


def _group(op: str, outline: Outline) -> str:
    if op not in DEFINITIONS or DEFINITIONS[op].place != "heavy":
        return op
    tokens = "1" if outline.tokens == 1 else "few" if outline.tokens <= SMALL_BATCH else "many"
    return f"{op}({outline.matrix_type.decode()}) {tokens}"


class _Lister(Hook):
    def __init__(self, library: Library, calls: set[int], with_layouts: bool) -> None:
        super().__init__(library)
        self._calls, self._with_layouts, self._outline = calls, with_layouts, Outline()
        self._places: dict[int | None, int] = {}
        self.graph: list[sampling.Entry] = []
        self.layouts: set[str] = set()
        self.layers: list[int | None] = []

    def wants(self, tensor: int) -> bool:
        self.asked += 1
        if self.call not in self._calls:
            return False
        outline = self._outline
        self.api.pr_outline(tensor, c.byref(outline))
        if not outline.op:
            return False
        if self._with_layouts and (node := self.identify(tensor)):
            self.layouts.add(node.layout)
        self.layers.append(self.follow_layer(tensor))
        self._places[tensor], op = len(self.graph), outline.op.decode()
        entry = sampling.Entry(
            *(self.call, self.asked, op, outline.type.decode(), outline.kind, _group(op, outline)),
            backend_of(outline.buffer.decode()),
            outline.largest,
            self._places.get(outline.memory),
            tuple(map(self._places.get, outline.sources)),
        )
        self.graph.append(entry)
        return False


class _Judge(Hook):
    """The engine asks about all the nodes up to a stop before it computes any, so their inputs are intact."""

    def __init__(self, auditor: "Auditor", lister: _Lister, spans: Sequence[range]) -> None:
        super().__init__(auditor.library)
        self._auditor, self._graph, self._layers = auditor, lister.graph, lister.layers
        self._operands, graph = Operands(self, auditor.weights), lister.graph
        self._members = {(graph[at].call, graph[at].asked): (at, span) for span in spans for at in span}
        self._stops = {(graph[span.start].call, graph[span.start].asked - 1) for span in spans}
        self._stops |= {(graph[span[-1]].call, graph[span[-1]].asked) for span in spans}
        self._last_reader = {s: at for at, entry in enumerate(graph) for s in entry.sources if s is not None}
        self._steps: list[Step] = []
        self._nodes: list[tuple[int, Node]] = []
        self.readings: list[tuple[range, Reading]] = []
        self.judged: set[int] = set()

    def wants(self, tensor: int) -> bool:
        self.asked += 1
        if member := self._members.get((self.call, self.asked)):
            with suppress(Unreadable):
                self._gather(tensor, *member)
        return (self.call, self.asked) in self._stops

    def _gather(self, tensor: int, at: int, span: range) -> None:
        entry = self._graph[at]
        if at == span.start:
            self._steps, self._nodes = [], []
            self.api.pr_synchronize(self._auditor.context.handle)
        node = self.identify(tensor)
        if node is None or node.op != entry.op or len(self._steps) != at - span.start:
            raise Unreadable
        inside = {tensor: step for step, (tensor, _) in enumerate(self._nodes)}
        step = self._operands.step(tensor, inside)
        backend = "x86" if _X86 and entry.backend in ("cpu", "blas") else entry.backend
        self._steps.append(
            replace(step, call=replace(step.call, backend=backend, effort=self._auditor.effort))
        )
        self._nodes.append((tensor, replace(node, layer=self._layers[at])))

    def computed(self, tensor: int) -> None:
        self._auditor.beat()
        at, span = self._members.get((self.call, self.asked), (None, range(0)))
        if not span or at != span[-1] or len(self._steps) != len(span):
            return
        with suppress(Unreadable, Undecidable):
            chain = Chain(self._steps)
            found = {
                step: chain.deviation(step, self._operands.operand(self._nodes[step][0]))
                for step in (at - span.start for at in sampling.outputs(self._graph, span, self._last_reader))
            }
            for step, deviation in found.items():
                if deviation:
                    # What leads only to a sound output is not to blame.
                    cleared = {
                        a
                        for s, d in found.items()
                        if d and d.excess <= 1 and s < step
                        for a in ancestors(self._steps, s)
                    }
                    leading = ancestors(self._steps, step)
                    nodes = tuple(self._nodes[a][1] for a in leading if a not in cleared)
                    group = (
                        self._graph[span[step]].group
                        if len(leading) == 1
                        else " + ".join(n.op for n in nodes)
                    )
                    self.readings.append((span, Reading(nodes, deviation, group)))
                    self.judged.update(span[a] for a in leading)
        self._steps = []


class Auditor:
    def __init__(
        self, context: Context, weights: Mapping[str, StoredTensor], beat: Callable[[], None]
    ) -> None:
        self.context, self.library, self.weights, self.beat = context, context.model.library, weights, beat
        self.effort = 1

    def audit(self, tokens: Array, sample: Sample) -> Audit:
        self.effort, context = sample.effort, self.context
        steps = script(context.settings, len(tokens))
        calls, whole_calls = sampling.calls_to_audit(steps)

        def judged(spans: Sequence[range]) -> _Judge:
            context.hook = judge = _Judge(self, lister, spans)
            last = max((lister.graph[span.start].call for span in spans), default=0)
            decode_only(context, tokens, steps[: last + 1], self.beat)
            return judge

        context.hook = lister = _Lister(self.library, calls, sample.only_lists)
        decode_only(context, tokens, steps[: max(calls) + 1], self.beat)
        if sample.only_lists:
            return Audit(layouts=sorted(lister.layouts))
        graph = lister.graph
        judge = judged(sampling.choose(graph, whole_calls, sample))
        readings = judge.readings
        if suspects := {span for span, reading in readings if len(span) > 1 and reading.deviation.excess > 1}:
            apart = judged([range(at, at + 1) for span in suspects for at in span]).readings
            wrong = [(span, reading) for span, reading in apart if reading.deviation.excess > 1]
            solved = {span for span in suspects if any(single.start in span for single, _ in wrong)}
            readings = [
                (span, replace(reading, fused=span in suspects and len(reading.nodes) > 1))
                for span, reading in readings
                if span not in solved
            ] + wrong
        seen = {graph[at].op for at in judge.judged}
        return Audit(
            [reading for _, reading in sorted(readings, key=lambda found: found[0].start)],
            sorted({entry.op for entry in graph} - seen),
            nodes=len(judge.judged),
        )
