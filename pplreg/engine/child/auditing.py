"""Audits a batch: one pass lists its nodes, and the next stops around some, to compute them again exactly."""

import ctypes as c
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from pplreg.core.audit import Audit, Reading, Sample
from pplreg.core.models import StoredTensor
from pplreg.core.nodes import Node
from pplreg.core.settings import SMALL_BATCH
from pplreg.core.trace import Array
from pplreg.engine.child.context import Context
from pplreg.engine.child.library import Library, Outline
from pplreg.engine.child.nodes import NO_WORK, Hook
from pplreg.engine.child.operands import Operands, Unreadable
from pplreg.engine.child.scoring import decode_only
from pplreg.engine.protocol import backend_of
from pplreg.exact import sampling
from pplreg.exact.chain import Chain, Step, Undecidable, ancestors
from pplreg.exact.table import DEFINITIONS

Found = list[tuple[range, Reading]]  # each with the stretch of the graph that it is of


def _group(op: str, outline: Outline) -> str:
    if op not in DEFINITIONS or DEFINITIONS[op].role != "heavy":
        return op
    tokens = "1" if outline.tokens == 1 else "few" if outline.tokens <= SMALL_BATCH else "many"
    return f"{op}({outline.matrix_type.decode()}) {tokens}"


class Lister(Hook):
    def __init__(self, library: Library, calls: set[int], with_layouts: bool) -> None:
        super().__init__(library)
        self._calls, self._with_layouts, self._outline = calls, with_layouts, Outline()
        self._indices: dict[int | None, int] = {}
        self._piece, self._device, self._after_logits = 0, b"", False
        self.graph: list[sampling.Entry] = []
        self.layouts: set[str] = set()
        self.layers: list[int | None] = []

    def wants(self, tensor: int) -> bool:
        if self.call not in self._calls:
            return False
        outline = self._outline
        self.api.pr_outline(tensor, c.byref(outline))
        if not outline.op:
            self._piece += self.api.pr_op(tensor) not in NO_WORK  # an empty node, which frees its inputs
            return False
        # The next ubatch's graph is built where the last one was, though it may begin with other nodes.
        if self._after_logits or tensor in self._indices:
            self._piece += 1
            self._indices.clear()
        self._after_logits = self.api.pr_names(tensor).startswith(b"result_output")
        device = outline.buffer.partition(b"_")[0]
        self._piece, self._device = self._piece + (device != self._device), device
        if self._with_layouts and (node := self.identify(tensor)):
            self.layouts.add(node.layout)
        self.layers.append(self.follow_layer(tensor))
        self._indices[tensor], op = len(self.graph), outline.op.decode()
        entry = sampling.Entry(
            *(
                self.call,
                self._piece,
                self.asked,
                op,
                outline.type.decode(),
                outline.kind,
                _group(op, outline),
            ),
            backend_of(outline.buffer.decode()),
            outline.largest,
            self._indices.get(outline.memory),
            tuple(map(self._indices.get, outline.sources)),
        )
        self.graph.append(entry)
        return False


