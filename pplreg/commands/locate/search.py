"""Looks inside one case, with each way to find an op in turn."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

from pplreg.checks.prepared import PreparedCase
from pplreg.commands.locate import switches
from pplreg.commands.locate.against_exact import ExactSearch
from pplreg.commands.locate.against_reference import OwnErrors
from pplreg.commands.locate.against_rerun import RaceHunt
from pplreg.commands.locate.probe import Budget, Probe
from pplreg.commands.verdicts import interrupted
from pplreg.commands.workspace import Workspace
from pplreg.core.errors import PplregError
from pplreg.core.findings import Audited, Finding, Nonfinite, OpDiffers, PassesVaried
from pplreg.core.nodes import Node
from pplreg.core.result import CaseResult, Culprit, Result, Verdict
from pplreg.engine.protocol import Watch
from pplreg.engine.supervisor import EngineDied
from pplreg.judge.culprits import culprit
from pplreg.judge.differences import differences

_CLEAR_ERROR = 5  # times what rounding explains
_ERRATIC = (Verdict.NONDETERMINISTIC, Verdict.HUNG, Verdict.CRASHED)


def _batch(prepared: PreparedCase, case: CaseResult) -> range:
    """The batch that shows the fault best."""
    chunk = 0
    if case.trace and (place := case.trace.first_nonfinite()):
        chunk = place[0]
    elif case.reruns and case.reruns.first_chunk:
        chunk = case.reruns.first_chunk - 1
    elif case.failed_chunk:
        chunk = case.failed_chunk - 1
    elif case.trace and case.baseline_trace:
        chunk = int(differences(case.baseline_trace, case.trace).distance.mean(axis=1).argmax())
    return next(batch for batch in prepared.batches if chunk in batch)


class Search:
    """Fills in the culprits and notes of a result."""

    def __init__(
        self,
        workspace: Workspace,
        prepared: PreparedCase,
        case: CaseResult,
        result: Result,
        budget: Budget,
        with_switches: bool = False,
    ) -> None:
        self._workspace, self._prepared, self._case = workspace, prepared, case
        self._result, self._budget, self._small = result, budget, prepared.model.facts.small
        self._probe = Probe(workspace, prepared.engine, prepared.job, prepared, _batch(prepared, case))
        self._hunt, self._switches_are_due = RaceHunt(self._probe, result), with_switches

    def run(self) -> list[Finding]:
        seen: list[Finding] = []
        try:
            seen.extend(self._steps())
        except PplregError as error:
            seen.append(interrupted(error))
            if isinstance(error, EngineDied):
                self._result.culprits = self._last_started(error)
        return seen

    def _try_switches(self, symptom: Callable[[], switches.Symptom], last_chance: bool = True) -> None:
        """As soon as the fault can be told from a sound pass, since the search may use up the budget."""
        if self._switches_are_due and ((found := symptom()).shows_with or last_chance):
            self._switches_are_due = False
            self._result.notes += switches.try_each(self._probe, found, self._budget)

    def _steps(self) -> Iterator[Finding]:
        case, result, probe = self._case, self._result, self._probe
        if case.verdict is Verdict.NONDETERMINISTIC and self._switches_are_due:
            self._hunt.show_unwatched(Budget(self._budget.left / 3))
            self._try_switches(lambda: switches.variance(probe, self._hunt.patience), last_chance=False)
        # Reading every node of a large model takes a minute, so that waits for a reason.
        nodes = None
        if self._small or case.verdict in (*_ERRATIC, Verdict.NONFINITE):
            sighting = probe.watch_everything()[1]
            nodes = sighting.nodes
            if sighting.nonfinite:
                node, where = sighting.nonfinite
                swallowed = "" if case.verdict is Verdict.NONFINITE else "; a later op swallows it"
                finding = f"it is the first node with a NaN or an infinity{swallowed}"
                result.culprits = [culprit(node, finding, where).model_copy(update={"error": None})]
                yield Nonfinite("node")
                return
        if case.verdict not in _ERRATIC:
            self._workspace.progress.step("comparing ops with exact arithmetic")
            exact = ExactSearch(self._workspace, self._prepared, probe.batch, case.culprits or ())
            audited = exact.search(result)
            if result.culprits:
                self._try_switches(lambda: switches.Symptom(exact.shows_with))
                yield audited
                return
            if case.exit_code == 1:
                self._try_switches(lambda: switches.in_the_logits(case, probe, None), last_chance=False)
            all_judged = isinstance(audited, Audited) and not audited.unjudged
            if not self._small and all_judged and case.exit_code != 1:
                return
        nodes = nodes or probe.watch(Watch(frozenset(), list_nodes=True))[1].nodes
        reference = self._reference()
        if reference and case.verdict not in _ERRATIC and self._differs_from(*reference, nodes):
            yield from [OpDiffers(reference[1])] if case.exit_code != 1 else []
        else:
            yield from self._varies(nodes, reference[0] if reference else None)

    def _reference(self) -> tuple[Probe, str] | None:
        """The build that is named, else the CPU for a GPU, else the bundled engine for another CPU build."""
        engines, job = self._workspace.engines, self._prepared.job
        engine, backend, name = engines.against, None, None
        if engine is None and job.backend != "cpu":
            engine, backend, name = engines.tested, "cpu", "the CPU"
        elif engine is None and engines.bundled.contents.fingerprint != engines.tested.contents.fingerprint:
            engine = engines.bundled
        if engine is None or (self._budget.spent and not self._small):
            return None
        job = replace(job, backend=backend or engine.backend)
        return Probe(
            self._workspace, engine, job, self._prepared, self._probe.batch
        ), name or engine.build.name

    def _differs_from(self, reference: Probe, name: str, nodes: list[Node]) -> bool:
        result = self._result
        self._workspace.progress.step(f"giving each op the inputs that it has on {name}")
        OwnErrors(self._probe, reference, name, result).search(nodes, self._budget)
        if self._case.exit_code != 1:
            # How far two kernels round apart depends on the model, so only a clear error overrules a pass.
            slight = [
                each for each in result.culprits if (each.times_rounding or _CLEAR_ERROR) < _CLEAR_ERROR
            ]
            result.culprits = [each for each in result.culprits if each not in slight]
            result.notes += [f"{e.op} {e.tensor} rounds more than is usual, by {e.error:.1g}" for e in slight]
        if result.culprits:
            self._try_switches(lambda: switches.in_the_logits(self._case, self._probe, reference))
        return bool(result.culprits)

    def _varies(self, nodes: list[Node], reference: Probe | None) -> Iterator[Finding]:
        self._workspace.progress.step("comparing run with run")
        # A fault in every process's first pass looks steady to `check`, so a steady one gets one round too.
        verdict, hunt = self._case.verdict, self._hunt
        steady = verdict in (Verdict.REGRESSED, Verdict.INCONSISTENT)
        if hunt.search(nodes, verdict is Verdict.NONDETERMINISTIC, Budget(0) if steady else self._budget):
            self._try_switches(lambda: switches.variance(self._probe, hunt.patience))
            yield PassesVaried()
        elif steady:
            self._result.notes[-1] = (
                "reruns agree, and no op stands out from rounding, so look at how the graph is built"
                + "; name the last good build with --against" * (not self._workspace.options.against)
            )
            self._try_switches(lambda: switches.in_the_logits(self._case, self._probe, reference))

    def _last_started(self, death: EngineDied) -> list[Culprit]:
        """A death in a pass that was not watched names no node, so watch until it happens again."""
        probe = self._probe
        while death.chunks and not probe.last_started and not self._budget.spent:
            with suppress(EngineDied):
                probe.watch(Watch())
        finding = f"it was the last node started when the engine {death.cause}"
        return [culprit(probe.last_started, finding)] if probe.last_started else []
