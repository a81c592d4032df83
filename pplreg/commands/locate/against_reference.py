"""Build against build, or GPU against CPU: each op gets the reference's inputs, so its error is its own."""

import os
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

from pplreg.commands.locate.probe import Budget, Probe, Side, narrow
from pplreg.core.errors import PplregError
from pplreg.core.nodes import Node, NodeError
from pplreg.core.result import Result
from pplreg.engine.protocol import Watch
from pplreg.judge import culprits

# Ops that a backend may fold into the kernel of the op that feeds them.
_FUSABLE = ("MUL", "ADD", "ADD_ID", "SCALE", "ROPE", "SET_ROWS", "SILU", "GELU", "RELU", "SWIGLU", "GEGLU")


class OwnErrors:
    def __init__(self, probe: Probe, reference: Probe, name: str, result: Result) -> None:
        self._probe, self._reference, self._name, self._result = probe, reference, name, result
        self._same_platform = probe.platform == reference.platform
        self._nodes: list[Node] = []

    def _errors(self, points: Sequence[int]) -> list[tuple[Node, NodeError]]:
        """Run both engines in step. Tensors pass through a pipe, so neither memory nor disk fills."""
        keys = frozenset(self._nodes[at].key for at in points)
        self._probe.open(watched=True)
        sender = self._reference.open(watched=True)
        with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as beside:
            os.mkfifo(pipe := Path(folder) / "tensors")
            sending = beside.submit(self._reference.watch, Watch(keys, send_to=pipe))
            try:
                return self._probe.watch(Watch(keys, receive_from=pipe))[1].errors
            except BaseException:
                sender.kill()
                raise
            finally:
                sending.exception()

    def search(self, nodes: list[Node], budget: Budget) -> None:
        try:
            shared = {
                node.key for node in self._reference.watch(Watch(frozenset(), list_nodes=True))[1].nodes
            }
        except PplregError as error:
            raise PplregError(f"{self._name} cannot serve as the reference: {error}") from error
        self._nodes, notes = nodes, self._result.notes
        points = [at for at, node in enumerate(nodes) if node.key in shared]
        if len(points) < len(nodes):
            lone = sorted({node.op for node in nodes if node.key not in shared})
            notes.append(
                f"{len(nodes) - len(points)} of {len(nodes)} nodes ({', '.join(lone)}) have no match "
                "in the graph of "
                f"{self._name}; their error is charged to the op after them"
            )
        errors = [
            (node, error, culprits.allowance(node, self._same_platform))
            for node, error in self._errors(points)
        ]
        self._result.culprits, rounding = culprits.rank(errors, "given the reference's inputs")
        self._result.op_errors = culprits.by_layer(errors)
        notes.append(f"compared {len(points)} nodes with {self._name}")
        if rounding:
            notes.append(f"these differ only by rounding: {', '.join(rounding)}")
        if self._result.culprits:
            return
        ends = [(at, nodes[at + 1]) for at in points if at + 1 < len(nodes)]
        chain_ends = [at for at, after in ends if not (after.reads_previous and after.op in _FUSABLE)]
        layer_ends = [at for at, after in ends if after.layer != nodes[at].layer]
        for fewer in (chain_ends, layer_ends):
            if not budget.spent and self._search_fused([*fewer, *points[-1:]], set(points), budget):
                return

    def _guilt(self, points: list[int]) -> dict[range, tuple[float, NodeError]]:
        """The spans between watched nodes whose error rounding does not explain."""
        errors = {node.key: error for node, error in self._errors(points)}
        guilt = {}
        for before, last in pairwise([-1, *points]):
            if error := errors.get(self._nodes[last].key):
                span = range(before + 1, last + 1)
                allowed = culprits.span_allowance([self._nodes[at] for at in span], self._same_platform)
                if (score := culprits.times_rounding(error, allowed)) > 1:
                    guilt[span] = (score, error)
        return guilt

    def _search_fused(self, points: list[int], shared: set[int], budget: Budget) -> bool:
        if not (guilt := self._guilt(points)):
            return False
        worst = max(guilt, key=lambda span: guilt[span][0])

        def side_of(before: int, middle: int, last: int) -> Side:
            if middle not in shared:
                return None
            found = self._guilt(sorted({*points, before, middle, last} - {-1}))
            sides: dict[Side, range] = {
                "left": range(before + 1, middle + 1),
                "right": range(middle + 1, last + 1),
            }
            return next((side for side, span in sides.items() if span in found), None)

        span = narrow(worst, side_of, budget)
        ops = " + ".join(self._nodes[at].op for at in span[:6]) + (" + ..." if len(span) > 6 else "")
        finding = (
            f"the output of {ops} is off by {guilt[worst][1].overall:.2g} of its size when they run together"
        )
        self._result.culprits = [culprits.culprit(self._nodes[at], finding) for at in span[:6]]
        self._result.notes.append(
            "the difference vanishes when every node is watched, which undoes fusion; "
            f"watching fewer and bisecting narrowed it to {len(span)} nodes"
        )
        return True
