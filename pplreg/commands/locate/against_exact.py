"""One engine alone: each op is computed again in float64, from the inputs that it had."""

from dataclasses import replace

from pplreg.commands.locate.probe import Budget, Probe
from pplreg.core.errors import PplregError
from pplreg.core.nodes import Node
from pplreg.core.result import Result
from pplreg.engine.protocol import Audit, StoredTensor, Watch
from pplreg.exact.table import DEFINITIONS
from pplreg.inputs.gguf_header import read_header
from pplreg.inputs.identity import shard_paths
from pplreg.judge import culprits

EXACT = "exact arithmetic"


def _weights(probe: Probe) -> dict[str, StoredTensor]:
    paths = shard_paths(probe.job.model)
    return {t.name: StoredTensor(path, t.start, t.size) for path in paths for t in read_header(path).tensors}


def _laid_out_as_known(probe: Probe, nodes: list[Node]) -> frozenset[str]:
    """The references follow the bundled engine. Another may mean something else by an op's parameters."""
    bundled = probe.workspace.engines.bundled
    if bundled.contents.fingerprint == probe.engine.contents.fingerprint:
        return frozenset(node.key for node in nodes)
    theirs = Probe(probe.workspace, bundled, replace(probe.job, backend="cpu"), probe.prepared, probe.batch)
    try:
        known = theirs.watch(Watch(frozenset(), list_nodes=True))[1].nodes
    except PplregError:  # as for an architecture that is newer than it
        known = []
    finally:
        theirs.restart()
    layouts = {node.layout for node in known}
    return frozenset(node.key for node in nodes if node.layout in layouts)


def audit_ops(probe: Probe, nodes: list[Node], result: Result, budget: Budget) -> None:
    """Fills in the culprits and notes of the result."""
    audit = Audit(_laid_out_as_known(probe, nodes), _weights(probe), budget.left / 2)
    sighting = probe.audit(audit)
    judged = [(node, error, sighting.allowed[node.key]) for node, error in sighting.errors]
    result.culprits = culprits.rank(judged, f"against {EXACT} on its own inputs")[0]
    for found in result.culprits:
        if not DEFINITIONS[found.op].keeps_places:
            found.rows = found.columns = None
    result.op_errors = (
        result.op_errors if result.op_errors and not result.culprits else culprits.by_layer(judged)
    )
    result.notes.append(
        f"compared {len(sighting.allowed)} of {len(nodes)} nodes with {EXACT}, each run unfused"
    )
    if left := {node.op for node in nodes} - {node.op for node in nodes if node.key in sighting.allowed}:
        result.notes.append(f"these have no reference that fits this engine: {', '.join(sorted(left))}")
