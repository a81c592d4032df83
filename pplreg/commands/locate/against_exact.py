"""One engine alone: each op is computed again in float64, from the inputs that it had."""

from collections.abc import Sequence
from dataclasses import replace

from pplreg.checks.auditing import audit
from pplreg.checks.prepared import PreparedCase
from pplreg.checks.trial import Trial
from pplreg.commands.locate.probe import Switch
from pplreg.commands.workspace import Workspace
from pplreg.core.audit import QUICK, THOROUGH, Sample
from pplreg.core.errors import PplregError
from pplreg.core.findings import Audited, NotAudited
from pplreg.core.result import Culprit, Result
from pplreg.engine.executor import Executor
from pplreg.judge import culprits


class ExactSearch:
    def __init__(
        self, workspace: Workspace, prepared: PreparedCase, batch: range, suspects: Sequence[Culprit]
    ) -> None:
        self._workspace, self._prepared, self._batch = workspace, prepared, batch
        self._suspects = suspects
        self._shown_by = QUICK if suspects and not prepared.model.generated else THOROUGH

    def _of_suspects(self) -> Sample:
        """Over all ops, a large model's audit takes half a minute."""
        return replace(self._shown_by, ops=tuple(sorted({each.op for each in self._suspects})))

    def _audit(self, sample: Sample, switch: Switch | None = None) -> Audited | NotAudited:
        """Its processes end with it, so that a large model is never loaded twice."""
        workspace, request = self._workspace, self._prepared.request()
        env = (*request.job.env, *([switch] if switch else []))
        request = replace(request, batches=(self._batch,), job=replace(request.job, env=env))
        executor = Executor(workspace.open_pool(1), workspace.engines, workspace.note, ())
        try:
            return audit(Trial(self._prepared, executor, workspace.models, 1), request, sample)
        finally:
            executor.stop()

    def search(self, result: Result) -> Audited | NotAudited:
        """Fills in the culprits and notes of the result."""
        hurried = self._suspects and not self._prepared.model.facts.small
        found = self._audit(self._of_suspects() if hurried else THOROUGH)
        if isinstance(found, NotAudited):
            result.notes.append(f"no op was compared with exact arithmetic: {found.cause}")
            return found
        result.culprits = self._suspects = culprits.of_readings(found.wrong)
        result.op_errors = culprits.readings_by_layer(found.audit.readings)
        result.notes.append(f"compared {found.audit.nodes} sampled nodes with exact arithmetic")
        if found.unjudged and not hurried:
            result.notes.append(f"these have no reference that fits this engine: {', '.join(found.unjudged)}")
        return found

    def shows_with(self, switch: Switch) -> bool:
        found = self._audit(self._of_suspects(), switch)
        if isinstance(found, NotAudited):
            raise PplregError(found.cause)
        return bool(found.wrong)