class Judge(Hook):
    """The engine asks about all the nodes up to a stop before it computes any, so their inputs are intact."""

    def __init__(self, auditor: "Auditor", lister: Lister, spans: Sequence[range]) -> None:
        super().__init__(auditor.library)
        self._auditor, self._graph, self._layers = auditor, lister.graph, lister.layers
        self._operands, graph = Operands(self, auditor.weights), lister.graph
        self._members = {(graph[at].call, graph[at].asked): (at, span) for span in spans for at in span}
        self._stops = {(graph[span.start].call, graph[span.start].asked - 1) for span in spans}
        self._stops |= {(graph[span[-1]].call, graph[span[-1]].asked) for span in spans}
        self._last_reader = {s: at for at, entry in enumerate(graph) for s in entry.sources if s is not None}
        self._steps: list[Step] = []
        self._nodes: list[tuple[int, Node]] = []
        self.readings: Found = []
        self.judged: set[int] = set()

    def wants(self, tensor: int) -> bool:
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
        rounds = self._auditor.library.inventory.rounds(entry.backend)
        call = replace(step.call, rounds=rounds, effort=self._auditor.effort)
        self._steps.append(replace(step, call=call))
        self._nodes.append((tensor, replace(node, layer=self._layers[at])))

    def computed(self, tensor: int) -> None:
        self._auditor.beat()
        at, span = self._members.get((self.call, self.asked), (None, range(0)))
        if not span or at != span[-1] or len(self._steps) != len(span):
            return
        # Another engine may give an op's operands other shapes. The op is then listed as not judged.
        with suppress(Unreadable, Undecidable, IndexError, ValueError):
            self._judge(span)
        self._steps = []

    def _judge(self, span: range) -> None:
        chain, cleared = Chain(self._steps), set[int]()
        for step in sorted(at - span.start for at in sampling.outputs(self._graph, span, self._last_reader)):
            if not (deviation := chain.deviation(step, self._operands.operand(self._nodes[step][0]))):
                continue
            leading = ancestors(self._steps, step)
            nodes = tuple(self._nodes[at][1] for at in leading if at == step or at not in cleared)
            group = self._graph[span[step]].group if len(leading) == 1 else " + ".join(n.op for n in nodes)
            self.readings.append((span, Reading(nodes, deviation, group)))
            self.judged.update(span[at] for at in leading)
            if deviation.excess <= 1:  # what leads to a sound output is not to blame for a later one
                cleared.update(leading)


def wrong(found: Found) -> Found:
    return [(span, reading) for span, reading in found if reading.deviation.excess > 1]


class Auditor:
    def __init__(
        self, context: Context, weights: Mapping[str, StoredTensor], beat: Callable[[], None], tokens: Array
    ) -> None:
        self.context, self.library, self.weights, self.beat = context, context.model.library, weights, beat
        self._tokens, self._steps = tokens, context.script(len(tokens))
        self.effort = 1

    def decode(self, hook: Hook, last_call: int) -> None:
        self.context.hook = hook
        decode_only(self.context, self._tokens, self._steps[: last_call + 1], self.beat)

    def _judged(self, lister: Lister, spans: Sequence[range]) -> Judge:
        judge = Judge(self, lister, spans)
        self.decode(judge, max((lister.graph[span.start].call for span in spans), default=0))
        return judge

    def _narrowed(self, lister: Lister, suspects: Found) -> Found:
        """Of each wrong stretch, the nodes that are wrong alone, or else its shortest wrong part."""
        singles = {range(at, at + 1) for span, _ in suspects for at in span}
        alone = wrong(self._judged(lister, list(singles)).readings)
        fused = {span: found for span, found in suspects if not any(one.start in span for one, _ in alone)}
        for cut in (slice(1, None), slice(-1)):
            shrinking = list(fused)
            while shorter := {span[cut]: span for span in shrinking if len(span) > 2}:
                still = dict(wrong(self._judged(lister, list(shorter)).readings))
                for span in (shrinking := list(still)):
                    del fused[shorter[span]]
                fused |= still
        return [
            *alone,
            *((span, replace(found, fused=len(found.nodes) > 1)) for span, found in fused.items()),
        ]

    def survey(self, sample: Sample) -> tuple[Lister, Found, set[int]]:
        """The graph, its readings, and the nodes that were judged."""
        self.effort = sample.effort
        calls, whole_calls = sampling.calls_to_audit(self._steps)
        self.decode(lister := Lister(self.library, calls, sample.only_lists), max(calls))
        if sample.only_lists:
            return lister, [], set()
        judge = self._judged(lister, sampling.choose(lister.graph, whole_calls, sample))
        found = judge.readings
        if suspects := [each for each in wrong(found) if len(each[0]) > 1]:
            found = [each for each in found if each not in suspects] + self._narrowed(lister, suspects)
        return lister, found, judge.judged

    def audit(self, sample: Sample) -> Audit:
        lister, found, judged = self.survey(sample)
        if sample.only_lists:
            return Audit(layouts=sorted(lister.layouts))
        return Audit(
            [reading for _, reading in sorted(found, key=lambda each: each[0].start)],
            sorted({entry.op for entry in lister.graph} - {lister.graph[at].op for at in judged}),
            nodes=len(judged),
        )
